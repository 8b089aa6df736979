"""Small jobs that every layer has: errors, text, printing, files, tables and plug-ins."""

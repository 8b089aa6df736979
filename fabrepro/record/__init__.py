"""Raw output on disk, and the tables that are derived from it."""

"""A record holds the raw output of a study's runs on disk, and the tables that are derived from it."""

"""Data files and models, for the command line."""

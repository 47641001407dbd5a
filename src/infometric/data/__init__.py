"""Readers of the command's DATA. They need no torch."""

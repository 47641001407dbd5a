"""Loaders of the command's MODEL, and the batches that it gets."""

"""Calling a model: its batches, the positions that count, and giving it back as it was."""

"""Running a model: its batches, the output positions that count, and restoring its state afterwards."""

"""Batches, outputs and per-example gradients. Knows no statistics."""

"""Accumulators: each sums per-example gradients into one structure, and turns the sums into a `Metric`."""

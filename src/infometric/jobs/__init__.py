"""What a metric is for: continual learning, merging, and judging an approximation."""

"""What every layer shares: errors, the parameter layout, memory checks and random streams."""

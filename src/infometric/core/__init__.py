"""What every layer shares: errors, the parameter layout, running sums, files, memory and random numbers."""

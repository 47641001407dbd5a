"""Which examples get which backward passes, and when."""

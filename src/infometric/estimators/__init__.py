"""Which output-space vectors to pull back, with what weight, and the noise that follows."""

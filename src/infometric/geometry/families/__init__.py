"""Output distributions, with their Fisher information and cumulants."""

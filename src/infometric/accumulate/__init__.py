"""How each structure's sums grow, and become a result."""

"""Distances between outcomes, and the energetic information that follows from them."""

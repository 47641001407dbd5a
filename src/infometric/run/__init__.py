"""The loop that joins geometry, estimator, engine and structure."""

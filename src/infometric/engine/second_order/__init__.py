"""Second derivatives, per example."""

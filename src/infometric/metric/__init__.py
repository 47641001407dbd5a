"""The result and its algebra. It knows no model and no data."""

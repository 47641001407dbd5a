"""The forms that a metric takes: how each accumulates, and its algebra."""

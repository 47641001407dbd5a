"""Estimators: each chooses the output-space vectors to backpropagate, and states the resulting variance."""

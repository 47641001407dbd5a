"""From a batch and output-space vectors to per-example gradients. It knows no statistics."""

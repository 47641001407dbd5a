"""Output distributions and factors of their information. Tensors in, tensors out; knows no model."""

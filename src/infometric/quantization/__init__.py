"""``infometric quantize``: a type for each tensor of a GGUF file, chosen by the Fisher information."""

"""The file formats of quantized models, one subpackage each."""

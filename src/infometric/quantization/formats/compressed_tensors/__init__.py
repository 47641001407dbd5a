"""The compressed-tensors folder, which vLLM and transformers load.

It is a Hugging Face model's folder, in which each quantized layer has packed integer codes and a scale for
each group of columns in a row, in place of its weight.

Start reading at ``pipeline``. This subpackage needs the optional package ``compressed-tensors``.
"""

"""GGUF models for llama.cpp. We choose the types, and its program ``llama-quantize`` does the rounding.

Start reading at ``pipeline``. This subpackage needs the optional package ``gguf``.
"""

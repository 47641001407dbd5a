"""GGUF models for llama.cpp. Its program ``llama-quantize`` writes our types, which we then round again.

Start reading at ``pipeline``. This subpackage needs the optional package ``gguf``.
"""

"""Fused kernels for the powers and the margins of per-example gradients that are products of two factors.

    operands     what the kernels take
    products     the kernels, as functions of tensors
    programs     their Triton source

`infometric.core.dispatch` decides whether a kernel runs. Only `products` and `programs` import Triton.
"""

"""Fused kernels for the powers and the margins of per-example gradients that are products of two factors.

    fused        `add_powers` and `margins` for any `Gradient`: by a kernel if one suits, or else by PyTorch
    forms        which forms of `Gradient` suit a kernel, and how they become its operands
    operands     what the kernels take
    products     the kernels, as functions of tensors
    programs     their Triton source

A kernel's reference is the `Gradient`'s own method. Only `products` and `programs` import Triton.
"""

from infometric.engine.kernels.fused import add_powers, margins

__all__ = ["add_powers", "margins"]

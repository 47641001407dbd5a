"""Inner products of per-example gradients ``g`` in the inverse of a damped metric, ``(G + damping Id)^-1``.

Both functions take gradients in their compact forms, and materialise at most a tile of them at a time.

- `dot_products` pairs them with a few vectors, to which the caller has applied the inverse.
- `gram_matrices` pairs each example's gradients with each other, in the eigenbasis of one block of ``G``.

In the eigenbasis of a Kronecker block, an outer product ``g a^T`` is still one. With both sides rotated, and
``L`` the eigenvalues as a matrix ``(outputs, inputs)``,

    (g a^T) . (G + damping Id)^-1 (g' a^T)  =  sum_o g_o g'_o w_o,        w = (1 / (L + damping)) a^2.

The shapes have K directions (backward passes), B examples, Q vectors, D dampings and P elements.
"""

import math
from collections.abc import Iterator, Mapping, Sequence

import torch
from torch import Tensor

from infometric.core.layout import Layout
from infometric.core.memory import tile_size
from infometric.engine.gradients import EmbeddingGradient, Gradient, GradientSum, LinearGradient
from infometric.engine.rotation import Eigenbasis, Rotator


def dot_products(gradient: Gradient, vectors: Tensor) -> Tensor:
    """The products ``(K, B, Q)`` of one parameter's gradients with ``vectors (Q, P)``."""
    if isinstance(gradient, GradientSum):
        return torch.stack([dot_products(part, vectors) for part in gradient.parts]).sum(0)

    directions, examples = gradient.tensors[0].shape[:2]
    capacity = tile_size(vectors.device)
    if isinstance(gradient, EmbeddingGradient):
        values = gradient.values.to(vectors)
        index = gradient.index.to(vectors.device)
        tables = vectors.unflatten(1, (gradient.num_rows, -1)).split(max(1, capacity // values[0].numel()))
        return torch.cat([torch.einsum("kbti,qbti->kbq", values, table[:, index]) for table in tables], 2)

    if isinstance(gradient, LinearGradient) and gradient.is_outer_product:
        rows, columns = (factor[:, :, 0, 0].to(vectors) for factor in gradient.factors)
        matrices = vectors.unflatten(1, (rows.shape[2], -1))
        return torch.stack([((columns @ matrix.T) * rows).sum(2) for matrix in matrices], 2)

    # Short spans let a tile hold many examples, which share the cost of reading the vectors.
    products = vectors.new_zeros(directions, examples, len(vectors))
    size = vectors.shape[1]
    length = math.ceil(capacity / (directions * examples * gradient.alignment)) * gradient.alignment
    for start in range(0, size, length):
        for selected, span, tile in gradient.tiles_within(slice(start, min(start + length, size))):
            products[:, selected] += tile.to(vectors) @ vectors[:, span].T
    return products


def gram_matrices(
    gradients: Mapping[str, Gradient], block: Eigenbasis, layout: Layout, dampings: Sequence[float]
) -> Tensor:
    """The products ``g_k^T (block + damping Id)^-1 g_l`` of each example's gradients, ``(D, B, K, K)``.

    Args:
        gradients: The gradients of the block's parameters. Those that a batch did not use may be missing.
        block: The block.
        layout: The metric's parameters, dtype and device.
        dampings: Numbers that make all the eigenvalues positive.
    """
    eigenvalues = block.eigenvalues
    if block.is_diagonal:
        return _diagonal_gram_matrices(gradients[block.names[0]], eigenvalues, dampings)
    pieces = Rotator(layout).rotate(gradients, block)
    return torch.cat([_diagonal_gram_matrices(piece, eigenvalues, dampings) for piece in pieces], 1)


def _diagonal_gram_matrices(gradient: Gradient, diagonal: Tensor, dampings: Sequence[float]) -> Tensor:
    """`gram_matrices` for a block that is a ``diagonal (P,)``."""
    directions, examples = gradient.tensors[0].shape[:2]
    grams = diagonal.new_zeros(len(dampings), examples, directions, directions)
    for selected, vectors, weights in _weighted_vectors(gradient, diagonal, dampings):
        by_example = vectors.transpose(0, 1)
        for gram, weight in zip(grams, weights, strict=True):
            gram[selected] += (by_example * weight.unsqueeze(-2)) @ by_example.mT
    return grams


def _weighted_vectors(
    gradient: Gradient, diagonal: Tensor, dampings: Sequence[float]
) -> Iterator[tuple[slice, Tensor, Iterator[Tensor]]]:
    """Yield some examples, vectors ``(K, b, n)``, and for each damping weights ``(n,)`` or ``(b, n)``.

    The vectors' weighted products add up to those of the gradients in the damped diagonal's inverse.
    """

    def inverses(values: Tensor) -> Iterator[Tensor]:
        return ((values + damping).reciprocal_() for damping in dampings)

    if isinstance(gradient, EmbeddingGradient):  # only the rows that were looked up
        looked_up = diagonal.view(gradient.num_rows, -1)[gradient.index.to(diagonal.device)]
        yield slice(None), gradient.coalesced().values.flatten(2).to(diagonal), inverses(looked_up.flatten(1))
    elif isinstance(gradient, LinearGradient) and gradient.is_outer_product:
        squares = gradient.input[0, :, 0, 0].to(diagonal).square()
        inputs = squares.shape[1]
        matrix = diagonal.view(inputs, -1) if gradient.transposed else diagonal.view(-1, inputs).T
        weights = (squares @ inverse for inverse in inverses(matrix))
        yield slice(None), gradient.grad_output[:, :, 0, 0].to(diagonal), weights
    else:
        for selected, span, tile in gradient.tiles(gradient.tensors[0].new_empty(()).expand(len(diagonal))):
            yield selected, tile.to(diagonal), inverses(diagonal[span])

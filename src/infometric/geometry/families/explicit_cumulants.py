"""Cumulants that are stored as tensors, for a sufficient statistic with a small number C of entries."""

from collections.abc import Iterator, Sequence
from functools import cache
from itertools import combinations_with_replacement

import torch
from torch import Tensor

from infometric.geometry.families.cumulants import Cumulants, QuadratureNode

# The three ways to split four indices into two pairs, as einsum equations.
_PAIRINGS = ("...ab,...cd->...abcd", "...ac,...bd->...abcd", "...ad,...bc->...abcd")


class ExplicitCumulants(Cumulants):
    """The cumulants of a statistic ``t = mean + basis @ u``, from those of ``u``.

    A family chooses ``u`` to be well scaled and uncorrelated, so that contractions do not cancel even where
    the entries of ``t`` are nearly collinear.

    Args:
        mean: The mean of ``t``, ``(..., C)``.
        basis: ``(..., C, C)``, with a column for each entry of ``u``.
        tensors: The cumulants of ``u`` of orders 2, 3 and 4, each with that many last axes of size C.
    """

    def __init__(self, mean: Tensor, basis: Tensor, tensors: Sequence[Tensor]) -> None:
        super().__init__(mean)
        self._basis = basis
        self._tensors = tensors

    def nodes(self) -> Iterator[QuadratureNode]:
        # The central moments of orders 2 and 3 are the cumulants. That of order 4 adds the products of two
        # covariances (Soen and Sun, 2021, Lemma 5).
        second, third, fourth_cumulant = self._tensors
        fourth = fourth_cumulant + sum(torch.einsum(pairing, second, second) for pairing in _PAIRINGS)

        # Each moment is a weighted sum of outer powers of the nodes' vectors (see `QuadratureNode`). Those
        # are fixed in the coordinates u, so the weights of each order solve a linear system.
        size = self.mean.shape[-1]
        weights_by_order = []
        for order, moment in enumerate((second, third, fourth), start=2):
            indices, solver = _weight_solver(size, order)
            distinct_entries = moment[(..., *indices.T.to(moment.device))]
            weights_by_order.append(distinct_entries @ solver.to(moment))

        for index, direction in enumerate(_node_directions(size).to(self.mean)):
            node_weights = [weights[..., index] for weights in weights_by_order]
            yield QuadratureNode(self._basis @ direction, *node_weights)

    def _contract(self, vectors: Sequence[Tensor]) -> Tensor:
        order = len(vectors)
        in_basis = [torch.einsum("...a,...ab->...b", vector, self._basis) for vector in vectors]

        # For order 3, the equation is "...abc,...a,...b,...c->...".
        letters = "abcd"[:order]
        vector_subscripts = ",".join(f"...{letter}" for letter in letters)
        return torch.einsum(f"...{letters},{vector_subscripts}->...", self._tensors[order - 2], *in_basis)


def scalar_cumulants(mean: Tensor, second: Tensor, third: Tensor, fourth: Tensor) -> Cumulants:
    """The `Cumulants` of a scalar statistic, from its mean and its cumulants of orders 2, 3 and 4."""
    tensors = [second[..., None, None], third[..., None, None, None], fourth[..., None, None, None, None]]
    return ExplicitCumulants(mean[..., None], torch.ones_like(tensors[0]), tensors)


def symmetric_tensor(entries: Sequence[Tensor]) -> Tensor:
    """Build a symmetric tensor ``(..., 2, ..., 2)`` of order ``len(entries) - 1`` over two statistics.

    ``entries[n]`` is its value wherever ``n`` of the indices are 1, and the others 0.
    """
    order = len(entries) - 1
    zero_and_one = torch.arange(2, device=entries[0].device)
    index_sums = zero_and_one
    for _ in range(order - 1):
        index_sums = index_sums[..., None] + zero_and_one
    return torch.stack(list(entries), -1)[..., index_sums]


def _distinct_indices(size: int, order: int) -> Tensor:
    """The indices of a symmetric tensor's distinct entries, ``(count, order)``."""
    return torch.tensor(list(combinations_with_replacement(range(size), order)), device="cpu")


@cache
def _node_directions(size: int) -> Tensor:
    """Unit vectors ``(count, size)`` whose fourth outer powers are a basis of the symmetric tensors.

    The simplex lattice (the vectors of non-negative integers that sum to 4) has that property, and so has any
    invertible linear image of it. Shifting it widens the angles between the vectors, for smaller weights.
    """
    lattice = torch.nn.functional.one_hot(_distinct_indices(size, 4), size).sum(1).double()
    shifted = lattice - 2 / size
    directions: Tensor = shifted / shifted.norm(dim=-1, keepdim=True)
    return directions


@cache
def _weight_solver(size: int, order: int) -> tuple[Tensor, Tensor]:
    """The indices of a moment's distinct entries, and the matrix from those entries to the nodes' weights."""
    indices = _distinct_indices(size, order)
    outer_powers = _node_directions(size)[:, indices].prod(-1)  # (nodes, distinct entries)
    return indices, torch.linalg.pinv(outer_powers)

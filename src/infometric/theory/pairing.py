"""Which pairs of a matrix's entries a covariance is computed for.

Every formula for the covariance of the entries ``ij`` and ``kl`` of a symmetric ``(P, P)`` estimate is built
from three kinds of product. A pairing evaluates them, so that one formula gives either each entry's variance
or all the covariances. P is the number of parameters.
"""

from abc import ABC, abstractmethod

import torch
from torch import Tensor

from infometric.core.memory import require_memory

_TEMPORARIES = 14  # how many tensors of a pairing's shape a closed form may hold at once


class Pairing(ABC):
    """A set of pairs of entries ``(ij, kl)``. Each method returns one value for every pair.

    Attributes:
        ndim: The number of axes of those results, each of size P.
    """

    ndim: int

    @abstractmethod
    def product(self, a: Tensor, b: Tensor) -> Tensor:
        """``a[i, j] b[k, l]``."""

    @abstractmethod
    def normal_covariance(self, a: Tensor) -> Tensor:
        """``a[i, k] a[j, l] + a[i, l] a[j, k]``.

        This is the covariance of ``s s^T`` if ``s`` is normal, with mean zero and covariance ``a``.
        """

    @abstractmethod
    def fourth_moment(self, weights: Tensor, rows: Tensor) -> Tensor:
        """The sum of ``weight row[i] row[j] row[k] row[l]`` over ``weights (K,)`` and ``rows (K, P)``."""

    def check_memory(self, parameters: int, device: torch.device) -> None:
        """Raise `TooLargeError` if a closed form over this many parameters would not fit in memory."""
        quantity = "variance" if self.ndim == 2 else "covariance"
        require_memory(
            8 * _TEMPORARIES * parameters**self.ndim,
            device,
            f"the {quantity} of a matrix over {parameters:,} parameters",
            'Select fewer with params=[...]. im.variance also has "diagonal".',
        )


class EntrywisePairing(Pairing):
    """Pairs each entry with itself, which gives variances, ``(P, P)``."""

    ndim = 2

    def product(self, a: Tensor, b: Tensor) -> Tensor:
        return a * b

    def normal_covariance(self, a: Tensor) -> Tensor:
        return torch.outer(a.diagonal(), a.diagonal()).addcmul_(a, a)

    def fourth_moment(self, weights: Tensor, rows: Tensor) -> Tensor:
        return second_moment(weights, rows.square())


class FullPairing(Pairing):
    """Pairs each entry with every entry, which gives covariances, ``(P, P, P, P)``."""

    ndim = 4

    def product(self, a: Tensor, b: Tensor) -> Tensor:
        return torch.einsum("ij,kl->ijkl", a, b)

    def normal_covariance(self, a: Tensor) -> Tensor:
        return torch.einsum("ik,jl->ijkl", a, a) + torch.einsum("il,jk->ijkl", a, a)

    def fourth_moment(self, weights: Tensor, rows: Tensor) -> Tensor:
        outer_products = torch.einsum("ki,kj->kij", rows, rows).flatten(1)
        return second_moment(weights, outer_products).view([rows.shape[1]] * 4)


def second_moment(weights: Tensor, rows: Tensor) -> Tensor:
    """The sum of ``weight row row^T`` over ``weights (K,)`` and ``rows (K, P)``, as a ``(P, P)`` matrix."""
    return rows.T @ (weights[:, None] * rows)

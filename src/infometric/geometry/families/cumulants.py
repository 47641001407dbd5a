"""The interface to the cumulants of a sufficient statistic, on which the variance theory is built.

An exponential family has ``log p(y) = natural . t(y) - A(natural)``, up to a term in ``y`` alone. For a
classifier with C classes, the *natural parameter* is the logits, and the *sufficient statistic* ``t(y)`` is
the one-hot label, whose mean is the probabilities. The first three *cumulants* of ``t`` are its mean, its
covariance and its third central moment. The fourth is the fourth central moment less that of a Gaussian with
the same covariance.

`Cumulants` has three implementations: `CategoricalCumulants` for the categorical family, `ExplicitCumulants`
for the other closed forms, and `AutodiffCumulants` for a user's family.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from numbers import Integral

import torch
from torch import Tensor

from infometric.core.errors import ArgumentError, ShapeError
from infometric.core.memory import require_memory
from infometric.core.numerics import cast_like


@dataclass(frozen=True)
class QuadratureNode:
    """One term of a weighted sum that gives the statistic's central moments of orders 2, 3 and 4 exactly.

    A moment of order 4 has ``C^4`` entries, but a backward pass takes one vector. So the moment of order m is
    written as a sum over nodes: the weight for that order, times the m-fold outer product of ``vector``.

    A classifier has a node for each label. Its vector is the one-hot label less the probabilities, and all
    three weights are the label's probability. For other families the weights differ, and may be negative.

    Attributes:
        vector: The node, ``(..., C)``.
        second: Its weight in the second moment, ``(...)``.
        third: Its weight in the third moment.
        fourth: Its weight in the fourth moment.
    """

    vector: Tensor
    second: Tensor
    third: Tensor
    fourth: Tensor


class Cumulants(ABC):
    """The first four cumulants of a sufficient statistic ``t(y)``, at each position and in float64.

    Get them from `ExponentialFamily.cumulants`. They determine the variance of the Fisher estimators that
    sample labels (Soen and Sun, 2021, Theorems 4 and 6).

    For a classifier, ``t(y)`` is the one-hot label, and the natural parameter is the logits.

    The leading axes ``...`` of every shape index the positions, such as examples or tokens, each with its own
    distribution. The statistic is flattened to size C, which is 1 for a scalar family. With
    ``delta = t - mean``, the methods use these tensors:

    - ``I_ab = E[delta_a delta_b]``, the covariance. It is the Fisher information with respect to the
      natural parameter (Lemma 2).
    - ``K_abcd = E[delta_a delta_b delta_c delta_d]``, the fourth central moment.
    - ``T_abcd = K_abcd - I_ab I_cd``, the *excess*. It is the covariance of ``delta delta^T``. It is not the
      fourth cumulant, as in "excess kurtosis": for a scalar, ``T = K - I^2`` and that is ``K - 3 I^2``.

    Attributes:
        mean: The first cumulant, ``(..., C)``.

    Example:
        Every cumulant of a Poisson count is its rate, here 3, so ``K = 3 + 3 * 3^2``:

        >>> import torch, infometric as im
        >>> counts = im.families.Poisson().cumulants(torch.tensor(3.0).log())
        >>> round(counts.tensor(4).item(), 4), round(counts.moment_tensor().item(), 4)
        (3.0, 30.0)
    """

    def __init__(self, mean: Tensor) -> None:
        self.mean = mean

    def contract(self, *vectors: Tensor) -> Tensor:
        """Contract the cumulant of order ``len(vectors)`` with the vectors, without building the tensor.

        For example, ``contract(u, v)`` is ``u^T I v``, the covariance of ``u . t`` and ``v . t``.

        Args:
            vectors: One to four tensors ``(..., C)`` that broadcast against `mean`.

        Returns:
            One number per position, ``(...)``.
        """
        _check_order(len(vectors))
        if any(vector.shape[-1:] != self.mean.shape[-1:] for vector in vectors):
            raise ShapeError(
                f"The statistic has size {self.mean.shape[-1]}, but the vectors have the shapes "
                f"{[tuple(vector.shape) for vector in vectors]}.\nGive each a last axis of that size."
            )
        vectors = tuple(cast_like(vector, self.mean) for vector in vectors)
        if len(vectors) == 1:
            return dot(self.mean, vectors[0])
        return self._contract(vectors)

    def moment(self, u: Tensor, v: Tensor, w: Tensor, x: Tensor) -> Tensor:
        """Contract the fourth central moment ``K`` with four vectors ``(..., C)``.

        The result is ``E[(u . delta) (v . delta) (w . delta) (x . delta)]``, one number per position. With
        ``k4`` the fourth cumulant (Soen and Sun, Lemma 5),

            K(u, v, w, x) = k4(u, v, w, x) + I(u, v) I(w, x) + I(u, w) I(v, x) + I(u, x) I(v, w).
        """
        return self.contract(u, v, w, x) + self._pairings(u, v, w, x)

    def tensor(self, order: int) -> Tensor:
        """Build the cumulant of order 1 to 4 as a tensor with that many last axes of size C.

        Raises:
            TooLargeError: If it does not fit in memory. `contract` never builds it.
        """
        _check_order(order)
        return self._materialise(self.contract, order)

    def moment_tensor(self) -> Tensor:
        """Build the fourth central moment ``K`` as a tensor ``(..., C, C, C, C)``."""
        return self._materialise(self.moment, 4)

    def marginals(self) -> tuple[Tensor, Tensor]:
        """The moments of each entry of the statistic by itself, that is, of its marginal distribution.

        Returns:
            The variances ``I_aa`` and the fourth central moments ``K_aaaa``, ``(..., C)`` each.
        """
        basis = self._standard_basis()
        variances = self.contract(basis, basis)
        fourth_moments = self.moment(basis, basis, basis, basis)
        return variances.movedim(0, -1), fourth_moments.movedim(0, -1)

    def information_norm(self, q: float = 2) -> Tensor:
        """The entrywise ``q``-norm of the covariance ``I`` at each position: Frobenius by default.

        It is ``q`` because `infometric.bounds` pairs it with a ``p``-norm, where ``1/p + 1/q = 1``.
        """
        return entrywise_norm(self.tensor(2), q, (-2, -1))

    def excess_norm(self, q: float = 2) -> Tensor:
        """The entrywise ``q``-norm of the excess ``T`` at each position: Frobenius by default."""
        return entrywise_norm(self._excess(), q, (-4, -3, -2, -1))

    def excess_trace(self) -> Tensor:
        """The trace of ``T`` as a matrix over pairs of indices: ``sum_ab T_abab = E|delta|^4 - |I|_F^2``."""
        return torch.einsum("...abab->...", self._excess()).clamp_min(0)

    @property
    def node_count(self) -> int:
        """The number of `nodes`."""
        # The nodes' weights are the unknowns of a linear system, which has an equation for each distinct
        # entry of a symmetric tensor of order 4.
        return math.comb(self.mean.shape[-1] + 3, 4)

    @abstractmethod
    def nodes(self) -> Iterator[QuadratureNode]:
        """Yield the nodes of a quadrature rule that is exact for the central moments of orders 2 to 4.

        Each has a ``vector`` ``(..., C)`` and the weights ``second``, ``third`` and ``fourth``. For example,
        ``E[(u . delta)^3]`` is the sum of ``third * (u . vector)^3``. Pulling the moments back through a
        model takes one backward pass for each node.
        """

    @abstractmethod
    def _contract(self, vectors: Sequence[Tensor]) -> Tensor:
        """`contract`, for two to four validated vectors."""

    def _pairings(self, u: Tensor, v: Tensor, w: Tensor, x: Tensor) -> Tensor:
        """The fourth central moment less the fourth cumulant."""
        cov = self.contract
        return cov(u, v) * cov(w, x) + cov(u, w) * cov(v, x) + cov(u, x) * cov(v, w)

    def _excess(self) -> Tensor:
        covariance = self.tensor(2)
        return self.moment_tensor() - torch.einsum("...ab,...cd->...abcd", covariance, covariance)

    def _standard_basis(self) -> Tensor:
        """The C unit vectors as ``(C, 1, ..., 1, C)``, so that each broadcasts against `mean`."""
        size = self.mean.shape[-1]
        batch_axes = [1] * (self.mean.ndim - 1)
        identity = torch.eye(size, dtype=self.mean.dtype, device=self.mean.device)
        return identity.view(size, *batch_axes, size)

    def _materialise(self, form: Callable[..., Tensor], order: int, basis: Tensor | None = None) -> Tensor:
        """Build the tensor of a multilinear form by evaluating it on every tuple of basis vectors.

        Args:
            form: Takes ``order`` vectors, and broadcasts over their leading axes.
            order: The number of axes of size C that the result has after those of the positions.
            basis: C vectors as ``(C, ..., C)``. By default, the unit vectors.
        """
        size = self.mean.shape[-1]
        require_memory(
            64 * self.mean.numel() * size ** (order - 1),  # bytes for eight such tensors in float64
            self.mean.device,
            f"a tensor of order {order} over {size:,} statistics",
            "Use contract() or moment(), which never build it.",
        )
        if basis is None:
            basis = self._standard_basis()

        # Each argument runs through the basis along a leading axis of its own, as in a meshgrid.
        arguments = []
        for axis in range(order):
            later_axes = [1] * (order - 1 - axis)
            arguments.append(basis.view(size, *later_axes, *basis.shape[1:]))
        return form(*arguments).movedim(tuple(range(order)), tuple(range(-order, 0)))


def dot(u: Tensor, v: Tensor) -> Tensor:
    """The sum of ``u * v`` over the last axis, without materialising their broadcast product."""
    return torch.einsum("...a,...a->...", u, v)


def entrywise_norm(tensor: Tensor, p: float, dim: int | tuple[int, ...] | None = None) -> Tensor:
    """The ``p``-norm of the elements along ``dim``, scaled first so that their powers stay in range.

    The tensor must be in float64: in float32 the floor under the scale is 0, and zeros would give NaN.
    """
    largest: Tensor = torch.linalg.vector_norm(tensor, math.inf, dim, keepdim=True).clamp_min(1e-300)
    norms: Tensor = torch.linalg.vector_norm(tensor / largest, p, dim)
    return norms * largest.view(norms.shape)


def _check_order(order: int) -> None:
    if not isinstance(order, Integral) or order not in (1, 2, 3, 4):
        raise ArgumentError(f"There are cumulants of order 1 to 4, not {order!r}.")

"""Cumulants of a family's sufficient statistic, up to the fourth (Soen and Sun, Lemmas 2 and 5)."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache, reduce
from itertools import combinations_with_replacement
from numbers import Integral

import torch
from torch import Tensor

from infometric.core.errors import ArgumentError, ShapeError
from infometric.core.graph import float64_variable
from infometric.core.memory import require_memory
from infometric.core.numerics import cast_like


@dataclass(frozen=True)
class Node:
    """A term of a rule that gives the central moments exactly: ``E[delta^m] = sum weight_m * vector^m``.

    Attributes:
        vector: ``(..., C)``.
        second: Its weight in the second moment, ``(...)``. Weights may be negative.
        third: Its weight in the third.
        fourth: Its weight in the fourth.
    """

    vector: Tensor
    second: Tensor
    third: Tensor
    fourth: Tensor


class Cumulants(ABC):
    """The cumulants of ``t(y)`` at each of some positions, in float64. Get them from ``family.cumulants``.

    The statistic is flat, of size C (1 for a scalar family). With ``delta = t - mean``, ``I`` is its
    covariance, ``K`` its fourth central moment, and the excess ``T = K - I (x) I`` is the covariance of
    ``delta delta^T``.

    Attributes:
        mean: The first cumulant, ``(..., C)``.

    Example:
        >>> import torch, infometric as im
        >>> counts = im.families.Poisson().cumulants(torch.tensor(3.0).log())
        >>> round(counts.tensor(4).item(), 4), round(counts.moment_tensor().item(), 4)
        (3.0, 30.0)
    """

    def __init__(self, mean: Tensor) -> None:
        self.mean = mean

    def contract(self, *vectors: Tensor) -> Tensor:
        """The cumulant of order ``len(vectors)`` applied to vectors that broadcast against `mean`.

        The tensor itself is never built.
        """
        _check_order(len(vectors))
        if any(vector.shape[-1:] != self.mean.shape[-1:] for vector in vectors):
            raise ShapeError(
                f"The statistic has size {self.mean.shape[-1]}, but the vectors have the shapes "
                f"{[tuple(vector.shape) for vector in vectors]}.\nGive each a last axis of that size."
            )
        vectors = tuple(cast_like(vector, self.mean) for vector in vectors)
        return dot(self.mean, vectors[0]) if len(vectors) == 1 else self._contract(vectors)

    def moment(self, u: Tensor, v: Tensor, w: Tensor, x: Tensor) -> Tensor:
        """``K(u, v, w, x)``: the fourth cumulant plus the three pairings of ``I`` (Lemma 5)."""
        return self.contract(u, v, w, x) + self._pairings(u, v, w, x)

    def tensor(self, order: int) -> Tensor:
        """The cumulant of order 1 to 4, ``(..., C, ..., C)``."""
        _check_order(order)
        return self._write_out(self.contract, order)

    def moment_tensor(self) -> Tensor:
        """``K``, ``(..., C, C, C, C)``."""
        return self._write_out(self.moment, 4)

    def marginals(self) -> tuple[Tensor, Tensor]:
        """Each entry's own variance and fourth central moment, ``(..., C)`` each."""
        axes = self._identity()
        return self.contract(axes, axes).movedim(0, -1), self.moment(axes, axes, axes, axes).movedim(0, -1)

    def information_norm(self, q: float = 2) -> Tensor:
        """The entrywise ``q``-norm of ``I`` at each position."""
        return entrywise_norm(self.tensor(2), q, (-2, -1))

    def excess_norm(self, q: float = 2) -> Tensor:
        """The entrywise ``q``-norm of ``T`` at each position."""
        return entrywise_norm(self._excess(), q, (-4, -3, -2, -1))

    def excess_trace(self) -> Tensor:
        """``E|delta|^4 - |I|_F^2``, the trace of ``T`` as a matrix over pairs of indices."""
        return torch.einsum("...abab->...", self._excess()).clamp_min(0)

    @property
    def node_count(self) -> int:
        """How many `nodes` there are."""
        return math.comb(self.mean.shape[-1] + 3, 4)

    @abstractmethod
    def nodes(self) -> Iterator[Node]:
        """A rule for the second to fourth central moments. A model needs a backward pass for each node."""

    @abstractmethod
    def _contract(self, vectors: Sequence[Tensor]) -> Tensor:
        """`contract`, for two to four checked vectors."""

    def _pairings(self, u: Tensor, v: Tensor, w: Tensor, x: Tensor) -> Tensor:
        pair = self.contract
        return pair(u, v) * pair(w, x) + pair(u, w) * pair(v, x) + pair(u, x) * pair(v, w)

    def _excess(self) -> Tensor:
        second = self.tensor(2)
        return self.moment_tensor() - torch.einsum("...ab,...cd->...abcd", second, second)

    def _identity(self) -> Tensor:
        size = self.mean.shape[-1]
        return torch.eye(size, dtype=self.mean.dtype, device=self.mean.device).view(
            size, *[1] * (self.mean.ndim - 1), size
        )

    def _write_out(self, form: Callable[..., Tensor], order: int, axes: Tensor | None = None) -> Tensor:
        """A multilinear form on every choice of ``order`` of the ``axes``, which are ``(C, ..., C)``."""
        size = self.mean.shape[-1]
        require_memory(
            64 * self.mean.numel() * size ** (order - 1),
            self.mean.device,
            f"a tensor of order {order} over {size:,} statistics",
            "Use contract() or moment(), which never build it.",
        )
        axes = self._identity() if axes is None else axes
        spread = [axes.view(size, *[1] * later, *axes.shape[1:]) for later in reversed(range(order))]
        return form(*spread).movedim(tuple(range(order)), tuple(range(-order, 0)))


class Tabulated(Cumulants):
    """Cumulants of ``delta = basis @ u``, for a short and well-scaled ``u`` whose own are written out.

    Args:
        mean: ``(..., C)``.
        basis: ``(..., C, C)``.
        cores: The second, third and fourth cumulants of ``u``.
    """

    def __init__(self, mean: Tensor, basis: Tensor, cores: Sequence[Tensor]) -> None:
        super().__init__(mean)
        self._basis, self._cores = basis, cores

    def nodes(self) -> Iterator[Node]:
        second, third, fourth = self._cores
        pairings = ("...ab,...cd->...abcd", "...ac,...bd->...abcd", "...ad,...bc->...abcd")
        fourth = fourth + sum(torch.einsum(pairing, second, second) for pairing in pairings)
        size, weights = self.mean.shape[-1], []
        for order, moment in enumerate((second, third, fourth), start=2):
            entries, inverse = _solver(size, order)
            weights.append(moment[(..., *entries.T.to(moment.device))] @ inverse.to(moment))
        for k, direction in enumerate(_directions(size).to(self.mean)):
            yield Node(self._basis @ direction, *(weight[..., k] for weight in weights))

    def _contract(self, vectors: Sequence[Tensor]) -> Tensor:
        letters = "abcd"[: len(vectors)]
        local = [torch.einsum("...a,...ab->...b", vector, self._basis) for vector in vectors]
        formula = f"...{letters},{','.join(f'...{letter}' for letter in letters)}->..."
        return torch.einsum(formula, self._cores[len(vectors) - 2], *local)


class Differentiated(Cumulants):
    """Cumulants as derivatives of the log-partition function, by autodiff.

    Args:
        gradient: Takes natural parameters ``(N, C)`` to the mean ``grad A``, itself differentiable.
        natural: ``(..., C)``.
    """

    def __init__(self, gradient: Callable[[Tensor], Tensor], natural: Tensor) -> None:
        self._gradient, self._natural = gradient, natural
        super().__init__(self._along(()))

    def nodes(self) -> Iterator[Node]:
        covariance = self.tensor(2)
        scales = covariance.diagonal(dim1=-2, dim2=-1).clamp_min(1e-150).sqrt()[..., None]
        values, vectors = torch.linalg.eigh(covariance / scales / scales.mT)
        kept = (values > 1e-13)[..., None, :]  # a statistic may be redundant, as softmax's is
        roots = values.clamp_min(1e-13).sqrt()[..., None, :]
        duals = (vectors / scales / roots * kept).movedim(-1, 0).contiguous()
        cores = [self._write_out(self.contract, order, duals) for order in (2, 3, 4)]
        return Tabulated(self.mean, vectors * scales * roots * kept, cores).nodes()

    def _contract(self, vectors: Sequence[Tensor]) -> Tensor:
        return dot(self._along(vectors[:-1]), vectors[-1])

    def _along(self, vectors: Sequence[Tensor]) -> Tensor:
        """The derivative of the mean along each of the vectors in turn."""
        natural, *spread = torch.broadcast_tensors(self._natural, *vectors)
        with float64_variable(natural.reshape(-1, natural.shape[-1])) as point:
            slope = self._gradient(point)
            for vector in spread:
                if not slope.requires_grad:
                    return torch.zeros_like(natural)
                seed = vector.reshape(point.shape).clone()
                (slope,) = torch.autograd.grad(slope, point, seed, create_graph=True, materialize_grads=True)
        return slope.detach().view(natural.shape)


def scalar(mean: Tensor, second: Tensor, third: Tensor, fourth: Tensor) -> Cumulants:
    """The cumulants of a scalar statistic, from their values."""
    cores = [value[(..., *[None] * order)] for order, value in enumerate((second, third, fourth), start=2)]
    return Tabulated(mean[..., None], torch.ones_like(cores[0]), cores)


def symmetric(entries: Sequence[Tensor]) -> Tensor:
    """A symmetric tensor over two statistics, from its entries by how many indices name the second."""
    counts = reduce(
        lambda a, b: a[..., None] + b, [torch.arange(2, device=entries[0].device)] * (len(entries) - 1)
    )
    return torch.stack(list(entries), -1)[..., counts]


def dot(u: Tensor, v: Tensor) -> Tensor:
    """The sum of ``u * v`` over the last axis, without writing out their broadcast product."""
    return torch.einsum("...a,...a->...", u, v)


def entrywise_norm(tensor: Tensor, p: float, dim: int | tuple[int, ...] | None = None) -> Tensor:
    """The ``p``-norm of the entries along ``dim``, whose powers may be out of range."""
    largest: Tensor = torch.linalg.vector_norm(tensor, math.inf, dim, keepdim=True).clamp_min(1e-300)
    norms: Tensor = torch.linalg.vector_norm(tensor / largest, p, dim)
    return norms * largest.view(norms.shape)


def _check_order(order: int) -> None:
    if not isinstance(order, Integral) or order not in (1, 2, 3, 4):
        raise ArgumentError(f"There are cumulants of order 1 to 4, not {order!r}.")


def _entries(size: int, order: int) -> Tensor:
    """The indices of a symmetric tensor's distinct entries."""
    return torch.tensor(list(combinations_with_replacement(range(size), order)), device="cpu")


@cache
def _directions(size: int) -> Tensor:
    """Unit vectors whose fourth powers are a basis of the symmetric tensors.

    Any linear image of the simplex lattice will do. The shift spreads it out, for smaller weights.
    """
    lattice = torch.nn.functional.one_hot(_entries(size, 4), size).sum(1).double() - 2 / size
    directions: Tensor = lattice / lattice.norm(dim=-1, keepdim=True)
    return directions


@cache
def _solver(size: int, order: int) -> tuple[Tensor, Tensor]:
    """A symmetric tensor's distinct entries, and the matrix from these to weights of `_directions`."""
    entries = _entries(size, order)
    return entries, torch.linalg.pinv(_directions(size)[:, entries].prod(-1))

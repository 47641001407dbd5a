"""`Block`, the unit that stored metrics are made of, and the diagonal and dense kinds of it.

A *metric* is a symmetric matrix over a model's parameters, such as the Fisher. A *block* is a square on its
diagonal that covers some of them, such as one layer's. Outside its blocks, a stored metric is zero.

A block supplies its eigenvalues and the rotations to and from its eigenbasis. Products, solves, determinants
and samples follow from those. The other kinds are in kronecker.py, lowrank.py and margins.py.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, ClassVar, Self, TypeVar

import torch
from torch import Tensor

from infometric.core.layout import Layout, abridge
from infometric.core.memory import require_memory
from infometric.core.numerics import absmax, cast_like, to_float64
from infometric.core.wording import Phrase
from infometric.metric.cholesky import Cholesky
from infometric.metric.solvers import SolveError

T = TypeVar("T")

# An eigenvalue below this many machine epsilons, relative to the largest, cannot be told from zero.
_ROUNDING_EPSILONS = 8

# With a damping above this fraction of the trace, an eigendecomposition in float64 is accurate enough.
_AMPLE_RELATIVE_DAMPING = 1e-9


class SingularError(SolveError):
    """A matrix is singular to within its rounding error."""


def cached_for_autograd(compute: Callable[[Any], T]) -> cached_property[T]:
    """A cached property that is computed outside inference mode, so that autograd can use it later."""
    return cached_property(torch.inference_mode(False)(compute))


@dataclass(frozen=True, eq=False)
class Block(ABC):
    """A symmetric matrix ``Q diag(eigenvalues) Q^T`` over some parameters. Vectors are rows ``(n, size)``.

    The fields of a subclass are saved under their names, so those are part of the file format.

    Attributes:
        names: The block's parameters, in the order in which a vector holds their elements.
    """

    names: tuple[str, ...]

    #: The name of this class of block in a file.
    kind: ClassVar[str]

    #: The name of the field that the matrix is linear in: scaling that tensor scales the matrix.
    linear_in: ClassVar[str]

    #: Whether the matrix is diagonal, so that no eigenvalue has the rounding error of a larger one.
    is_diagonal: ClassVar[bool] = False

    @property
    @abstractmethod
    def size(self) -> int:
        """The length of a vector: the number of elements of the block's parameters."""

    @property
    @abstractmethod
    def eigenvalues(self) -> Tensor:
        """The eigenvalues ``(size,)``. They are not sorted, but in the order of `rotate`'s coordinates."""

    @abstractmethod
    def diagonal(self) -> Tensor:
        """The diagonal of the matrix, ``(size,)``."""

    @abstractmethod
    def rotate(self, rows: Tensor) -> Tensor:
        """The coordinates of each row in the eigenbasis: ``rows @ Q``."""

    @abstractmethod
    def unrotate(self, rows: Tensor) -> Tensor:
        """The inverse of `rotate`: ``rows @ Q^T``."""

    @property
    def tensors(self) -> dict[str, Tensor]:
        """The fields that are tensors, by name."""
        fields = {name: getattr(self, name) for name in self.__dataclass_fields__}
        return {name: value for name, value in fields.items() if isinstance(value, Tensor)}

    @cached_property
    def absolute_trace(self) -> float:
        """The sum of the magnitudes on the diagonal."""
        with torch.no_grad():
            return float(self.diagonal().abs().sum())

    @cached_property
    def computed_dtype(self) -> torch.dtype:
        """The dtype whose rounding errors the block has. Converting it to float64 does not remove them."""
        tensor = self.tensors[self.linear_in]
        return torch.float32 if _was_float32(tensor) else tensor.dtype

    @cached_property
    def spectrum_errors(self) -> dict[float, float]:
        """A cache for `rounding`: by damping, how far rounding has moved the eigenvalues."""
        return {}

    def apply(self, rows: Tensor) -> Tensor:
        """The product of the matrix with each row."""
        return self.unrotate(self.rotate(rows) * self.eigenvalues)

    def to_dense(self) -> Tensor:
        """The matrix as a tensor ``(size, size)``."""
        identity = torch.diag(torch.ones_like(self.diagonal()))
        return self.apply(identity)

    def solve(self, rows: Tensor, damping: float) -> Tensor:
        """The product of the damped matrix's inverse with each row."""
        if factor := self.cholesky(damping):
            return factor.solve(rows)
        return self.unrotate(self.rotate(rows) / self.damped_eigenvalues(damping))

    def logdet(self, damping: float) -> float:
        """The log-determinant of the damped matrix."""
        if factor := self.cholesky(damping):
            return factor.logdet()
        return float(to_float64(self.damped_eigenvalues(damping)).log().sum())

    def sample(self, noise: Tensor, damping: float) -> Tensor:
        """Turn standard normal rows into draws whose covariance is the damped matrix's inverse."""
        if factor := self.cholesky(damping):
            return factor.sample(noise)
        return self.unrotate(noise * self.damped_eigenvalues(damping).rsqrt())

    def cholesky(self, damping: float) -> Cholesky | None:
        """A Cholesky factor of the damped matrix to use in place of the eigenbasis, or None.

        A block offers one where the damping is so small that the error of its smallest eigenvalues matters.
        """
        return None

    def damped_eigenvalues(self, damping: float) -> Tensor:
        """The eigenvalues plus ``damping``.

        Raises:
            SolveError: One of them is not positive or, without damping, is within rounding error of zero.
        """
        threshold = 0 if damping else self._zero_threshold
        if self._min_eigenvalue + damping > threshold:
            return self.eigenvalues + damping

        names = abridge(self.names, most=2)
        if self._min_eigenvalue < 0:
            raise SolveError(
                f"The metric has negative curvature: its block of {names} has the eigenvalue "
                f"{self._min_eigenvalue:.3g}.",
                remedy=Phrase(
                    "Use damping above {least}, or a positive semidefinite estimator such as {probe}.",
                    least=f"{-self._min_eigenvalue:.3g}",
                ),
            )
        raise SingularError(
            f"The metric is singular in its block of {names}.", remedy=Phrase("Pass a positive {damping}")
        )

    def converted(self, factor: float, layout: Layout) -> Self:
        """The block times ``factor``, in the layout's dtype and on its device."""
        tensors = {name: layout.cast(tensor) for name, tensor in self.tensors.items()}
        if factor != 1:
            tensors[self.linear_in] = tensors[self.linear_in] * factor
        block = replace(self, **tensors)  # type: ignore[arg-type]
        if layout.dtype == torch.float64 and not self.is_diagonal:
            vars(block)["computed_dtype"] = self.computed_dtype
        return block

    @cached_property
    def _min_eigenvalue(self) -> float:
        return float(self.eigenvalues.min()) if self.size else math.inf

    @property
    def _zero_threshold(self) -> float:
        """The largest value that rounding may have given to an eigenvalue that is really zero."""
        if self.is_diagonal:
            return 0.0
        epsilon = torch.finfo(self.eigenvalues.dtype).eps
        return _ROUNDING_EPSILONS * epsilon * float(absmax(self.eigenvalues))


@dataclass(frozen=True, eq=False)
class DiagonalBlock(Block):
    """A diagonal matrix over one parameter. Its eigenbasis is the standard basis.

    Attributes:
        values: The diagonal, in the parameter's shape.
    """

    values: Tensor
    kind = "diagonal"
    linear_in = "values"
    is_diagonal = True

    @property
    def size(self) -> int:
        return self.values.numel()

    @property
    def eigenvalues(self) -> Tensor:
        return self.values.reshape(-1)

    def diagonal(self) -> Tensor:
        return self.eigenvalues

    def rotate(self, rows: Tensor) -> Tensor:
        return rows

    def unrotate(self, rows: Tensor) -> Tensor:
        return rows


@dataclass(frozen=True, eq=False)
class DenseBlock(Block):
    """A full matrix over one or more parameters. It is decomposed in float64, whatever its own dtype.

    Attributes:
        matrix: ``(size, size)``.
    """

    matrix: Tensor
    kind = "dense"
    linear_in = "matrix"

    def __post_init__(self) -> None:
        if self.matrix.shape != (self.size, self.size):
            raise ValueError(f"a block of shape {tuple(self.matrix.shape)} is not square")

    @property
    def size(self) -> int:
        return len(self.matrix)

    @property
    def eigenvalues(self) -> Tensor:
        eigenvalues, _ = self._eigendecomposition
        return eigenvalues

    def diagonal(self) -> Tensor:
        return self.matrix.diagonal().clone()

    def rotate(self, rows: Tensor) -> Tensor:
        _, eigenvectors = self._eigendecomposition
        return cast_like(to_float64(rows) @ eigenvectors, rows)

    def unrotate(self, rows: Tensor) -> Tensor:
        _, eigenvectors = self._eigendecomposition
        return cast_like(to_float64(rows) @ eigenvectors.T, rows)

    def apply(self, rows: Tensor) -> Tensor:
        return rows @ self.matrix

    def to_dense(self) -> Tensor:
        return self.matrix

    def solve(self, rows: Tensor, damping: float) -> Tensor:
        # A Cholesky factorisation is ten times quicker than an eigendecomposition that is not yet cached.
        is_decomposed = "_eigendecomposition" in vars(self)
        is_clear_of_rounding = damping > self._relative_rounding * self.absolute_trace
        if not is_decomposed and is_clear_of_rounding and (factor := self._factor(damping, rounding=0)):
            return factor.solve(rows)
        return super().solve(rows, damping)

    def cholesky(self, damping: float) -> Cholesky | None:
        if damping > max(self._relative_rounding, _AMPLE_RELATIVE_DAMPING) * self.absolute_trace:
            return None
        return self._factor(damping, self._relative_rounding)

    @torch.inference_mode(False)
    def _factor(self, damping: float, rounding: float) -> Cholesky | None:
        cache = self._cholesky_cache
        if (damping, rounding) not in cache:
            cache.clear()
            _require_workspace(self.matrix)
            cache[damping, rounding] = Cholesky.of(self.matrix, damping, rounding)
        return cache[damping, rounding]

    @property
    def _relative_rounding(self) -> float:
        return _ROUNDING_EPSILONS * torch.finfo(self.computed_dtype).eps

    @cached_property
    def _cholesky_cache(self) -> dict[tuple[float, float], Cholesky | None]:
        """The latest Cholesky factor, keyed by the arguments of `_factor`."""
        return {}

    @cached_for_autograd
    def _eigendecomposition(self) -> tuple[Tensor, Tensor]:
        """The eigenvalues in the matrix's dtype, and the eigenvectors as columns in float64."""
        eigenvalues, eigenvectors = eigh_float64(self.matrix)

        # A negative eigenvalue becomes zero if rounding can explain it.
        rounding_error = self._relative_rounding * eigenvalues.norm()
        eigenvalues = eigenvalues.where(eigenvalues < -rounding_error, eigenvalues.clamp_min(0))
        return eigenvalues.to(self.matrix), eigenvectors


def eigh_float64(matrices: Tensor) -> tuple[Tensor, Tensor]:
    """``torch.linalg.eigh`` of ``matrices (..., n, n)`` in float64, after checking that memory suffices."""
    _require_workspace(matrices)
    eigenvalues, eigenvectors = torch.linalg.eigh(to_float64(matrices))
    return eigenvalues, eigenvectors


def decomposition_bytes(elements: int) -> int:
    """The bytes of memory that it takes to decompose a matrix with this many elements in float64."""
    return 4 * elements * torch.float64.itemsize


def _was_float32(tensor: Tensor) -> bool:
    """Whether a float64 tensor has all the digits of a float32 and no more. Round numbers have fewer."""
    if tensor.dtype != torch.float64:
        return False
    bits = tensor.detach().view(torch.int64)
    dropped = 2**29 - 1  # the bits of the mantissa that float32 lacks
    return not (bits & dropped).any() and bool((bits & (dropped << 3)).any())


def _require_workspace(matrices: Tensor) -> None:
    require_memory(
        decomposition_bytes(matrices.numel()),
        matrices.device,
        f"decomposing a matrix of {matrices.shape[-1]:,} rows in float64",
        Phrase(
            "Use {structure}, or select fewer parameters with {params}.", structure=("diagonal", "implicit")
        ),
    )

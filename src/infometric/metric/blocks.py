"""The blocks that stored metrics are made of. Each knows its eigenbasis, from which the algebra follows."""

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

_ROUNDING = 8  # eigenvalues within this many epsilons of the largest cannot be told from zero
_AMPLE = 1e-9  # with this share of the trace as damping, an eigenbasis in float64 has digits to spare


class SingularError(SolveError):
    """A matrix is zero in some direction, as far as rounding lets one see."""


def kept(compute: Callable[[Any], T]) -> cached_property[T]:
    """A cached property that autograd can use later, though it was first asked for in inference mode."""
    return cached_property(torch.inference_mode(False)(compute))


@dataclass(frozen=True, eq=False)
class Block(ABC):
    """A symmetric matrix ``Q diag(eigenvalues) Q^T`` over some parameters. Vectors are rows ``(n, size)``.

    Attributes:
        names: The parameters, in the order of its entries.
    """

    names: tuple[str, ...]

    #: Its name in a file.
    kind: ClassVar[str]

    #: The field that the matrix is linear in.
    linear_in: ClassVar[str]

    @property
    @abstractmethod
    def size(self) -> int:
        """The length of a vector."""

    @property
    @abstractmethod
    def eigenvalues(self) -> Tensor:
        """``(size,)``, in no particular order."""

    @abstractmethod
    def diagonal(self) -> Tensor:
        """``(size,)``."""

    @abstractmethod
    def rotate(self, rows: Tensor) -> Tensor:
        """Coordinates in the eigenbasis."""

    @abstractmethod
    def unrotate(self, rows: Tensor) -> Tensor:
        """The inverse of `rotate`."""

    @property
    def tensors(self) -> dict[str, Tensor]:
        """The fields that are tensors."""
        fields = {name: getattr(self, name) for name in self.__dataclass_fields__}
        return {name: value for name, value in fields.items() if isinstance(value, Tensor)}

    def apply(self, rows: Tensor) -> Tensor:
        """The products with the matrix."""
        return self.unrotate(self.rotate(rows) * self.eigenvalues)

    def to_dense(self) -> Tensor:
        """``(size, size)``."""
        return self.apply(torch.diag(torch.ones_like(self.diagonal())))

    def solve(self, rows: Tensor, damping: float) -> Tensor:
        """The products with the inverse of the damped matrix."""
        if factor := self.cholesky(damping):
            return factor.solve(rows)
        return self.unrotate(self.rotate(rows) / self.damped(damping))

    def logdet(self, damping: float) -> float:
        """The logarithm of the damped matrix's determinant."""
        factor = self.cholesky(damping)
        return factor.logdet() if factor else float(to_float64(self.damped(damping)).log().sum())

    def draw(self, noise: Tensor, damping: float) -> Tensor:
        """Normal draws whose covariance is the inverse of the damped matrix, from standard ones."""
        factor = self.cholesky(damping)
        return factor.draw(noise) if factor else self.unrotate(noise * self.damped(damping).rsqrt())

    def cholesky(self, damping: float) -> Cholesky | None:
        """A factor of the damped matrix, if it has one and its eigenbasis may have lost the small end."""
        return None

    def damped(self, damping: float) -> Tensor:
        """The eigenvalues plus ``damping``, which must all be positive."""
        if self._lowest + damping > (0 if damping else self._noise):
            return self.eigenvalues + damping
        names = abridge(self.names, 2)
        if self._lowest < 0:
            raise SolveError(
                f"The metric has negative curvature: its block of {names} has the eigenvalue "
                f"{self._lowest:.3g}.",
                remedy=Phrase(
                    "Use damping above {least}, or a positive semidefinite estimator such as {probe}.",
                    least=f"{-self._lowest:.3g}",
                ),
            )
        raise SingularError(
            f"The metric is singular in its block of {names}.", remedy=Phrase("Pass a positive {damping}")
        )

    def converted(self, factor: float, layout: Layout) -> Self:
        """The block times ``factor``, in the layout's type and on its device."""
        tensors = {name: layout.cast(tensor) for name, tensor in self.tensors.items()}
        if factor != 1:
            tensors[self.linear_in] = tensors[self.linear_in] * factor
        return replace(self, **tensors)  # type: ignore[arg-type]

    @cached_property
    def _lowest(self) -> float:
        return float(self.eigenvalues.min()) if self.size else math.inf

    @property
    def _noise(self) -> float:
        """What rounding may have made of an eigenvalue of zero."""
        return _ROUNDING * torch.finfo(self.eigenvalues.dtype).eps * float(absmax(self.eigenvalues))


@dataclass(frozen=True, eq=False)
class DiagonalBlock(Block):
    """One number for each entry of one parameter, in that parameter's shape."""

    values: Tensor
    kind = "diagonal"
    linear_in = "values"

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

    @property
    def _noise(self) -> float:
        return 0.0


@dataclass(frozen=True, eq=False)
class DenseBlock(Block):
    """Every pair of entries. It is factored and inverted in float64."""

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
        return self._eigen[0]

    def diagonal(self) -> Tensor:
        return self.matrix.diagonal().clone()

    def rotate(self, rows: Tensor) -> Tensor:
        return cast_like(to_float64(rows) @ self._eigen[1], rows)

    def unrotate(self, rows: Tensor) -> Tensor:
        return cast_like(to_float64(rows) @ self._eigen[1].T, rows)

    def apply(self, rows: Tensor) -> Tensor:
        return rows @ self.matrix

    def to_dense(self) -> Tensor:
        return self.matrix

    def solve(self, rows: Tensor, damping: float) -> Tensor:
        if "_eigen" not in vars(self) and damping > self._rounding * self._magnitude:
            _require_workspace(self.matrix)
            if factor := Cholesky.of(self.matrix, damping):  # ten times quicker than an eigenbasis
                return factor.solve(rows)
        return super().solve(rows, damping)

    @torch.inference_mode(False)
    def cholesky(self, damping: float) -> Cholesky | None:
        if damping > max(self._rounding, _AMPLE) * self._magnitude:
            return None
        if damping not in self._factor:
            self._factor.clear()
            _require_workspace(self.matrix)
            self._factor[damping] = Cholesky.of(self.matrix, damping, self._rounding)
        return self._factor[damping]

    @property
    def _magnitude(self) -> float:
        return float(self.matrix.diagonal().abs().sum())

    @property
    def _rounding(self) -> float:
        return _ROUNDING * torch.finfo(self.matrix.dtype).eps

    @cached_property
    def _factor(self) -> dict[float, Cholesky | None]:
        """The last one, by its damping."""
        return {}

    @kept
    def _eigen(self) -> tuple[Tensor, Tensor]:
        values, vectors = eigenbasis(self.matrix)
        rounding = self._rounding * values.norm()
        return values.where(values < -rounding, values.clamp_min(0)).to(self.matrix), vectors


def eigenbasis(matrices: Tensor) -> tuple[Tensor, Tensor]:
    """``torch.linalg.eigh`` in float64."""
    _require_workspace(matrices)
    values, vectors = torch.linalg.eigh(to_float64(matrices))
    return values, vectors


def workspace(numbers: int) -> int:
    """The bytes that it takes to decompose a matrix of so many numbers."""
    return 4 * numbers * torch.float64.itemsize


def _require_workspace(matrices: Tensor) -> None:
    require_memory(
        workspace(matrices.numel()),
        matrices.device,
        f"decomposing a matrix of {matrices.shape[-1]:,} rows in float64",
        Phrase(
            "Use {structure}, or select fewer parameters with {params}.", structure=("diagonal", "implicit")
        ),
    )

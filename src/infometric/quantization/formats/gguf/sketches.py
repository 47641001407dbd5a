"""Compare and search the *lines* of matrices, that is, their rows or their columns, by their *sketches*.

A sketch is a random projection to a few dimensions. It roughly preserves distances, and a k-d tree can search
it. Lines are sought either as they are or, with ``scaled``, as multiples of one another.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Self

import numpy as np
import torch
from numpy.typing import NDArray
from scipy.spatial import KDTree
from torch import Tensor

from infometric.core.errors import NonFiniteError

Floats = NDArray[np.float32]
Indices = NDArray[np.intp]

SKETCH_SIZE = 16

_TREE_DIMENSIONS = 4  # the tree over all of a model's lines uses only the first few of a sketch
_UNDERFLOW = 1e-7  # the absolute error of float16 on the smallest numbers


@dataclass(frozen=True)
class Lines:
    """Some lines of one length.

    Attributes:
        sketches: ``(lines, sketch size)``.
        norms: The Euclidean norm of each line.
        length: The number of elements in each line.
    """

    sketches: Floats
    norms: Floats
    length: int

    def __len__(self) -> int:
        return len(self.norms)

    def __getitem__(self, indices: Indices | NDArray[np.bool_] | list[int]) -> Self:
        return type(self)(self.sketches[indices], self.norms[indices], self.length)

    @property
    def nonzero(self) -> NDArray[np.bool_]:
        return self.norms > self.tolerances(rtol=0)

    def tolerances(self, rtol: float) -> Floats:
        """How far each line may have been moved by rounding."""
        return (rtol * self.norms + _UNDERFLOW * math.sqrt(self.length)).astype(np.float32)

    def scales_from(self, others: Self, rtol: float, *, scaled: bool) -> Floats:
        """The factor that takes each of ``others`` to the line at its index here, or NaN if there is none."""
        scales = np.ones(len(self), np.float32)
        if scaled:
            signed_norms = np.copysign(self.norms, (self.sketches * others.sketches).sum(1))
            np.divide(signed_norms, others.norms, out=scales, where=self.nonzero & others.nonzero)
        distances = np.linalg.norm(self.sketches - scales[:, None] * others.sketches, axis=1)
        scales[distances > self.tolerances(rtol)] = np.nan
        return scales

    def nearest_in(self, others: Self, rtol: float, *, scaled: bool) -> Indices:
        """The index of each line's nearest among ``others``. One with none in tolerance gets any."""
        points = others.points(scaled=scaled)
        if scaled:
            points = np.concatenate([points, -points])
        radius = float(self.radii(rtol, scaled=scaled).max())
        _, indices = KDTree(points).query(self.points(scaled=scaled), distance_upper_bound=radius)
        return np.asarray(indices % len(others))

    def points(self, *, scaled: bool) -> Floats:
        """What a tree holds of the lines: their sketches, which with ``scaled`` are those of unit vectors."""
        return self.sketches / self._units(scaled)[:, None]

    def radii(self, rtol: float, *, scaled: bool) -> Floats:
        """The tolerances of the `points`."""
        return self.tolerances(rtol) / self._units(scaled)

    def _units(self, scaled: bool) -> Floats:
        return np.where(scaled & self.nonzero, self.norms, np.float32(1))


class LineTree:
    """A search tree over several groups of lines, all of one length."""

    def __init__(self, groups: Sequence[Lines], *, scaled: bool) -> None:
        self._groups = groups
        self._scaled = scaled
        self._offsets = np.cumsum([0, *map(len, groups)])  # the tree numbers all lines consecutively
        points = [lines.points(scaled=scaled)[:, :_TREE_DIMENSIONS].copy() for lines in groups]
        self._tree = KDTree(np.concatenate(points))

    def find(self, line: Lines, rtol: float) -> Iterator[tuple[int, int]]:
        """Where one line is, as the numbers of the group and of the line in it, in their order."""
        (point,) = line.points(scaled=self._scaled)[:, :_TREE_DIMENSIONS]
        (radius,) = line.radii(rtol, scaled=self._scaled)
        hits = set(self._tree.query_ball_point(point, radius))
        if self._scaled:
            hits.update(self._tree.query_ball_point(-point, radius))

        for hit in sorted(hits):
            group = int(self._offsets.searchsorted(hit, "right")) - 1
            index = int(hit - self._offsets[group])
            if np.isfinite(line.scales_from(self._groups[group][[index]], rtol, scaled=self._scaled)):
                yield group, index


def sketch_matrix(name: str, chunks: Iterator[Tensor], rows: int, columns: int) -> tuple[Lines, Lines]:
    """The rows and the columns of a matrix, which is read once, in ``chunks`` of rows."""
    row_sketches = torch.empty(rows, SKETCH_SIZE, dtype=torch.float32, device="cpu")
    column_sketches = torch.zeros(columns, SKETCH_SIZE, dtype=torch.float32, device="cpu")
    row_squares = torch.empty(rows, dtype=torch.float32, device="cpu")
    column_squares = torch.zeros(columns, dtype=torch.float32, device="cpu")

    start = 0
    for chunk in chunks:
        chunk_rows = slice(start, start + len(chunk))
        start += len(chunk)
        row_sketches[chunk_rows] = chunk @ _projection(columns)
        column_sketches.addmm_(chunk.T, _projection(rows)[chunk_rows])
        squares = chunk.square()
        row_squares[chunk_rows] = squares.sum(1)
        column_squares.add_(squares.sum(0))

    if not row_squares.isfinite().all():
        raise NonFiniteError(
            f"{name} holds NaN or infinity.\nConvert the model again, to BF16 if F16 overflows."
        )
    return (
        Lines(row_sketches.numpy(), row_squares.sqrt().numpy(), length=columns),
        Lines(column_sketches.numpy(), column_squares.sqrt().numpy(), length=rows),
    )


@cache
def _projection(length: int) -> Tensor:
    """The Gaussian matrix ``(length, sketch size)`` that sketches all lines of one length."""
    normal = np.random.default_rng(length).standard_normal((length, SKETCH_SIZE), np.float32)
    return torch.from_numpy(normal / math.sqrt(SKETCH_SIZE))

"""Find each tensor of a GGUF file among a model's parameters, by its values.

A converter renames, transposes, permutes, splits, fuses, stacks and pads. Through all of that a *line*, which
is a row or a column of a matrix, keeps its values up to rounding. So lines are compared, by their *marks*: a
few random projections, whose distance is about that of the lines themselves.
"""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import cache

import numpy as np
import torch
from numpy.typing import NDArray
from scipy.spatial import KDTree
from torch import Tensor

from infometric.core.errors import NonFiniteError
from infometric.metric.margins import Pair, as_stack
from infometric.quantization.files import FLOATS, Stored, decode

Indices = NDArray[np.intp]
Floats = NDArray[np.float32]

_MARKS = 16
_SEARCHED = 4  # of the marks, in the tree over all lines
_CHUNK = 2**22
_UNDERFLOW = 1e-7  # what float16 loses of the smallest numbers


@dataclass(frozen=True)
class Piece:
    """The lines ``here`` of a stored matrix are those ``there`` along an axis of a parameter's matrix."""

    parameter: str
    matrix: int
    axis: int
    here: Indices
    there: Indices


@dataclass(frozen=True)
class Match:
    """Where a tensor comes from.

    Attributes:
        pieces: For each of its matrices. Lines of zeros that were added are in none.
        by_columns: For each matrix, whether the pieces list its columns rather than its rows.
        norms: Those of its rows, ``(matrices, rows)``.
    """

    shape: tuple[int, int, int]
    pieces: list[list[Piece]]
    by_columns: list[bool]
    norms: Tensor

    @property
    def parameters(self) -> list[str]:
        """The names of those that it has values of."""
        return list(dict.fromkeys(piece.parameter for own in self.pieces for piece in own))

    def arrange(self, margins: Mapping[str, Pair]) -> Pair:
        """The tensor's margins, ``(draws, matrices, rows or columns)``, from its parameters' in that form."""
        draws = max([1, *(len(rows) for rows, _ in margins.values())])
        sides = [torch.zeros(draws, self.shape[0], size, dtype=torch.float64) for size in self.shape[1:]]
        for matrix, (pieces, by_columns) in enumerate(zip(self.pieces, self.by_columns, strict=True)):
            along, across = sides[by_columns][:, matrix], sides[not by_columns][:, matrix]
            for piece in pieces:
                own, other = (
                    margins[piece.parameter][n][:, piece.matrix] for n in (piece.axis, 1 - piece.axis)
                )
                along[:, piece.here] = taken = own[:, piece.there]
                across += other * (taken.sum(1) / own.sum(1)).nan_to_num_(0)[:, None]
        return sides[0], sides[1]


@dataclass(frozen=True)
class _Side:
    """All rows, or all columns, of one matrix of a parameter, and which of them a tensor has taken."""

    parameter: str
    matrix: int
    axis: int
    marks: Floats
    taken: NDArray[np.bool_]


class Finder:
    """The marks of all lines of a model. Ask for tensors in the model's order, which tells twins apart."""

    def __init__(self, parameters: Iterable[tuple[str, Tensor]], saved: torch.dtype = torch.float16) -> None:
        self._sides: dict[int, list[_Side]] = defaultdict(list)  # by the length of their lines
        self._trees: dict[int, tuple[KDTree, Indices]] = {}
        self._rounding = torch.finfo(saved).eps  # of a type that they may have passed through
        for name, parameter in parameters:
            if parameter.ndim < 2 or not parameter.is_floating_point() or not parameter.numel():
                continue
            self._rounding = max(self._rounding, torch.finfo(parameter.dtype).eps)
            for number, matrix in enumerate(parameter.detach().reshape(as_stack(name, parameter.shape))):
                chunks = (chunk.float() for chunk in matrix.split(_rows_at_once(matrix.shape[1])))
                for axis, (marks, norms) in enumerate(_marked(name, chunks, *matrix.shape)):
                    side = _Side(name, number, axis, marks, np.zeros(len(norms), bool))
                    self._sides[matrix.shape[1 - axis]].append(side)

    def find(self, tensor: Stored) -> Match | None:
        """None unless every line is one of the model's, to within the rounding of the coarser type."""
        rounding = max(self._rounding, torch.finfo(FLOATS[tensor.kind]).eps)
        pieces, by_columns, row_norms = [], [], []
        for raw in tensor.raw:
            step = _rows_at_once(tensor.shape[2])
            chunks = (decode(raw[first : first + step], tensor.kind) for first in range(0, len(raw), step))
            sides = _marked(tensor.name, chunks, *tensor.shape[1:])
            for axis, (marks, norms) in enumerate(sides):
                if (found := self._pieces(marks, norms, tensor.shape[2 - axis], rounding)) is not None:
                    break
            else:
                return None
            pieces.append(found)
            by_columns.append(bool(axis))
            row_norms.append(sides[0][1])
        return Match(tensor.shape, pieces, by_columns, torch.from_numpy(np.stack(row_norms)))

    def _pieces(self, marks: Floats, norms: Floats, length: int, rounding: float) -> list[Piece] | None:
        """The largest line that is left names a side, in which all the others are then sought."""
        floor = _UNDERFLOW * math.sqrt(length)
        reach, left = rounding * norms + floor, np.ones(len(marks), bool)
        found = []
        while (wanted := left & (norms > floor)).any():
            first = int((norms * wanted).argmax())
            places = self._places(marks[first], reach[first], length)
            if not places:
                return None
            side, line = min(places, key=lambda own: (own[0].taken[own[1]], own[1] != first))
            here = left.nonzero()[0]
            there = (here + line - first).clip(0, len(side.marks) - 1)  # most lines keep their order
            if (moved := _distance(marks[here], side.marks[there]) > reach[here]).any():
                _, nearest = KDTree(side.marks).query(marks[here[moved]], distance_upper_bound=reach[first])
                there[moved] = np.minimum(nearest, len(side.marks) - 1)
            same = _distance(marks[here], side.marks[there]) <= reach[here]
            left[here[same]] = False
            found.append((side, here[same], there[same]))
        for side, _, there in found:
            side.taken[there] = True
        return [Piece(side.parameter, side.matrix, side.axis, here, there) for side, here, there in found]

    def _places(self, marks: Floats, reach: float, length: int) -> list[tuple[_Side, int]]:
        """All lines of the model that are within reach of one, in order."""
        if not (sides := self._sides.get(length)):
            return []
        if length not in self._trees:
            searched = np.concatenate([side.marks[:, :_SEARCHED] for side in sides])
            self._trees[length] = KDTree(searched), np.cumsum([0, *(len(side.marks) for side in sides)])
        tree, starts = self._trees[length]
        near = np.array(sorted(tree.query_ball_point(marks[:_SEARCHED], reach)), np.intp)
        numbers = starts.searchsorted(near, "right") - 1
        places = [(sides[n], int(line)) for n, line in zip(numbers, near - starts[numbers], strict=True)]
        return [(side, line) for side, line in places if _distance(marks, side.marks[line]) <= reach]


def _rows_at_once(columns: int) -> int:
    return max(1, _CHUNK // columns)


def _distance(first: Floats, second: Floats) -> Floats:
    distance: Floats = np.linalg.norm(first - second, axis=-1)
    return distance


@cache
def _projection(length: int) -> Tensor:
    normal = np.random.default_rng(length).standard_normal((length, _MARKS), np.float32)
    return torch.from_numpy(normal / math.sqrt(_MARKS))


def _marked(name: str, chunks: Iterator[Tensor], rows: int, columns: int) -> list[tuple[Floats, Floats]]:
    """The marks and norms of a matrix's rows, and those of its columns, in one reading."""
    across, down, first = _projection(columns), _projection(rows), 0
    marks = torch.empty(rows, _MARKS, dtype=torch.float32), torch.zeros(columns, _MARKS, dtype=torch.float32)
    squares = marks[0].new_empty(rows), marks[1].new_zeros(columns)
    for chunk in chunks:
        own, first = slice(first, first + len(chunk)), first + len(chunk)
        marks[0][own] = chunk @ across
        marks[1].addmm_(chunk.T, down[own])
        squares[0][own] = (square := chunk.square()).sum(1)
        squares[1].add_(square.sum(0))
    if not squares[0].isfinite().all():
        raise NonFiniteError(
            f"{name} holds NaN or infinity.\nConvert the model again, to BF16 if F16 overflows."
        )
    return [(own.numpy(), square.sqrt().numpy()) for own, square in zip(marks, squares, strict=True)]

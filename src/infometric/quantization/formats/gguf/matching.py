"""Find where each tensor of a GGUF file is among a model's parameters, by comparing values.

The Fisher is computed for the PyTorch model, but needed for the file's tensors. Names do not link the two:
llama.cpp's converter renames, transposes, permutes, splits, fuses, stacks and pads, differently for each
architecture. Through all of that, a *line* (a row or a column of a matrix) keeps its values up to rounding.
So each line of a tensor is looked up among the lines of the model.

Lines are compared by their *sketches*: random projections to a few dimensions, which roughly preserve
distances, and which a k-d tree can search.
"""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from scipy.spatial import KDTree
from torch import Tensor

from infometric.core.errors import NonFiniteError
from infometric.metric.margins import RowsAndColumns, as_stack
from infometric.quantization.formats.gguf.ggml_types import FLOAT_DTYPES, dequantize
from infometric.quantization.formats.gguf.reading import GGUFTensor

_SKETCH_SIZE = 16
_TREE_DIMENSIONS = 4  # the tree over all of the model's lines uses only the first few of a sketch
_CHUNK_ELEMENTS = 2**22  # of a matrix, converted to float32 at a time
_UNDERFLOW = 1e-7  # the absolute error of float16 on the smallest numbers


@dataclass(frozen=True)
class LineMapping:
    """Some lines of a matrix in the file, paired with the lines of one matrix in the model.

    Attributes:
        parameter: The parameter's name.
        matrix: The index of the parameter's matrix, if it is a stack of experts.
        axis: 0 if the lines are rows of that matrix, and 1 if they are columns.
        file_lines: The lines' indices in the file's matrix.
        model_lines: Their indices in the parameter's matrix.
        scales: For each line, the factor that the converter has folded in: file line = scale * model line.
    """

    parameter: str
    matrix: int
    axis: int
    file_lines: NDArray[np.intp]
    model_lines: NDArray[np.intp]
    scales: NDArray[np.float32]


@dataclass(frozen=True)
class MatrixMatch:
    """Where one matrix in the file comes from.

    Attributes:
        axis: 0 if it was matched row by row, and 1 if column by column.
        mappings: Together they cover all its lines, except for lines of zeros that the converter added.
    """

    axis: int
    mappings: list[LineMapping]


@dataclass(frozen=True)
class TensorMatch:
    """Where a tensor in the file comes from.

    Attributes:
        shape: The tensor's ``(matrices, rows, columns)``. Only stacked experts have more than one matrix.
        matrices: The match of each of its matrices.
        row_norms: The Euclidean norm of each of its rows, ``(matrices, rows)``.
    """

    shape: tuple[int, int, int]
    matrices: list[MatrixMatch]
    row_norms: Tensor

    @property
    def parameters(self) -> list[str]:
        """The names of the parameters that the tensor has values from."""
        names = (mapping.parameter for matrix in self.matrices for mapping in matrix.mappings)
        return list(dict.fromkeys(names))

    def rearrange_margins(self, margins: Mapping[str, RowsAndColumns]) -> RowsAndColumns:
        """Turn the parameters' margins (the row and column sums of the Fisher's diagonal) into the tensor's.

        Each pair, given or returned, has the shapes ``(samples, matrices, rows)`` and
        ``(samples, matrices, columns)``. The first axis is for bootstrap samples.
        """
        samples = max((len(row_sums) for row_sums, _ in margins.values()), default=1)
        matrices, rows, columns = self.shape
        result = (
            torch.zeros(samples, matrices, rows, dtype=torch.float64, device="cpu"),
            torch.zeros(samples, matrices, columns, dtype=torch.float64, device="cpu"),
        )

        for index, matrix in enumerate(self.matrices):
            line_sums = result[matrix.axis][:, index]
            cross_sums = result[1 - matrix.axis][:, index]
            for mapping in matrix.mappings:
                source = margins[mapping.parameter]
                source_line_sums = source[mapping.axis][:, mapping.matrix]
                source_cross_sums = source[1 - mapping.axis][:, mapping.matrix]

                # An error in a scaled line is smaller in the model by that scale.
                selected = source_line_sums[:, mapping.model_lines] / torch.from_numpy(mapping.scales) ** 2
                line_sums[:, mapping.file_lines] = selected
                # The sums along the other axis are known only over all lines of the source. Assume that the
                # diagonal, as a matrix, has rank one: the selected lines then hold the same share of each of
                # those sums as of the total.
                share = (selected.sum(1) / source_line_sums.sum(1)).nan_to_num_(0)
                cross_sums += source_cross_sums * share[:, None]
        return result


class _SketchedLines(NamedTuple):
    """All rows, or all columns, of a matrix: ``sketches`` is ``(lines, sketch size)``."""

    sketches: NDArray[np.float32]
    norms: NDArray[np.float32]
    length: int  # of each line


@dataclass(frozen=True)
class _ModelLines:
    """All rows (axis 0) or all columns (axis 1) of one matrix of a parameter.

    ``matched`` flags the lines that a tensor has been matched to already.
    """

    parameter: str
    matrix: int
    axis: int
    sketches: NDArray[np.float32]
    matched: NDArray[np.bool_]


class TensorMatcher:
    """An index of all lines of a model, in which to look up the tensors of a GGUF file.

    Look tensors up in the model's order. Identical layers or experts are then paired in that order too.

    Args:
        parameters: The model's named parameters.
        rounded_to: A dtype that the weights may have been rounded to on their way into the file.
    """

    def __init__(
        self, parameters: Iterable[tuple[str, Tensor]], rounded_to: torch.dtype = torch.float16
    ) -> None:
        self._lines_by_length: dict[int, list[_ModelLines]] = defaultdict(list)
        self._trees_by_length: dict[int, KDTree] = {}
        self._rtol = torch.finfo(rounded_to).eps

        for name, parameter in parameters:
            if parameter.ndim >= 2 and parameter.is_floating_point() and parameter.numel():
                self._add_parameter(name, parameter.detach())

    def match(self, tensor: GGUFTensor) -> TensorMatch | None:
        """Find a tensor in the model, to within the rounding of the coarsest dtype involved.

        Returns None unless every line is found.
        """
        rtol = max(self._rtol, torch.finfo(FLOAT_DTYPES[tensor.ggml_type]).eps)
        step = _rows_per_chunk(tensor.columns)

        matrices = []
        row_norms = []
        for data in tensor.data:
            starts = range(0, tensor.rows, step)
            chunks = (dequantize(data[start : start + step], tensor.ggml_type) for start in starts)
            rows, columns = _sketch_matrix(tensor.name, chunks, tensor.rows, tensor.columns)
            matrix = self._match_matrix(rows, columns, rtol)
            if matrix is None:
                return None
            matrices.append(matrix)
            row_norms.append(rows.norms)
        return TensorMatch(tensor.shape, matrices, torch.from_numpy(np.stack(row_norms)))

    def _add_parameter(self, name: str, parameter: Tensor) -> None:
        self._rtol = max(self._rtol, torch.finfo(parameter.dtype).eps)
        for index, matrix in enumerate(parameter.reshape(as_stack(name, parameter.shape))):
            rows, columns = matrix.shape
            chunks = (chunk.cpu().float() for chunk in matrix.split(_rows_per_chunk(columns)))
            for axis, lines in enumerate(_sketch_matrix(name, chunks, rows, columns)):
                matched = np.zeros(len(lines.sketches), bool)
                model_lines = _ModelLines(name, index, axis, lines.sketches, matched)
                self._lines_by_length[lines.length].append(model_lines)

    def _match_matrix(self, rows: _SketchedLines, columns: _SketchedLines, rtol: float) -> MatrixMatch | None:
        """Match by rows, or else by columns: if the columns were permuted, only they keep their values."""
        for axis, lines in enumerate((rows, columns)):
            mappings = self._match_lines(lines, rtol)
            if mappings is not None:
                return MatrixMatch(axis, mappings)
        return None

    def _match_lines(self, lines: _SketchedLines, rtol: float) -> list[LineMapping] | None:
        """Find all nonzero lines in the model, or return None.

        The largest unmatched line, the *anchor*, is looked up in the whole model. The other lines are then
        sought only in the matrix where it was found. This repeats, as a fused tensor has several sources.
        """
        atol = _UNDERFLOW * math.sqrt(lines.length)
        tolerances = rtol * lines.norms + atol
        nonzero = lines.norms > atol
        unmatched = np.ones(len(lines.norms), bool)

        sources = []
        mappings = []
        while (unmatched & nonzero).any():
            anchor = int((lines.norms * (unmatched & nonzero)).argmax())
            location = self._locate(lines, anchor, tolerances[anchor])
            if location is None:
                return None
            source, anchor_in_source = location

            # Most lines keep their order, so try the anchor's offset before searching.
            file_lines = unmatched.nonzero()[0]
            sketches = lines.sketches[file_lines]
            model_lines = (file_lines + anchor_in_source - anchor).clip(0, len(source.sketches) - 1)
            moved = _distance(sketches, source.sketches[model_lines]) > tolerances[file_lines]
            if moved.any():
                model_lines[moved] = _nearest(source.sketches, sketches[moved], tolerances[anchor])

            equal = _distance(sketches, source.sketches[model_lines]) <= tolerances[file_lines]
            file_lines = file_lines[equal]
            model_lines = model_lines[equal]
            unmatched[file_lines] = False
            sources.append(source)
            scales = np.ones(len(file_lines), np.float32)
            mappings.append(
                LineMapping(source.parameter, source.matrix, source.axis, file_lines, model_lines, scales)
            )

        # Flag the model's lines only now that every line has been found.
        for source, mapping in zip(sources, mappings, strict=True):
            source.matched[mapping.model_lines] = True
        return mappings

    def _locate(self, lines: _SketchedLines, index: int, tolerance: float) -> tuple[_ModelLines, int] | None:
        """Search the whole model for one line, and return its matrix and its index there.

        Among duplicates, prefer one that has not been matched yet, then one at the same index, and then the
        first in the model.
        """

        def preference(location: tuple[_ModelLines, int]) -> tuple[bool, bool]:
            source, line = location
            return source.matched[line], line != index

        locations = self._lines_near(lines.sketches[index], tolerance, lines.length)
        return min(locations, key=preference, default=None)

    def _lines_near(
        self, sketch: NDArray[np.float32], tolerance: float, length: int
    ) -> Iterator[tuple[_ModelLines, int]]:
        """The model's lines of some length whose sketches are within ``tolerance``, in the model's order."""
        sources = self._lines_by_length.get(length)
        if not sources:
            return
        if length not in self._trees_by_length:
            points = np.concatenate([source.sketches[:, :_TREE_DIMENSIONS] for source in sources])
            self._trees_by_length[length] = KDTree(points)

        # The tree numbers the lines of all sources consecutively.
        hits = self._trees_by_length[length].query_ball_point(sketch[:_TREE_DIMENSIONS], tolerance)
        offsets = np.cumsum([0, *(len(source.sketches) for source in sources)])
        for hit in sorted(hits):
            number = int(offsets.searchsorted(hit, "right")) - 1
            line = int(hit - offsets[number])
            if _distance(sketch, sources[number].sketches[line]) <= tolerance:
                yield sources[number], line


def _sketch_matrix(
    name: str, chunks: Iterator[Tensor], rows: int, columns: int
) -> tuple[_SketchedLines, _SketchedLines]:
    """Sketch the rows and the columns of a matrix, which is read once, in ``chunks`` of rows."""
    row_sketches = torch.empty(rows, _SKETCH_SIZE, dtype=torch.float32, device="cpu")
    column_sketches = torch.zeros(columns, _SKETCH_SIZE, dtype=torch.float32, device="cpu")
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
        _SketchedLines(row_sketches.numpy(), row_squares.sqrt().numpy(), length=columns),
        _SketchedLines(column_sketches.numpy(), column_squares.sqrt().numpy(), length=rows),
    )


@cache
def _projection(length: int) -> Tensor:
    """The Gaussian matrix ``(length, sketch size)`` that sketches all lines of one length."""
    normal = np.random.default_rng(length).standard_normal((length, _SKETCH_SIZE), np.float32)
    return torch.from_numpy(normal / math.sqrt(_SKETCH_SIZE))


def _nearest(points: NDArray[np.float32], queries: NDArray[np.float32], radius: float) -> NDArray[np.intp]:
    """The index of each query's nearest point. A query with none within ``radius`` gets the last index."""
    _, indices = KDTree(points).query(queries, distance_upper_bound=radius)
    nearest: NDArray[np.intp] = np.minimum(indices, len(points) - 1)
    return nearest


def _distance(first: NDArray[np.float32], second: NDArray[np.float32]) -> NDArray[np.float32]:
    distance: NDArray[np.float32] = np.linalg.norm(first - second, axis=-1)
    return distance


def _rows_per_chunk(columns: int) -> int:
    return max(1, _CHUNK_ELEMENTS // columns)

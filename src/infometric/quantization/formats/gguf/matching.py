"""Find where each tensor of a GGUF file is among a model's parameters, by comparing values.

The Fisher is computed for the PyTorch model, but needed for the file's tensors. Names do not link the two:
llama.cpp's converter renames, transposes, permutes, splits, fuses, stacks and pads, differently for each
architecture, and it folds multipliers into the weights. Through all of that, a *line* (a row or a column of a
matrix) keeps its values up to rounding and to one factor, its *scale*. So each line of a tensor is looked up
among the lines of the model.
"""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from infometric.metric.margins import RowsAndColumns, as_stack
from infometric.quantization.formats.gguf.ggml_types import FLOAT_DTYPES, dequantize
from infometric.quantization.formats.gguf.reading import GGUFTensor
from infometric.quantization.formats.gguf.sketches import SKETCH_SIZE, Lines, LineTree, sketch_matrix

_CHUNK_ELEMENTS = 2**22  # of a matrix, converted to float32 at a time
_NEAR_ONE = 0.15  # see `_looks_trained`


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

    @property
    def is_scaled(self) -> bool:
        """Whether the converter has folded any factor into the tensor."""
        return any((mapping.scales != 1).any() for matrix in self.matrices for mapping in matrix.mappings)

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


@dataclass(frozen=True)
class _Source:
    """All rows (axis 0) or all columns (axis 1) of one matrix of a parameter.

    ``matched`` flags the lines that a tensor has been matched to already.
    """

    parameter: str
    matrix: int
    axis: int
    lines: Lines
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
        self._sources_by_length: dict[int, list[_Source]] = defaultdict(list)
        self._trees: dict[tuple[int, bool], LineTree] = {}  # by the lines' length, and by `scaled`
        self._rtol = torch.finfo(rounded_to).eps

        for name, parameter in parameters:
            if parameter.ndim >= 2 and parameter.is_floating_point() and parameter.numel():
                self._add_parameter(name, parameter.detach())

    def match(self, tensor: GGUFTensor) -> TensorMatch | None:
        """Find a tensor in the model, to within the rounding of the coarsest dtype involved.

        Returns None unless every line is found. The model must hold the values of a quantized tensor exactly.
        """
        rtol = max(self._rtol, torch.finfo(FLOAT_DTYPES.get(tensor.ggml_type, torch.float32)).eps)
        step = _rows_per_chunk(tensor.columns)

        matrices = []
        row_norms = []
        for data in tensor.data:
            starts = range(0, tensor.rows, step)
            chunks = (dequantize(data[start : start + step], tensor.ggml_type) for start in starts)
            rows, columns = sketch_matrix(tensor.name, chunks, tensor.rows, tensor.columns)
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
            for axis, lines in enumerate(sketch_matrix(name, chunks, rows, columns)):
                source = _Source(name, index, axis, lines, matched=np.zeros(len(lines), bool))
                self._sources_by_length[lines.length].append(source)

    def _match_matrix(self, rows: Lines, columns: Lines, rtol: float) -> MatrixMatch | None:
        """Match by rows, or else by columns: if the columns were permuted, only they keep their values.

        Equal lines are sought first, as a model may have several multiples of one line.
        """
        for scaled in (False, True):
            for axis, lines in enumerate((rows, columns)):
                if scaled and lines.length < SKETCH_SIZE:  # short lines are multiples of others by chance
                    continue
                mappings = self._match_lines(lines, rtol, scaled=scaled)
                if mappings is not None:
                    return MatrixMatch(axis, mappings)
        return None

    def _match_lines(self, lines: Lines, rtol: float, *, scaled: bool) -> list[LineMapping] | None:
        """Find all nonzero lines in the model, or return None.

        The largest unmatched line, the *anchor*, is looked up in the whole model. The other lines are then
        sought only in the matrix where it was found. This repeats, as a fused tensor has several sources.
        """
        scales = np.full(len(lines), np.nan, np.float32)  # of the lines that have been found
        sources = []
        mappings = []
        while (wanted := np.isnan(scales) & lines.nonzero).any():
            anchor = int((lines.norms * wanted).argmax())
            location = self._locate(lines, anchor, rtol, scaled=scaled)
            if location is None:
                return None
            source, anchor_in_source = location

            # Most lines keep their order, so try the anchor's offset before searching.
            file_lines = np.isnan(scales).nonzero()[0]
            sought = lines[file_lines]
            model_lines = (file_lines + anchor_in_source - anchor).clip(0, len(source.lines) - 1)
            moved = np.isnan(sought.scales_from(source.lines[model_lines], rtol, scaled=scaled))
            if moved.any():
                model_lines[moved] = sought[moved].nearest_in(source.lines, rtol, scaled=scaled)
            scales[file_lines] = sought.scales_from(source.lines[model_lines], rtol, scaled=scaled)

            found = np.isfinite(scales[file_lines])
            pairs = file_lines[found], model_lines[found], scales[file_lines[found]]
            sources.append(source)
            mappings.append(LineMapping(source.parameter, source.matrix, source.axis, *pairs))

        if scaled and _looks_trained(scales[lines.nonzero], lines.radii(rtol, scaled=True)[lines.nonzero]):
            return None
        # Flag the model's lines only now that every line has been found.
        for source, mapping in zip(sources, mappings, strict=True):
            source.matched[mapping.model_lines] = True
        return mappings

    def _locate(self, lines: Lines, index: int, rtol: float, *, scaled: bool) -> tuple[_Source, int] | None:
        """Search the whole model for one line, and return its matrix and its index there.

        Among duplicates, prefer one that has not been matched yet, then one at the same index, and then the
        first in the model.
        """

        def preference(location: tuple[_Source, int]) -> tuple[bool, bool]:
            source, line = location
            return source.matched[line], line != index

        sources = self._sources_by_length.get(lines.length)
        if not sources:
            return None
        key = lines.length, scaled
        if key not in self._trees:
            self._trees[key] = LineTree([source.lines for source in sources], scaled=scaled)

        locations = [(sources[number], line) for number, line in self._trees[key].find(lines[[index]], rtol)]
        return min(locations, key=preference, default=None)


def _looks_trained(scales: NDArray[np.float32], rtols: NDArray[np.float32]) -> bool:
    """Whether the scales of a matrix's lines are a fine-tuning's, such as IA3 or DoRA, and not a converter's.

    Such training starts from scales of one, and leaves each line with a scale of its own, mostly near one.
    """
    steps = np.abs(np.diff(scales, prepend=np.nan, append=np.nan))
    is_own = np.fmin(steps[:-1], steps[1:]) > rtols * np.abs(scales)
    return bool(is_own.any() and np.median(np.abs(scales[is_own] - 1)) < _NEAR_ONE)


def _rows_per_chunk(columns: int) -> int:
    return max(1, _CHUNK_ELEMENTS // columns)

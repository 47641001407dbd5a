"""Round the tensors of a file from ``llama-quantize`` again, with error feedback; and read a file's weights.

Both go through each tensor's `TensorMatch`: the factors from the model to the file, and the weights back.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from functools import partial

import numpy as np
import torch
from torch import Tensor

from infometric.metric.margins import as_stack
from infometric.quantization.factor_steps import FactorSteps, Step
from infometric.quantization.factors import Factors
from infometric.quantization.formats.gguf.blocks import GRIDS, read_units, write_blocks
from infometric.quantization.formats.gguf.ggml_types import dequantize
from infometric.quantization.formats.gguf.matching import LineMapping, TensorMatch
from infometric.quantization.formats.gguf.reading import GGUFTensor
from infometric.quantization.measurement import QuantizedWeights
from infometric.quantization.rounding import Piece, round_tensor
from infometric.run.identity import digest

_ROWS_AT_ONCE = 2048  # to dequantize


def reround(
    tensors: Mapping[str, GGUFTensor],
    originals: Mapping[str, GGUFTensor],
    importance: Mapping[str, Tensor],
    matches: Mapping[str, TensorMatch],
    factor_steps: FactorSteps,
) -> None:
    """Overwrite the blocks of all the ``tensors`` that have scalar codes and a match."""
    steps = {}
    for name, match in matches.items():
        tensor = tensors[name]
        if tensor.ggml_type in GRIDS:
            compute = partial(_reround_tensor, tensor, originals[name], importance[name], match)
            steps[name] = Step(match.parameters, compute, digest(name, tensor.ggml_type, tensor.data))

    factor_steps.run(list(steps.values()), "Rounding with error feedback")
    for name, step in steps.items():
        tensors[name].data[...] = factor_steps.result(step)["blocks"].numpy()


def _reround_tensor(
    tensor: GGUFTensor,
    original: GGUFTensor,
    importance: Tensor,
    match: TensorMatch,
    factors: Mapping[str, Factors],
    device: torch.device,
) -> dict[str, Tensor]:
    def read(matrices: slice, rows: slice) -> Piece:
        weight = dequantize(original.data[matrices, rows], original.ggml_type)
        units = read_units(tensor.data[matrices, rows], tensor.ggml_type)
        return Piece(weight, importance[matrices], units).to(device)

    rounded = round_tensor(tensor.shape, GRIDS[tensor.ggml_type], read, partial(file_factors, match, factors))
    return {"blocks": torch.from_numpy(write_blocks(tensor.data, tensor.ggml_type, rounded))}


def file_factors(match: TensorMatch, factors: Mapping[str, Factors], matrices: slice) -> Factors:
    """The factors of some of a tensor's matrices, from those of the parameters that it comes from."""
    rows, columns = (_file_factor(match, factors, matrices, axis) for axis in (0, 1))
    return Factors((rows, columns))


def _file_factor(
    match: TensorMatch, factors: Mapping[str, Factors], matrices: slice, axis: int
) -> Tensor | None:
    """The factor over the rows (axis 0) or the columns, unless one of the parameters lacks its part."""
    selected = match.matrices[matrices]
    size = match.shape[1 + axis]
    total = None
    for index, matrix in enumerate(selected):
        for mapping in matrix.mappings:
            over_lines = axis == matrix.axis
            source = factors[mapping.parameter].sides[mapping.axis if over_lines else 1 - mapping.axis]
            if source is None:
                return None
            if total is None:
                total = source.new_zeros(len(selected), size, size)

            if over_lines:
                _add_lines(total[index], source[mapping.matrix].to(total.device), mapping)
            else:  # which is known only as a sum over all the lines of the source
                total[index] += source[mapping.matrix].to(total.device)
    return total


def _add_lines(total: Tensor, source: Tensor, mapping: LineMapping) -> None:
    """Copy the entries between some of a parameter's lines. An error in a line shrinks by its scale."""
    _, distinct = np.unique(mapping.model_lines, return_index=True)  # copies of a line cannot stand in for it
    model_lines, file_lines, scales = (
        torch.from_numpy(array[distinct]).to(total.device)
        for array in (mapping.model_lines, mapping.file_lines, mapping.scales)
    )
    entries = source[model_lines[:, None], model_lines].div_(scales[:, None]).div_(scales)
    total[file_lines[:, None], file_lines] = entries


def weights_in(tensors: Mapping[str, GGUFTensor], matches: Mapping[str, TensorMatch]) -> QuantizedWeights:
    """The model's parameters as a file has them. Lines that it lacks keep their values."""
    parts = defaultdict(list)
    for name, match in matches.items():
        for index, matrix in enumerate(match.matrices):
            for mapping in matrix.mappings:
                parts[mapping.parameter].append((tensors[name], index, matrix.axis, mapping))
    return {parameter: partial(_assemble, parameter, parts[parameter]) for parameter in parts}


def _assemble(
    parameter: str, parts: Sequence[tuple[GGUFTensor, int, int, LineMapping]], original: Tensor
) -> Tensor:
    stack = original.reshape(as_stack(parameter, original.shape)).to("cpu", copy=True)
    for tensor, index, file_axis, mapping in parts:
        target = stack[mapping.matrix].movedim(mapping.axis, 0)
        step = _ROWS_AT_ONCE if file_axis == 0 else len(mapping.file_lines)
        for start in range(0, len(mapping.file_lines), step):
            some = slice(start, start + step)
            if file_axis == 0:
                lines = dequantize(tensor.data[index, mapping.file_lines[some]], tensor.ggml_type)
            else:
                lines = dequantize(tensor.data[index], tensor.ggml_type).T[mapping.file_lines]
            scales = torch.from_numpy(mapping.scales[some, np.newaxis])
            target[mapping.model_lines[some]] = (lines / scales).to(target.dtype)
    return stack

"""Predict the KL divergence that each type would cause in each tensor, by trying it on a sample of rows.

The errors come from the real ``llama-quantize``, and `pricing` turns them into a KL.

The *importance matrix* (imatrix) tells the quantizer how much the error in each column counts. In shapes,
``matrices`` is the number of experts that a tensor stacks, and 1 for any other tensor.
"""

import math
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import gguf
import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from infometric.metric.margins import RowsAndColumns
from infometric.quantization.allocation import KLSamples
from infometric.quantization.calibration import Calibration
from infometric.quantization.formats.gguf.candidates import Candidates
from infometric.quantization.formats.gguf.ggml_types import bits_per_weight, dequantize
from infometric.quantization.formats.gguf.llama_quantize import LlamaQuantize
from infometric.quantization.formats.gguf.matching import TensorMatch
from infometric.quantization.formats.gguf.writing import write_imatrix, write_row_samples
from infometric.quantization.pricing import column_importance, predict_costs, rows_to_sample
from infometric.quantization.request import QuantizeRequest
from infometric.quantization.row_sampling import RowSample, sample_rows
from infometric.run.progress import progress_bar


@dataclass(frozen=True)
class Trial:
    """One way to round one tensor: to a type, with or without the importance matrix."""

    tensor: str
    ggml_type: str
    use_imatrix: bool = True


def preset_trials(candidates: Candidates, preset: str) -> list[Trial]:
    """How a preset, such as Q4_K_M, rounds each tensor, given an importance matrix from ``llama-imatrix``.

    That program covers the blocks, but not the embedding or the head. A tensor whose type the user has fixed
    is rounded as it is in our file.
    """
    return [
        Trial(name, ggml_type, use_imatrix=name.startswith("blk.") or name in candidates.overrides)
        for name, ggml_type in candidates.presets[preset].items()
    ]


def list_trials(candidates: Candidates, presets: list[str]) -> list[Trial]:
    """The trials for all candidates and for some presets. Keeping a tensor's type needs no trial."""
    trials = [Trial(name, ggml_type) for name, sizes in candidates.sizes.items() for ggml_type in sizes]
    for preset in presets:
        trials += preset_trials(candidates, preset)

    tensors = candidates.model.tensors
    return [trial for trial in dict.fromkeys(trials) if trial.ggml_type != tensors[trial.tensor].ggml_type]


def scratch_size(candidates: Candidates, trials: list[Trial]) -> int:
    """The most bytes on the disk during the trials: all their outputs, and the input for one type."""
    tensors = candidates.model.tensors
    output_bytes = 0.0
    input_bytes_by_type = defaultdict[str, float](float)
    for trial in trials:
        tensor = tensors[trial.tensor]
        weights = tensor.matrices * rows_to_sample(tensor.shape) * tensor.columns
        output_bytes += weights * bits_per_weight(trial.ggml_type) / 8
        input_bytes_by_type[trial.ggml_type] += weights * bits_per_weight(tensor.ggml_type) / 8

    input_bytes = max(input_bytes_by_type.values(), default=0)
    imatrix_bytes = 8 * sum(tensor.matrices * tensor.columns for tensor in tensors.values())
    return math.ceil(output_bytes + input_bytes + imatrix_bytes)


class TrialRunner:
    """Derives the importance matrix and a sample of rows from the Fisher, and runs trials on that sample.

    Attributes:
        importance: The importance matrix: for each tensor, its column margins scaled to a mean of 1, as
            ``(matrices, columns)``.
        unreached: For each tensor that has any, how many of its matrices have a Fisher of zero, such as
            experts that no token reaches.
    """

    def __init__(
        self,
        request: QuantizeRequest,
        candidates: Candidates,
        calibration: Calibration,
        matches: Mapping[str, TensorMatch],
    ) -> None:
        self._request = request
        self._tensors = candidates.model.tensors
        self._calibration = calibration
        self._matches = matches
        self._samples: dict[str, RowSample] = {}
        self.importance: dict[str, Tensor] = {}
        self.unreached: dict[str, int] = {}

        rng = np.random.default_rng(request.seed)
        for name in candidates.sizes:
            tensor = self._tensors[name]
            if name not in matches:  # the PyTorch model lacks it, or it is all zeros, so it has no Fisher
                self.importance[name] = torch.ones(tensor.matrices, tensor.columns, device="cpu")
                continue

            (row_sums,), (column_sums,) = self._margins(name, bootstrap=False)
            self.importance[name] = column_importance(column_sums)
            if count := calibration.count_unreached(row_sums):
                self.unreached[name] = count
            # A row's rounding error is roughly proportional to its norm.
            expected_costs = row_sums * matches[name].row_norms.square()
            self._samples[name] = sample_rows(expected_costs, rows_to_sample(tensor.shape), rng)

    def run(self, trials: list[Trial], quantizer: LlamaQuantize) -> dict[Trial, KLSamples]:
        """The predicted KL per token of each trial. Tensors that the model lacks are left out."""
        trials = [trial for trial in trials if trial.tensor in self._samples]
        rounded = self._round_samples(trials, quantizer)

        trials_by_tensor = defaultdict[str, list[Trial]](list)
        for trial in trials:
            trials_by_tensor[trial.tensor].append(trial)

        costs: dict[Trial, KLSamples] = {}
        with progress_bar(len(trials_by_tensor), self._request.progress_if_slow, "tensors") as advance:
            for name, tensor_trials in trials_by_tensor.items():
                costs |= self._predict_kl(name, {trial: rounded.pop(trial) for trial in tensor_trials})
                advance()
        return costs

    def _round_samples(self, trials: list[Trial], quantizer: LlamaQuantize) -> dict[Trial, NDArray[np.uint8]]:
        """The sampled rows of each trial as the quantizer rounds them, memory-mapped from its output.

        The quantizer runs once for each type, on a dummy model that has a tensor for each trial of that type.
        """
        dummy_models = defaultdict[str, dict[str, Trial]](dict)
        for number, trial in enumerate(trials):
            dummy_models[trial.ggml_type][f"{number}.weight"] = trial

        source = quantizer.folder / "sample.gguf"
        imatrix = quantizer.folder / "columns.gguf"
        rounded = {}
        with progress_bar(len(trials), self._request.progress, "trials") as advance:
            for ggml_type, trials_by_name in dummy_models.items():
                self._write_dummy_model(source, imatrix, trials_by_name)
                output = quantizer.folder / f"{ggml_type}.gguf"
                options = ("--imatrix", imatrix.name, "--tensor-type", f".={ggml_type}")  # "." matches all
                quantizer.quantize(source, output, *options, on_tensor=advance)
                for tensor in gguf.GGUFReader(output).tensors:
                    rounded[trials_by_name[tensor.name]] = tensor.data.view(np.uint8)
        return rounded

    def _write_dummy_model(self, path: Path, imatrix: Path, trials: Mapping[str, Trial]) -> None:
        """Write the sampled rows of each trial under its name in ``trials``, and their importance matrix."""
        samples = {}
        importance = {}
        for name, trial in trials.items():
            samples[name] = self._tensors[trial.tensor], self._samples[trial.tensor].indices
            if trial.use_imatrix:
                importance[name] = self.importance[trial.tensor]
        write_row_samples(path, samples)
        write_imatrix(imatrix, importance)

    def _predict_kl(self, name: str, rounded: Mapping[Trial, NDArray[np.uint8]]) -> dict[Trial, KLSamples]:
        """The costs of the trials of one tensor."""
        tensor = self._tensors[name]
        sample = self._samples[name]
        original = dequantize(tensor.gather_rows(sample.indices), tensor.ggml_type)

        errors = (
            dequantize(data, trial.ggml_type).view(original.shape).sub_(original)
            for trial, data in rounded.items()
        )
        costs = predict_costs(self._calibration, self._margins(name, bootstrap=True), sample, errors)
        return dict(zip(rounded, costs, strict=True))

    def _margins(self, name: str, *, bootstrap: bool) -> RowsAndColumns:
        """A tensor's margins, shaped as those of `Calibration.margins`."""
        match = self._matches[name]
        return match.rearrange_margins(self._calibration.margins(match.parameters, bootstrap=bootstrap))

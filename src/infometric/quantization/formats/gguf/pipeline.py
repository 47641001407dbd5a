"""The steps of quantizing to GGUF, in order. Whatever can be refused is refused before the long steps.

Each tensor has several *candidate* types, such as Q4_K. A *trial* rounds a sample of its rows to one of them,
to predict the KL that this would cause: its *cost*. The chosen types are compared with a *preset*, which is
one of llama.cpp's own mixtures of types.
"""

import logging
import shutil
from collections.abc import Mapping
from dataclasses import asdict, replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

from infometric.core.errors import ArgumentError
from infometric.core.files import explaining_write_errors, temporary_beside
from infometric.core.outputs import Outputs
from infometric.core.wording import Option, Phrase
from infometric.hf.input_files import loaded_files
from infometric.quantization.allocation import Allocator, Assignment, KLSamples
from infometric.quantization.calibration import Calibration, Calibrator
from infometric.quantization.factor_steps import FactorSteps
from infometric.quantization.formats.gguf.blocks import GRIDS
from infometric.quantization.formats.gguf.candidates import IMATRIX_FILE, Candidates, find_candidates
from infometric.quantization.formats.gguf.conversion_check import match_tensors, untie_head_as_in
from infometric.quantization.formats.gguf.converter import convert, find_converter
from infometric.quantization.formats.gguf.ggml_types import bits_per_weight
from infometric.quantization.formats.gguf.llama_quantize import LlamaQuantize
from infometric.quantization.formats.gguf.matching import TensorMatch
from infometric.quantization.formats.gguf.outputs import plan_outputs
from infometric.quantization.formats.gguf.reading import memory_map
from infometric.quantization.formats.gguf.recipe import export_recipe, stage_types, write_model
from infometric.quantization.formats.gguf.rerounding import reround, weights_in
from infometric.quantization.formats.gguf.trials import (
    Trial,
    TrialRunner,
    list_trials,
    preset_trials,
    scratch_size,
)
from infometric.quantization.formats.gguf.writing import write_imatrix
from infometric.quantization.measurement import Comparison
from infometric.quantization.outputs import check_disk_space
from infometric.quantization.pricing import check_reached
from infometric.quantization.report import render_report
from infometric.quantization.request import QuantizeRequest
from infometric.quantization.result import PresetPrediction, QuantizationResult

logger = logging.getLogger(__name__)


def quantize_to_gguf(request: QuantizeRequest, program: str) -> QuantizationResult:
    """Carry out a request with ``program``, the path of ``llama-quantize``."""
    if request.files_only and not request.gguf:
        raise ArgumentError(
            Phrase("{option} gives a command that needs the unquantized GGUF.", option=Option("files_only")),
            remedy=Phrase(
                "Convert the model with llama.cpp's convert_hf_to_gguf.py, and name the file with {option}.",
                option=Option("gguf"),
            ),
        )
    converter = None if request.gguf else find_converter(request.converter)
    outputs = plan_outputs(request, program)
    # Scratch files go beside the output, where there is likely to be room.
    with outputs.claim(), temporary_beside(request.output, folder=True) as scratch:
        calibrator = None  # a given file is checked sooner than a model is loaded
        if converter:
            calibrator = Calibrator(request)
            with explaining_write_errors(request.output):
                converted = convert(converter, request.model, calibrator.model, scratch)
            request = replace(request, gguf=converted, converter=None)
        result = _quantize(request, outputs, LlamaQuantize(program, scratch), calibrator)

    logger.info(f"Wrote {', '.join(map(str, result.files.values()))}.")
    return result


class _Choice(NamedTuple):
    """The best types for one way of rounding, with the allocator that prices them."""

    types: Assignment
    candidates: Candidates
    allocator: Allocator


def _quantize(
    request: QuantizeRequest, outputs: Outputs, quantizer: LlamaQuantize, calibrator: Calibrator | None
) -> QuantizationResult:
    """List the candidate types, check the quantizer's version and the disk space, and get the Fisher."""
    with explaining_write_errors(request.output):
        candidates = find_candidates(request, quantizer)
        stage_types(candidates.smallest, candidates, quantizer)
    _check_disk_space(request, candidates)

    calibrator = calibrator or Calibrator(request)
    outputs.add_inputs(loaded_files(calibrator.model))
    outputs.check()
    with untie_head_as_in(candidates.model, calibrator.model):
        matches = match_tensors(request, candidates, calibrator)
        parameters = dict.fromkeys(name for match in matches.values() for name in match.parameters)
        with calibrator.calibrate(list(parameters)) as calibration:
            if request.save_fisher:
                with outputs.write(request.save_fisher) as file:
                    calibration.info.save(file)
            return _Job(request, outputs, quantizer, candidates, calibrator, calibration, matches).run()


class _Job:
    """The steps that follow the Fisher: price the types, choose among them, and write the files."""

    def __init__(
        self,
        request: QuantizeRequest,
        outputs: Outputs,
        quantizer: LlamaQuantize,
        candidates: Candidates,
        calibrator: Calibrator,
        calibration: Calibration,
        matches: Mapping[str, TensorMatch],
    ) -> None:
        self._request = request
        self._outputs = outputs
        self._quantizer = quantizer
        self._candidates = candidates
        self._calibrator = calibrator
        self._calibration = calibration
        self._matches = matches
        self._runner = TrialRunner(request, candidates, calibration, matches)

    def run(self) -> QuantizationResult:
        request = self._request
        candidates = self._candidates
        _check_reached(self._runner.unreached, candidates)

        costs = self._run_trials()
        allocator = _build_allocator(candidates, costs, self._calibration, self._matches)
        presets = {
            name: _predict_preset(name, candidates, costs, allocator)
            for name in _presets(request, candidates)
        }
        choice = _choose(candidates, allocator)

        with explaining_write_errors(request.output):
            dataset = Path(self._calibration.data_name).name
            examples = self._calibration.info.examples
            write_imatrix(self._quantizer.folder / IMATRIX_FILE, self._runner.importance, dataset, examples)

        comparison = None
        if request.files_only:
            command = export_recipe(request, self._outputs, choice.types, choice.candidates, self._quantizer)
            result = replace(_summarize(request, choice, presets[candidates.baseline]), command=command)
        else:
            with self._outputs.write(request.output) as file:
                if steps := self._calibration.factor_steps:
                    choice, comparison = self._write_the_better(file, choice, allocator, steps)
                else:
                    self._write_plainly(file, choice)
                size = file.stat().st_size
            result = _summarize(request, choice, presets[candidates.baseline])
            result = replace(result, size=size, bits=8 * size / candidates.model.weight_count)
        if comparison:
            result = comparison.added_to(result)

        if request.report:
            curve = choice.allocator.tradeoff_curve(*_size_range(choice.candidates))
            with self._outputs.write(request.report) as page:
                page.write_bytes(
                    render_report(request, self._calibration, result, curve, list(presets.values()))
                )
        return result

    def _run_trials(self) -> dict[Trial, KLSamples]:
        logger.info("Trying each type on a sample of each tensor's rows ...")
        trials = list_trials(self._candidates, _presets(self._request, self._candidates))
        quantizer = self._quantizer
        with (
            explaining_write_errors(self._request.output),
            TemporaryDirectory(dir=quantizer.folder) as folder,
        ):
            return self._runner.run(trials, replace(quantizer, folder=Path(folder)))

    def _write_plainly(self, file: Path, choice: _Choice) -> None:
        logger.info("Rounding with llama-quantize ...")
        write_model(file, choice.types, choice.candidates, self._quantizer, self._request.progress)

    def _write_the_better(
        self, file: Path, plain: _Choice, allocator: Allocator, steps: FactorSteps
    ) -> tuple[_Choice, Comparison]:
        """Round both with error feedback and without, and keep the model that measures better."""
        matches = self._matches
        gains = steps.feedback_gains({name: match.parameters for name, match in matches.items()})
        choice = _choose(self._candidates, allocator.with_feedback(gains, GRIDS))

        plain_file = self._quantizer.folder / "plain.gguf"
        self._write_plainly(file, choice)
        if choice.types == plain.types:
            shutil.copyfile(file, plain_file)
        else:
            self._write_plainly(plain_file, plain)

        tensors = memory_map(file, "r+")
        reround(tensors, self._candidates.model.tensors, self._runner.importance, matches, steps)
        steps.free()
        comparison = self._calibrator.compare(
            weights_in(tensors, matches), weights_in(memory_map(plain_file), matches)
        )
        del tensors  # which map the file into memory

        if comparison.feedback_wins:
            return choice, comparison
        plain_file.replace(file)
        return plain, comparison


def _presets(request: QuantizeRequest, candidates: Candidates) -> list[str]:
    """The presets to predict the KL of."""
    return list(candidates.presets) if request.report else [candidates.baseline]


def _check_disk_space(request: QuantizeRequest, candidates: Candidates) -> None:
    # The trials' files are gone by the time that a model is written. Beside the one with error feedback lie
    # the plain one, and the tensors that are kept for resuming.
    needed = scratch_size(candidates, list_trials(candidates, _presets(request, candidates)))
    if not request.files_only:
        model_size = min(candidates.limit, candidates.max_file_size(types={}))
        needed = max(needed, 3 * model_size if request.fisher is None else model_size)
    check_disk_space(request, candidates.limit, needed)


def _check_reached(unreached: Mapping[str, int], candidates: Candidates) -> None:
    unused = (name for name, count in unreached.items() if count == candidates.model.tensors[name].matrices)
    check_reached(unreached, (name for name in unused if len(candidates.sizes[name]) > 1))


def _build_allocator(
    candidates: Candidates,
    costs: Mapping[Trial, KLSamples],
    calibration: Calibration,
    matches: Mapping[str, TensorMatch],
) -> Allocator:
    return Allocator(
        sizes=candidates.sizes,
        costs={(trial.tensor, trial.ggml_type): kl for trial, kl in costs.items() if trial.use_imatrix},
        overhead=candidates.overhead,
        weight_count=candidates.model.weight_count,
        calibration=calibration,
        parameters={name: match.parameters[0] for name, match in matches.items()},
    )


def _choose(candidates: Candidates, allocator: Allocator) -> _Choice:
    types = allocator.choose(candidates.limit)
    if not _all_q8_0_is_better(types, candidates, allocator):
        return _Choice(types, candidates, allocator)
    candidates = replace(candidates, use_imatrix=False)
    return _Choice(dict.fromkeys(types, "Q8_0"), candidates, replace(allocator, overhead=candidates.overhead))


def _all_q8_0_is_better(types: Assignment, candidates: Candidates, allocator: Allocator) -> bool:
    """Whether Q8_0 for every tensor is within the limit, and has less KL than ``types``.

    Q8_0 uses no importance matrix, so the header of such a file needs no metadata about one. The allocator
    always reserves room for that metadata, so it narrowly rules this choice out when the limit is the size of
    the preset Q8_0.
    """
    if not all("Q8_0" in sizes for sizes in candidates.sizes.values()):
        return False
    plain = dict.fromkeys(types, "Q8_0")
    if candidates.min_file_size(plain) > candidates.limit:
        return False
    return allocator.predict(plain).predicted_kl < allocator.predict(types).predicted_kl


def _predict_preset(
    name: str, candidates: Candidates, costs: Mapping[Trial, KLSamples], allocator: Allocator
) -> PresetPrediction:
    tensor_costs = {trial.tensor: costs[trial] for trial in preset_trials(candidates, name) if trial in costs}
    prediction = allocator.predict_from_costs(tensor_costs, candidates.preset_size(name))
    return PresetPrediction(**asdict(prediction), name=name)


def _summarize(request: QuantizeRequest, choice: _Choice, baseline: PresetPrediction) -> QuantizationResult:
    """The result as it is known before any file is written, when the size is only an upper bound."""
    types, candidates, allocator = choice
    result = allocator.summarize(types, candidates.limit, request.files, bits_per_weight)
    preset_types = candidates.presets[baseline.name]
    tensors = {
        name: replace(tensor, preset_type=preset_types[name]) for name, tensor in result.tensors.items()
    }
    return replace(result, preset=baseline, tensors=tensors)


def _size_range(candidates: Candidates) -> tuple[int, int]:
    """The sizes that the report's curve spans: from the smallest possible to the largest preset or limit."""
    preset_sizes = [candidates.max_file_size(types) for types in candidates.presets.values()]
    return candidates.max_file_size(candidates.smallest), max(candidates.limit, *preset_sizes)

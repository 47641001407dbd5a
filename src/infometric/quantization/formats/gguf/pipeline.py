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

from infometric.core.errors import DataError
from infometric.core.files import FileError, explaining_write_errors, temporary_beside
from infometric.core.outputs import Outputs
from infometric.core.wording import Option, Phrase
from infometric.hf.input_files import loaded_files
from infometric.quantization.allocation import Allocator, Assignment, KLSamples
from infometric.quantization.calibration import Calibration, Calibrator
from infometric.quantization.formats.gguf.candidates import IMATRIX_FILE, Candidates, find_candidates
from infometric.quantization.formats.gguf.conversion_check import match_tensors, untie_head_as_in
from infometric.quantization.formats.gguf.ggml_types import bits_per_weight
from infometric.quantization.formats.gguf.llama_quantize import LlamaQuantize
from infometric.quantization.formats.gguf.matching import TensorMatch
from infometric.quantization.formats.gguf.outputs import plan_outputs
from infometric.quantization.formats.gguf.recipe import export_recipe, stage_types, write_model
from infometric.quantization.formats.gguf.trials import (
    Trial,
    TrialRunner,
    list_trials,
    preset_trials,
    scratch_size,
)
from infometric.quantization.formats.gguf.writing import write_imatrix
from infometric.quantization.report import render_report
from infometric.quantization.request import QuantizeRequest
from infometric.quantization.result import PresetPrediction, QuantizationResult, TensorChoice, format_size

logger = logging.getLogger(__name__)


def quantize_to_gguf(request: QuantizeRequest, program: str) -> QuantizationResult:
    """Carry out a request with ``program``, the path of ``llama-quantize``."""
    outputs = plan_outputs(request, program)
    # Scratch files go beside the output, where there is likely to be room.
    with outputs.claim(), temporary_beside(request.output, folder=True) as scratch:
        result = _quantize(request, outputs, LlamaQuantize(program, scratch))

    logger.info(f"Wrote {', '.join(map(str, result.files.values()))}.")
    return result


def _quantize(request: QuantizeRequest, outputs: Outputs, quantizer: LlamaQuantize) -> QuantizationResult:
    # 1. List the candidate types, and check the quantizer's version and the disk space.
    with explaining_write_errors(request.output):
        candidates = find_candidates(request, quantizer)
        stage_types(candidates.smallest, candidates, quantizer)
    preset_names = list(candidates.presets) if request.report else [candidates.baseline]
    trials = list_trials(candidates, preset_names)
    _check_disk_space(request, candidates, scratch_size(candidates, trials))

    # 2. Get the Fisher, and from it the cost of each candidate.
    calibration, matches = _calibrate(request, outputs, candidates)
    if request.save_fisher:
        with outputs.write(request.save_fisher) as file:
            calibration.info.save(file)
    runner = TrialRunner(request, candidates, calibration, matches)
    _check_reached(runner.unreached, candidates)
    with explaining_write_errors(request.output):
        costs = _run_trials(runner, trials, quantizer)

    # 3. Choose the types.
    allocator = _build_allocator(candidates, costs, calibration, matches)
    types = allocator.choose(candidates.limit)
    if _plain_q8_0_is_better(types, candidates, allocator):
        types = dict.fromkeys(types, "Q8_0")
        candidates = replace(candidates, use_imatrix=False)
        allocator = replace(allocator, overhead=candidates.overhead)
    presets = {name: _predict_preset(name, candidates, costs, allocator) for name in preset_names}
    result = _summarize(request, types, candidates, allocator, presets[candidates.baseline])

    # 4. Write the files.
    dataset = Path(calibration.data_name).name
    with explaining_write_errors(request.output):
        write_imatrix(quantizer.folder / IMATRIX_FILE, runner.importance, dataset, calibration.info.examples)
        stage_types(types, candidates, quantizer)
    if request.files_only:
        result = replace(result, command=export_recipe(request, outputs, candidates, quantizer))
    else:
        logger.info(f"Writing {request.output} ...")
        size = write_model(request, outputs, types, candidates, quantizer)
        result = replace(result, size=size, bits=8 * size / candidates.model.weight_count)
    if request.report:
        curve = allocator.tradeoff_curve(*_size_range(candidates))
        with outputs.write(request.report) as page:
            page.write_bytes(render_report(request, calibration, result, curve, list(presets.values())))
    return result


def _check_disk_space(request: QuantizeRequest, candidates: Candidates, scratch: int) -> None:
    folder = request.output.resolve().parent
    logger.info(
        f"At most {format_size(candidates.limit)}. "
        f"The trials need {format_size(scratch)} of scratch disk in {folder}."
    )

    needed = scratch
    if not request.files_only:  # the trials' files are gone by the time that the model is written
        unquantized_size = candidates.max_file_size(types={})
        needed = max(scratch, min(candidates.limit, unquantized_size))
    free = shutil.disk_usage(folder).free
    if needed > free:
        raise FileError(
            f"This needs {format_size(needed)} in {folder}, and {format_size(free)} are free.\n"
            "Make room, or put the output elsewhere."
        )


def _calibrate(
    request: QuantizeRequest, outputs: Outputs, candidates: Candidates
) -> tuple[Calibration, dict[str, TensorMatch]]:
    """The Fisher, and each tensor's place among the parameters. A model loaded here is freed on return."""
    calibrator = Calibrator(request)
    outputs.add_inputs(loaded_files(calibrator.model))
    outputs.check()
    with untie_head_as_in(candidates.model, calibrator.model):
        matches = match_tensors(request, candidates, calibrator)
        parameters = dict.fromkeys(name for match in matches.values() for name in match.parameters)
        return calibrator.calibrate(list(parameters)), matches


def _check_reached(unreached: Mapping[str, int], candidates: Candidates) -> None:
    """Refuse to choose a type for a tensor of which the data says nothing: it would get the coarsest."""
    for name, count in unreached.items():
        if count == candidates.model.tensors[name].matrices and len(candidates.sizes[name]) > 1:
            raise DataError(
                f"No prediction on this data depends on {name}, so its type cannot be chosen.",
                remedy=Phrase(
                    "Give more or longer texts, or fix its type with {option}.", option=Option("tensor_type")
                ),
            )
    if unreached:
        logger.info(
            f"No token reaches {sum(unreached.values()):,} of the matrices, such as experts of "
            f"{next(iter(unreached))}. They are rounded without an importance matrix, in their tensor's type."
        )


def _run_trials(runner: TrialRunner, trials: list[Trial], quantizer: LlamaQuantize) -> dict[Trial, KLSamples]:
    logger.info("Trying each type on a sample of each tensor's rows ...")
    with TemporaryDirectory(dir=quantizer.folder) as folder:
        return runner.run(trials, replace(quantizer, folder=Path(folder)))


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


def _plain_q8_0_is_better(types: Assignment, candidates: Candidates, allocator: Allocator) -> bool:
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


def _summarize(
    request: QuantizeRequest,
    types: Assignment,
    candidates: Candidates,
    allocator: Allocator,
    baseline: PresetPrediction,
) -> QuantizationResult:
    """The result as it is known before any file is written, when the size is only an upper bound."""
    tensors = {
        name: TensorChoice(
            type=ggml_type,
            bits=bits_per_weight(ggml_type),
            size=candidates.sizes[name][ggml_type],
            predicted_kl=allocator.cost(name, ggml_type),
            preset_type=candidates.presets[baseline.name][name],
        )
        for name, ggml_type in types.items()
    }
    calibration = allocator.calibration
    return QuantizationResult(
        **asdict(allocator.predict(types)),
        limit=candidates.limit,
        preset=baseline,
        stability=allocator.stability(types, candidates.limit),
        examples=calibration.info.examples,
        tokens=calibration.tokens,
        notes=calibration.info.notes,
        files=request.files,
        command=None,
        tensors=tensors,
    )


def _size_range(candidates: Candidates) -> tuple[int, int]:
    """The sizes that the report's curve spans: from the smallest possible to the largest preset or limit."""
    preset_sizes = [candidates.max_file_size(types) for types in candidates.presets.values()]
    return candidates.max_file_size(candidates.smallest), max(candidates.limit, *preset_sizes)

"""The steps of quantizing to a folder, in order. Whatever can be refused is refused before the long steps."""

import logging
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from infometric.core.files import explaining_write_errors, temporary_beside
from infometric.core.outputs import Output
from infometric.hf.input_files import loaded_files
from infometric.quantization.allocation import Allocator, Assignment, KLSamples
from infometric.quantization.calibration import Calibration, Calibrator
from infometric.quantization.factor_steps import FactorSteps, Step
from infometric.quantization.formats.compressed_tensors.candidates import (
    Candidates,
    check_schemes,
    find_candidates,
)
from infometric.quantization.formats.compressed_tensors.layers import Layers, find_layers
from infometric.quantization.formats.compressed_tensors.rounder import Rounder
from infometric.quantization.formats.compressed_tensors.source import Source, check_source
from infometric.quantization.formats.compressed_tensors.writing import QUANTIZED_FOLDER, FolderWriter
from infometric.quantization.grid import Rounded
from infometric.quantization.measurement import Comparison, QuantizedWeights
from infometric.quantization.outputs import check_disk_space, outputs_of
from infometric.quantization.pricing import check_reached
from infometric.quantization.report import render_report
from infometric.quantization.request import QuantizeRequest
from infometric.quantization.result import QuantizationResult
from infometric.run.progress import progress_bar

logger = logging.getLogger(__name__)


class _Variant(NamedTuple):
    """One way to round the model: the allocator that prices it, each weight's scheme, and its codes."""

    allocator: Allocator
    schemes: Assignment
    rounded: Callable[[str], Rounded]


def quantize_to_folder(request: QuantizeRequest) -> QuantizationResult:
    """Carry out a request for a compressed-tensors folder."""
    check_schemes(request)
    outputs = outputs_of(request, [Output(request.output, QUANTIZED_FOLDER)])
    with outputs.claim(), ExitStack() as undo:
        check_source(request.model)
        calibrator = Calibrator(request)
        outputs.add_inputs(loaded_files(calibrator.model))
        outputs.check()

        source = Source(undo, request.model, calibrator.model)
        layers = find_layers(source)
        writer = FolderWriter(source, layers)
        candidates = find_candidates(request, layers, writer, _size_of_side_files(source, request.output))
        _check_disk_space(request, layers, candidates)

        calibration = undo.enter_context(calibrator.calibrate(list(layers.weights)))
        if request.save_fisher:
            with outputs.write(request.save_fisher) as file:
                calibration.info.save(file)

        rounder = Rounder(calibrator, calibration, layers, source.dtype)
        allocator = _price(request, layers, candidates, calibration, rounder)
        variant, comparison = _round(calibrator, rounder, allocator, candidates)

        logger.info(f"Writing {request.output} ...")
        with outputs.write(request.output) as folder:
            source.write_side_files(folder)
            writer.write(folder, variant.schemes, variant.rounded)
            size = _size_of(folder)

        result = variant.allocator.summarize(variant.schemes, candidates.limit, request.files, writer.bits)
        result = replace(result, size=size)
        if comparison:
            result = comparison.added_to(result)
        if request.report:
            curve = variant.allocator.tradeoff_curve(*candidates.size_range) if candidates.has_choice else []
            with outputs.write(request.report) as page:
                page.write_bytes(render_report(request, calibration, result, curve, presets=[]))

    logger.info(f"Wrote {', '.join(map(str, result.files.values()))}.")
    return result


def _size_of(folder: Path) -> int:
    return sum(file.stat().st_size for file in folder.rglob("*") if file.is_file())


def _size_of_side_files(source: Source, output: Path) -> int:
    with temporary_beside(output, folder=True) as scratch, explaining_write_errors(output):
        source.write_side_files(scratch)
        return _size_of(scratch)


def _check_disk_space(request: QuantizeRequest, layers: Layers, candidates: Candidates) -> None:
    needed = min(candidates.limit, candidates.size_range[1])
    if request.fisher is None:  # the steps of both ways to round keep a byte a weight, and 4 a scale
        needed += 2 * (layers.count + 4 * layers.count // layers.group_size)
    check_disk_space(request, candidates.limit, needed)


def _price(
    request: QuantizeRequest,
    layers: Layers,
    candidates: Candidates,
    calibration: Calibration,
    rounder: Rounder,
) -> Allocator:
    """The allocator for plain rounding."""
    unused = {name for name, count in rounder.unreached.items() if count == layers.weights[name].shape[0]}
    unused_groups = (names[0] for names in layers.groups.values() if unused.issuperset(names))
    check_reached(rounder.unreached, (name for name in unused_groups if len(candidates.sizes[name]) > 1))

    logger.info("Trying each scheme on a sample of each weight's rows ...")
    rng = np.random.default_rng(request.seed)
    costs: dict[tuple[str, str], KLSamples] = {}
    with progress_bar(len(candidates.sizes), request.progress_if_slow, "tensors") as advance:
        for name, schemes in candidates.sizes.items():
            for scheme, cost in zip(schemes, rounder.costs(name, schemes, rng), strict=True):
                costs[name, scheme] = cost
            advance()

    return Allocator(
        sizes=candidates.sizes,
        costs=costs,
        overhead=candidates.overhead,
        weight_count=layers.count,
        calibration=calibration,
        parameters={name: name for name in layers.weights},
        groups=tuple(layers.groups.values()),
        bits_count_overhead=False,
    )


def _round(
    calibrator: Calibrator, rounder: Rounder, allocator: Allocator, candidates: Candidates
) -> tuple[_Variant, Comparison | None]:
    """Round both with error feedback and without, if possible, and keep the model that measures better."""
    plain_schemes = allocator.choose(candidates.limit)
    steps = allocator.calibration.factor_steps
    if steps is None:
        return _Variant(
            allocator, plain_schemes, lambda name: rounder.round_plainly(name, plain_schemes[name])
        ), None

    parameters = {name: [name] for name in plain_schemes}
    if candidates.has_choice:
        feedback_allocator = allocator.with_feedback(steps.feedback_gains(parameters), rounder.grids)
        schemes = feedback_allocator.choose(candidates.limit)
        feedback_steps = rounder.steps(schemes, feedback=True)
        steps.run(list(feedback_steps.values()), "Rounding with error feedback")
    else:
        schemes = plain_schemes
        feedback_steps = rounder.steps(schemes, feedback=True)
        gains = steps.feedback_gains(parameters, rounding=feedback_steps)
        feedback_allocator = allocator.with_feedback(gains, rounder.grids)
    steps.free()

    plain_steps = rounder.steps(plain_schemes, feedback=False)
    steps.run(list(plain_steps.values()), "Rounding plainly, to compare")

    with_feedback = _Variant(feedback_allocator, schemes, partial(_saved, steps, feedback_steps))
    plain = _Variant(allocator, plain_schemes, partial(_saved, steps, plain_steps))
    comparison = calibrator.compare(_weights(with_feedback, rounder), _weights(plain, rounder))
    return with_feedback if comparison.feedback_wins else plain, comparison


def _saved(factor_steps: FactorSteps, steps: Mapping[str, Step], name: str) -> Rounded:
    tensors = factor_steps.result(steps[name])
    return Rounded(tensors["codes"], tensors["scales"], torch.zeros_like(tensors["scales"]))


def _weights(variant: _Variant, rounder: Rounder) -> QuantizedWeights:
    def values(name: str, original: Tensor) -> Tensor:
        rounded = Rounded(*(part.to(original.device) for part in variant.rounded(name)))
        return rounded.values(rounder.grids[variant.schemes[name]])

    return {name: partial(values, name) for name in variant.schemes}

"""A small summary of what the user's code does on one batch, for a resumed run to reproduce.

This *sketch* has four parts. An error names those that differ, and `Checkpoint.ignore` takes the same names:

- ``mask``: Which positions count. A position is one prediction within an example, such as a token.
- ``outputs``: The model's outputs at those positions.
- ``gradients``: Each parameter's gradient for a fixed random direction in output space. That is a random
  combination of per-example gradients, and shows edits to the backward pass alone, such as a ``detach``.
- ``directions``: The vectors to backpropagate that the family (the output distribution) or the distance gives
  for some outputs. Only for one with the user's code in it: any other is compared by its ``repr``.

Tensors are stored as small random projections (see `projection`).

A sketch costs one backward pass on the batch's existing graph. It uses plain autograd and random streams of
its own, so the engine's checks, the draws and the sums stay as they would be without it.
"""

import math
from collections.abc import Iterator, Mapping
from contextlib import ExitStack
from functools import partial
from typing import TypedDict

import torch
from torch import Tensor

from infometric.core.numerics import upcast
from infometric.core.random import as_global_rng, keyed_generator
from infometric.estimators.base import Step
from infometric.estimators.empirical import Empirical
from infometric.estimators.hessian import Mixed
from infometric.estimators.score import Score
from infometric.run.checkpoint.projection import (
    Projection,
    distance,
    project,
    project_blocks,
    random_coefficients,
)
from infometric.run.checkpoint.rounding import platform_digest
from infometric.run.checkpoint.user_code import preserve_random_states, user_code_in
from infometric.run.identity import digest
from infometric.schedules.base import StepWithGraph

_WIDTH = 8  # a projection has _WIDTH x _WIDTH numbers
_GRADIENT_WIDTH = 3  # smaller, as there is one projection for each parameter
_MAX_SAMPLE_ROWS = 16  # positions in `BatchSketch.sample`
_MAX_SAMPLE_ELEMENTS = 2048  # numbers in it, unless a single position has more
_MAX_COLUMNS = 1024  # of the factor in `_project_directions`
_MASKED_LOGIT = -5e3  # a class is masked by a logit of -1e4 or less, which would drown the others
_MIN_TOLERANCE = 1e-6  # a float64 model often has constants from float32, such as rotary embeddings
_SAME_PLATFORM_TOLERANCE = 1.2e-4  # that of float32, in which code may be reordered without harm
_OFFSET_ROUNDING = 2e-6  # 16 units of float32: what an offset's rounding may add to the centred outputs
_FAMILY_TOLERANCE = 1e-3  # relative, for `BatchSketch.directions`
_ENOUGH_TO_AVERAGE = 256  # with this many output elements, their norms are compared too


class BatchSketch(TypedDict):
    """The sketch of one batch, as values that JSON can hold.

    Attributes:
        number: The batch's index in the data.
        data: The digest of the batch.
        tolerance: The relative difference in the outputs that rounding can explain.
        platform: The digest of what decides the rounding; None if that is not known.
        mask: The digest of the mask.
        outputs: The projection of the outputs.
        centred_outputs: The same, less each position's mean. Logits may share a large offset, which changes
            no probability, and beside which an edit would look like rounding.
        gradients: The projection of the gradient of each parameter that the outputs depend on.
        sample: The outputs of a few positions, flattened, at which the family was evaluated.
        directions: The projections of what the family gave there.
        label_scores: For `Empirical`, the projection of the log-likelihood's gradient by the outputs, at the
            batch's labels.
    """

    number: int
    data: str
    tolerance: float
    platform: str | None
    mask: str
    outputs: Projection
    centred_outputs: Projection
    gradients: dict[str, Projection]
    sample: list[float]
    directions: list[Projection]
    label_scores: Projection | None


def take_sketch(step: StepWithGraph, number: int, estimator: object) -> BatchSketch:
    """The sketch of a batch in which at least one position counts."""
    with preserve_random_states(step.output.values.device):
        sample = _sample_outputs(step)
        return BatchSketch(
            number=number,
            data=digest(step.batch),
            tolerance=max(step.evaluation.tolerance, _MIN_TOLERANCE),
            platform=_platform_of(step),
            mask=digest(step.positions.mask),
            outputs=_project_outputs(step),
            centred_outputs=_project_outputs(step, centred=True),
            gradients=_project_gradients(step),
            sample=sample,
            directions=_project_directions(step, sample, estimator),
            label_scores=_project_label_scores(step, estimator),
        )


def changed_results(saved: BatchSketch, step: StepWithGraph, estimator: object) -> list[str]:
    """The names of the parts of a saved sketch that ``step``, of the same batch, does not reproduce."""
    changed = []
    if digest(step.positions.mask) != saved["mask"]:
        changed.append("mask")
    if not _outputs_match(saved, step):
        changed.append("outputs")
    if not _gradients_match(saved["gradients"], _project_gradients(step), saved["tolerance"]):
        changed.append("gradients")
    # The saved sample may be invalid for a family that reads other outputs.
    if not changed and not _directions_match(saved, step, estimator):
        changed.append("directions")
    return changed


def _platform_of(step: StepWithGraph) -> str | None:
    return platform_digest(step.evaluation.engine.runner.model, step.output.values.device)


def _project_outputs(step: Step, centred: bool = False) -> Projection:
    def blocks() -> Iterator[Tensor]:
        for rows in step.positions.chunks():
            block = step.positions.at(rows).reshape(len(rows), -1)
            # Leave out the masked logits, whatever the family. If such a value is a mean instead, it does not
            # enter the information. In a projection, NaN counts as zero.
            block = upcast(block).where(block > _MASKED_LOGIT, torch.nan)
            yield block - block.nanmean(1, keepdim=True) if centred else block

    counted = int(step.positions.counts.sum())
    return project_blocks(blocks(), (counted, *step.positions.event), _WIDTH)


def _outputs_match(saved: BatchSketch, step: StepWithGraph) -> bool:
    """Whether rounding can explain the difference in the outputs. On one platform it explains little."""
    current = _project_outputs(step)
    if not _are_close(saved["outputs"], current, saved["tolerance"]):
        return False
    if _are_close(saved["outputs"], current, _SAME_PLATFORM_TOLERANCE) and _centred_are_close(saved, step):
        return True
    if saved["platform"] is None or saved["platform"] != _platform_of(step):
        return True

    # Some kernels, such as those with atomic additions, round differently on every call.
    repeated = step.evaluation.engine.runner.forward_no_grad(step.batch)
    return not torch.equal(repeated, step.output.values)


def _are_close(saved: Projection, current: Projection, tolerance: float) -> bool:
    allowed = tolerance * saved["norm"]
    if distance(saved, current) > allowed:
        return False
    # Rounding errors average out in the norm, so in half precision it shows a much smaller change of scale.
    if math.prod(saved["shape"]) >= _ENOUGH_TO_AVERAGE:
        return abs(saved["norm"] - current["norm"]) <= allowed / 4
    return True


def _centred_are_close(saved: BatchSketch, step: Step) -> bool:
    centred = saved["centred_outputs"]
    allowed = _SAME_PLATFORM_TOLERANCE * centred["norm"] + _OFFSET_ROUNDING * saved["outputs"]["norm"]
    return distance(centred, _project_outputs(step, centred=True)) <= allowed


def _project_gradients(step: Step) -> dict[str, Projection]:
    outputs = step.output.values
    projections: dict[str, Projection] = {}
    if not outputs.requires_grad:
        return projections

    def project_and_free(name: str, gradient: Tensor | None) -> Tensor | None:
        if gradient is None:
            return None
        projections[name] = project(gradient.to_dense(), _GRADIENT_WIDTH)
        if gradient.is_sparse:  # a hook may not change the layout
            return None
        # Autograd keeps what the hook returns. This way it never holds all the gradients of a large model.
        return gradient.new_zeros(()).expand_as(gradient)

    with ExitStack() as hooks:
        for name, parameter in step.parameters.items():
            handle = parameter.register_hook(partial(project_and_free, name))
            hooks.callback(handle.remove)
        parameters = list(step.parameters.values())
        torch.autograd.grad(outputs, parameters, _fixed_direction(step), retain_graph=True, allow_unused=True)
    return projections


def _fixed_direction(step: Step) -> Tensor:
    """A random vector in the outputs' shape, zero where masked, that does not depend on their values."""
    outputs = step.output.values
    mask = step.positions.mask
    event = step.positions.event
    generator = keyed_generator(torch.device("cpu"), 1)

    # The scale keeps sums over the batch within the range of float16.
    by_position = random_coefficients(mask.shape, generator) * mask / mask.sum().clamp_min(1).sqrt()
    by_element = random_coefficients([event.numel()], generator)
    direction = by_position.to(outputs)[..., None] * by_element.to(outputs)
    return direction.view(outputs.shape)


def _gradients_match(
    saved: Mapping[str, Projection], current: Mapping[str, Projection], tolerance: float
) -> bool:
    """Compare at the square root of the outputs' ``tolerance``, as rounding can switch ReLUs on or off."""
    if saved.keys() != current.keys():
        return False

    root_sizes = {name: math.sqrt(max(1, math.prod(saved[name]["shape"]))) for name in saved}
    largest_rms = max((saved[name]["norm"] / root_sizes[name] for name in saved), default=0.0)
    for name, projection in saved.items():
        # A gradient that is truly zero, such as that of attention's key bias, is all rounding.
        floor = tolerance * largest_rms * root_sizes[name]
        if distance(projection, current[name]) > math.sqrt(tolerance) * projection["norm"] + floor:
            return False
    return True


def _sample_outputs(step: Step) -> list[float]:
    """The outputs of a few evenly spaced positions, flattened; none if the family has no user's code."""
    if not list(user_code_in(step.geometry)):
        return []
    rows = step.positions.rows
    count = max(1, min(_MAX_SAMPLE_ROWS, _MAX_SAMPLE_ELEMENTS // step.positions.event.numel()))
    stride = math.ceil(len(rows) / count)
    return step.positions.at(rows[::stride].contiguous()).flatten().tolist()


def _project_directions(step: Step, sample: list[float], estimator: object) -> list[Projection]:
    """What the estimator would take from the family at the sampled outputs.

    Both runs use the stored sample, as the least rounding can change a drawn label or the order of a factor's
    columns. Those are vectors ``s`` whose outer products add up to the matrix over one position's outputs.
    Their signs and basis differ between linear algebra libraries, so what is projected is ``sum s (s . v)``
    for a fixed ``v``, which depends on neither.
    """
    if not sample or isinstance(estimator, Empirical):
        return []
    like = step.positions.at(step.positions.rows[:1])
    outputs = like.new_tensor(sample).view(-1, *step.positions.event)
    flat_shape = (len(outputs), step.positions.event.numel())
    vector = random_coefficients(flat_shape, keyed_generator(torch.device("cpu"), 2)).to(outputs)

    with as_global_rng(keyed_generator(outputs.device, 0)):
        product = torch.zeros_like(vector)
        for column in step.geometry.factor(outputs).columns(min(step.rank, _MAX_COLUMNS)):
            column = column.reshape(flat_shape)
            product += column * (column * vector).sum(1, keepdim=True)
        projections = [project(product, _WIDTH)]

        if isinstance(estimator, Score | Mixed):
            scores = step.family.score(outputs, step.family.draw(outputs))
            projections.append(project(scores, _WIDTH))
    return projections


def _project_label_scores(step: Step, estimator: object) -> Projection | None:
    if not isinstance(estimator, Empirical) or not list(user_code_in(step.geometry)):
        return None
    (direction,) = estimator.directions(step).iterator
    return project(direction.vector, _WIDTH)


def _directions_match(saved: BatchSketch, step: Step, estimator: object) -> bool:
    directions = _project_directions(step, saved["sample"], estimator)
    for before, now in zip(saved["directions"], directions, strict=True):
        if distance(before, now) > _FAMILY_TOLERANCE * before["norm"]:
            return False

    saved_scores = saved["label_scores"]
    scores = _project_label_scores(step, estimator)
    if saved_scores is None or scores is None:
        return True
    # These come from the batch's own outputs, and may amplify their rounding.
    return distance(saved_scores, scores) <= math.sqrt(saved["tolerance"]) * saved_scores["norm"]

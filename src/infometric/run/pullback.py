"""Backpropagate an estimator's directions, and deliver the per-example gradients in chunks.

A *direction* is a vector ``z`` in the space of an example's output. With ``J`` the Jacobian of that output by
the parameters, one backward pass turns it into the gradient ``g = J^T z``. A *chunk* has those gradients for
some of a batch's examples, and some of the directions.

A random direction also has a ``noise`` factor, which is passed on for the error bars: ``noise * g**4``
estimates the variance of ``g**2``.
"""

from collections.abc import Callable
from functools import partial
from itertools import islice

from torch import Tensor

from infometric.accumulate.chunks import GradientChunk
from infometric.core.memory import tile_size
from infometric.engine.backward import Grouping
from infometric.engine.gradients import Gradient
from infometric.estimators.base import Directions, NoiseFactor
from infometric.schedules.base import StepWithGraph

_MAX_ELEMENTS_IN_ONE_CHUNK = 2**27  # prefer_one_chunk raises a smaller memory budget to this


def pull_back(
    step: StepWithGraph,
    directions: Directions,
    consume: Callable[[GradientChunk], None],
    prefer_one_chunk: bool = False,
    grouping: Grouping = "all",
    *,
    check_finite: bool = True,
) -> None:
    """Have the engine compute ``J^T z`` for each direction ``z``, several directions at a time.

    Args:
        step: One batch of the run, with the model's output and its autograd graph.
        directions: The vectors ``z``.
        consume: Takes each chunk of gradients, and must not keep it.
        prefer_one_chunk: Use more memory, so that all of an example's directions can arrive together.
        grouping: Which gradients must be in the same chunk: those of each ``"parameter"``, of each
            ``"module"``, or ``"all"``.
        check_finite: Refuse NaN and infinite gradients, which takes a host synchronisation for each chunk.
    """
    if not directions.count:
        return
    group_size = _directions_at_once(step, prefer_one_chunk)
    step.tally.passes += directions.count * step.examples

    def deliver(noise: list[NoiseFactor], examples: slice, gradients: dict[str, Gradient]) -> None:
        chunk = GradientChunk(
            examples=examples,
            batch_size=step.examples,
            has_all_directions=directions.count <= group_size,
            gradients=gradients,
            noise=tuple(factor[examples] if isinstance(factor, Tensor) else factor for factor in noise),
        )
        if check_finite:
            chunk.absmax.require_finite()
        consume(chunk)

    while group := list(islice(directions.iterator, group_size)):
        vectors = [direction.vector for direction in group]
        noise = [direction.noise for direction in group]
        step.evaluation.pull_back(vectors, partial(deliver, noise), grouping)
        del group, vectors  # or they would stay alive while the next are made


def _directions_at_once(step: StepWithGraph, prefer_one_chunk: bool) -> int:
    """How many directions fit the memory budget. Each keeps a gradient at every layer's output."""
    device = step.generator.device
    # A tile is what the device works on well at once. The budget is 2**25 elements, or 2**29 off the CPU.
    tiles = 32 if device.type == "cpu" else 8
    elements = tiles * tile_size(device)
    if prefer_one_chunk:
        elements = max(elements, _MAX_ELEMENTS_IN_ONE_CHUNK)
    return max(1, elements // step.evaluation.elements_per_direction)

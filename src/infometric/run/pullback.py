"""From an estimator's directions, through the engine, to per-example gradients."""

from collections.abc import Callable
from functools import partial
from itertools import islice

from torch import Tensor

from infometric.accumulate.chunks import GradientChunk
from infometric.core.memory import tile_size
from infometric.engine.backward import Grouping
from infometric.engine.gradients import Gradient
from infometric.estimators.base import Directions, NoiseFactor
from infometric.schedules.base import LiveStep

_KEPT_WHOLE = 2**27  # numbers


def pull_back(
    step: LiveStep,
    directions: Directions,
    consume: Callable[[GradientChunk], None],
    keep_whole: bool = False,
    grouping: Grouping = "all",
) -> None:
    """Pull back as many directions at once as is worthwhile, or to ``keep_whole`` as many as fit."""
    if not directions.count:
        return
    device = step.generator.device
    tiles = 32 if device.type == "cpu" else 8  # an accelerator's are far larger
    room = max(tiles * tile_size(device), _KEPT_WHOLE * keep_whole)
    size = max(1, room // step.evaluation.footprint)
    step.tally["passes"] += directions.count * step.examples

    def hand_over(noises: list[NoiseFactor], examples: slice, gradients: dict[str, Gradient]) -> None:
        noise = tuple(own[examples] if isinstance(own, Tensor) else own for own in noises)
        consume(GradientChunk(examples, step.examples, directions.count <= size, gradients, noise))

    while group := list(islice(directions.each, size)):
        step.evaluation.pull(
            [d.vector for d in group], partial(hand_over, [d.noise for d in group]), grouping
        )
        del group  # or it would stay alive while the next is made

"""Detect whether a model's weights are offloaded or sharded, and take over their loading for a run."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch
from torch import nn

from infometric.model.eval_context import unwrap
from infometric.run.weights.offloading import OffloadedWeights, offloaded_weights
from infometric.run.weights.sharding import ShardedWeights, sharded_units

WeightLoader = ShardedWeights | OffloadedWeights


@contextmanager
def weights_on_demand(model: nn.Module) -> Iterator[WeightLoader | None]:
    """Make an offloaded or sharded model look like an ordinary one, for the duration of a ``with`` block.

    Yields:
        The object that loads the model's weights on demand; None for an ordinary model.
    """
    model = unwrap(model)
    with torch.inference_mode(False), ExitStack() as undo:
        if sharded_units(model):
            yield ShardedWeights(undo, model)
        elif weights := offloaded_weights(model):
            yield OffloadedWeights(undo, model, weights)
        else:
            yield None

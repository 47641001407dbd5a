"""Detect whether a model's weights are offloaded or sharded, and take over their loading for a run."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch
from torch import nn

from infometric.model.eval_context import unwrap
from infometric.run.remote.offloading import OffloadedWeights, offloaded_weights
from infometric.run.remote.sharding import Shards, sharded_units

Remote = Shards | OffloadedWeights


@contextmanager
def remote_weights(model: nn.Module) -> Iterator[Remote | None]:
    """Make an offloaded or sharded model look like an ordinary one, for the duration of a ``with`` block.

    Yields:
        The object that loads the model's weights on demand; None for an ordinary model.
    """
    model = unwrap(model)
    with torch.inference_mode(False), ExitStack() as undo:
        if sharded_units(model):
            yield Shards(undo, model)
        elif weights := offloaded_weights(model):
            yield OffloadedWeights(undo, model, weights)
        else:
            yield None

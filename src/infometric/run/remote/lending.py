"""Find out where a model keeps its weights."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch
from torch import nn

from infometric.model.eval_context import unwrap
from infometric.run.remote.offloading import Offloaded
from infometric.run.remote.sharding import Shards, sharded_units

Remote = Shards | Offloaded


@contextmanager
def remote_weights(model: nn.Module) -> Iterator[Remote | None]:
    """Within this, a model whose weights are kept elsewhere looks like any other. It gives their keeper."""
    model = unwrap(model)
    with torch.inference_mode(False), ExitStack() as undo:
        yield Shards(undo, model) if sharded_units(model) else Offloaded(undo, model) or None

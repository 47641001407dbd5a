"""Keep the ranks of data-parallel training in step.

The ranks have the same weights and, after the backward pass, the same gradient. They have different batches,
so whatever a step learns from a batch must be shared, or their weights would drift apart.
"""

import gc
from collections.abc import Callable
from functools import cached_property
from typing import Any, TypeVar, cast

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

from infometric.core.errors import InfometricError
from infometric.model.batches import copy_to

T = TypeVar("T")


class Replicas:
    """The processes that train copies of one model. In a single process, its methods share nothing.

    Args:
        parameter: One of the trained parameters.
        group: The processes. By default those of the ``DistributedDataParallel`` that holds the parameter.
    """

    def __init__(self, parameter: Tensor, group: "dist.ProcessGroup | None") -> None:
        self._parameter = parameter
        self.given_group = group

    @cached_property
    def size(self) -> int:
        """The number of processes."""
        return 1 if self._group is None else self._group.size()

    def gather(self, value: T) -> list[T]:
        """Every rank's value, in the order of the ranks. Tensors from a group arrive on the CPU."""
        if self.size == 1:
            return [value]
        values: list[Any] = [None] * self.size
        dist.all_gather_object(values, copy_to(value, torch.device("cpu")), self._group)
        return values

    def mean(self, number: float) -> float:
        """The mean of a number over the ranks."""
        return sum(self.gather(number)) / self.size

    def run_on_one(self, function: Callable[[], T], turn: int = 0) -> T:
        """Run a function on the rank whose ``turn`` it is. All get its result, or else its error."""
        if self._group is None or self.size == 1:
            return function()

        source = turn % self.size
        outcome: list[Any] = [None]
        if self._group.rank() == source:
            try:
                outcome = [copy_to(function(), torch.device("cpu"))]
            except InfometricError as error:
                outcome = [error]
        dist.broadcast_object_list(outcome, dist.get_global_rank(self._group, source), self._group)
        if isinstance(outcome[0], InfometricError):
            raise outcome[0]
        return cast(T, outcome[0])

    def __getstate__(self) -> dict[str, Any]:
        return {"_parameter": self._parameter, "given_group": self.given_group}  # a copy looks for its own

    @cached_property
    def _group(self) -> "dist.ProcessGroup | None":
        if self.given_group is not None or not (dist.is_available() and dist.is_initialized()):
            return self.given_group

        # Lightning and accelerate wrap the model after the optimizer is built, and a model has no link to its
        # wrapper. So the first step looks for the wrapper among Python's objects.
        wrappers = [found for found in gc.get_objects() if issubclass(type(found), DistributedDataParallel)]
        for wrapper in wrappers:
            if any(parameter is self._parameter for parameter in wrapper.parameters()):
                return cast("dist.ProcessGroup", wrapper.process_group)
        return None

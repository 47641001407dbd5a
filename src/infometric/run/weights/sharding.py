"""Gather, on demand, the weights that FSDP2 has sharded among ranks.

FSDP's hooks need every rank to run the same layers in the same order. Here the ranks do not: they differ in
their numbers of batches, and in the backward passes and checks that each batch takes. So the hooks are
removed, and the ranks meet in *rounds* instead. In a round, one all-reduce pools what each rank requests, and
then all ranks take part in the collectives for all of it. Ranks that are in step request the same weights,
and lose nothing.

A *unit* is a module that ``fully_shard`` was applied to. Besides weights, a rank may request the reduction of
a running sum, for `sharded_diagonal`. Such a sum is stored divided by ``2**exponent`` (see ``core/sums.py``).
"""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from functools import wraps
from typing import Any, cast

import torch
import torch.distributed as dist
from torch import Tensor, nn

from infometric.core import compat
from infometric.core.errors import ModelError
from infometric.run.identity import digest
from infometric.run.ranks import RankError, Ranks, Status
from infometric.run.weights.placeholders import Placeholders, TensorSlot, replace_method, slots_of

_NOT_REQUESTED = -(2**30)  # below any value that a request carries

# Called on every rank. It gets the index of each sum to reduce, mapped to the largest requested exponent.
ReduceSums = Callable[[Mapping[int, int]], None]


def sharded_units(model: nn.Module) -> list[Any]:
    """The modules that ``fully_shard`` was applied to, the outer ones first."""
    return [module for module in model.modules() if compat.is_fsdp_unit(module)]


@dataclass
class _ShardedWeight:
    """One weight of the model.

    Attributes:
        dtensor: The sharded ``DTensor``.
        device: The device that its unit computes on.
        dtype: The dtype that its unit computes in.
        slots: Where the model holds it. A tied weight has several slots.
        units: The innermost FSDP unit around each of the slots.
    """

    dtensor: Any
    device: torch.device
    dtype: torch.dtype
    slots: list[TensorSlot] = field(default_factory=list)
    units: list[nn.Module] = field(default_factory=list)


class ShardedWeights(Ranks):
    """Takes over the gathering of weights from FSDP, until ``undo`` closes.

    Attributes:
        group: The process group of all the ranks that share the weights.
    """

    def __init__(self, undo: ExitStack, model: nn.Module) -> None:
        units = sharded_units(model)
        for unit in units:
            unit.reshard()  # a forward pass leaves the root's weights gathered

        self._weights = _find_weights(units)
        self.group = _process_group_of([weight.dtensor for weight in self._weights])
        super().__init__(self.group, compat.fsdp_settings(units[0]).device)
        self._sum_count = 0
        self._reduce_sums: ReduceSums = lambda exponents: None

        self._placeholders = Placeholders(undo, self._fetch)
        indices_by_unit = defaultdict(list)
        for weight in self._weights:
            index = self._placeholders.add(weight.slots, weight.device, weight.dtype)
            for unit in dict.fromkeys(weight.units):
                indices_by_unit[unit].append(index)

        for unit in units:
            compat.remove_fsdp_hooks(undo, unit)
            methods = {"forward": unit.forward} | compat.fsdp_forward_methods(unit)
            for name, method in methods.items():
                replace_method(undo, unit, name, _with_casts(method, compat.fsdp_settings(unit).policy))

            is_root = set(unit.modules()) >= set(units)
            if is_root:  # FSDP keeps the root's weights gathered too
                self._placeholders.load(indices_by_unit[unit])
            else:
                for name in methods:
                    self._placeholders.load_during_forward(unit, indices_by_unit[unit], name)

    def digest(self) -> str:
        """A digest of the weights' values. All ranks must call this together."""
        local_digest = digest([weight.dtensor.to_local() for weight in self._weights])
        return digest(self.gather(local_digest))

    def stored_weights(self) -> Iterator[tuple[Tensor, Tensor]]:
        """Each weight's placeholder and its values, one at a time. All ranks must call this together."""
        for weight in self._weights:
            yield weight.slots[0].tensor, self._gather_weight(weight)

    def register_sums(self, count: int, reduce_sums: ReduceSums) -> None:
        """Let the rounds carry requests to reduce any of ``count`` sums, which ``reduce_sums`` serves."""
        self._sum_count = count
        self._reduce_sums = reduce_sums

    def request_reduction(self, exponents: Mapping[int, int]) -> None:
        """Have all ranks reduce some registered sums. ``exponents`` maps each one's index to its exponent."""
        first_entry = len(self._weights)
        self._round(Status.WORKING, {first_entry + index: exponent for index, exponent in exponents.items()})

    def reduce_scatter(self, full: Tensor) -> Tensor:
        """This rank's shard of the sum over the ranks of a flat tensor, which must split evenly."""
        full = full.to(self._device)
        shard = full.new_empty(len(full) // self.size)
        with self._communicating():
            dist.reduce_scatter(shard, list(full.chunk(self.size)), group=self.group)
        return shard

    def all_gather(self, shard: Tensor) -> Tensor:
        """The concatenation of all the ranks' shards of a flat tensor."""
        full = torch.empty(self.size * len(shard), dtype=shard.dtype, device=self._device)
        with self._communicating():
            dist.all_gather(list(full.chunk(self.size)), shard.to(self._device), self.group)
        return full

    @contextmanager
    def working(self) -> Iterator[Callable[[], None]]:
        """The context for this rank's work. On exit, it serves the others' requests until all are done.

        A failure on one rank ends the run on all. The rounds carry the status, so the function that this
        yields for the heartbeat of `Ranks` does nothing.
        """
        try:
            yield lambda: None
        except Exception as error:
            with suppress(RankError):
                self._round(Status.FAILED, {}, f"{type(error).__name__}: {error}")
            raise

        group_status = Status.WORKING
        while group_status != Status.DONE:
            group_status, _ = self._round(Status.DONE, {})

    def _fetch(self, indices: Sequence[int]) -> list[Tensor]:
        _, gathered = self._round(Status.WORKING, dict.fromkeys(indices, 0))
        return [gathered[index] for index in indices]

    def _round(
        self, status: Status, requests: Mapping[int, int], local_failure: str | None = None
    ) -> tuple[Status, dict[int, Tensor]]:
        """Pool all ranks' requests, and serve them.

        Args:
            status: This rank's status.
            requests: The entries of the all-reduced message that this rank sets, by index. The first entries
                request the weights, with any value. The rest request the registered sums, with an exponent.
            local_failure: This rank's error message, if it has failed.

        Returns:
            The group's status, and the weights that this rank requested, by their index.
        """
        group_status, pooled = self._pool_requests(status, requests, local_failure)
        weight_count = len(self._weights)

        gathered = {}
        for index in range(weight_count):
            if pooled[index] != _NOT_REQUESTED:
                full = self._gather_weight(self._weights[index])
                if index in requests:
                    gathered[index] = full

        exponents = {
            index: exponent
            for index, exponent in enumerate(pooled[weight_count:])
            if exponent != _NOT_REQUESTED
        }
        if exponents:
            self._reduce_sums(exponents)
        return group_status, gathered

    def _pool_requests(
        self, status: Status, requests: Mapping[int, int], local_failure: str | None
    ) -> tuple[Status, list[int]]:
        """The maximum over the ranks of their status, and of each entry. Raises if any rank has failed."""
        if self._pending_error:  # a check may have caught the error the first time, and the others have left
            raise self._pending_error

        # The message has an entry for each weight and for each sum, and then the status.
        entry_count = len(self._weights) + self._sum_count
        message = torch.full((entry_count + 1,), _NOT_REQUESTED, dtype=torch.int32, device="cpu")
        message[[*requests, -1]] = message.new_tensor([*requests.values(), int(status)])
        try:
            with self._communicating(), torch.no_grad():
                message = message.to(self._device)
                dist.all_reduce(message, dist.ReduceOp.MAX, self.group)
                *pooled, group_status = message.tolist()
            if group_status == Status.FAILED:
                raise self._gather_failure(local_failure)
        except RankError as error:
            self._pending_error = error
            raise
        return Status(group_status), pooled

    def _gather_weight(self, weight: _ShardedWeight) -> Tensor:
        """All-gather a weight. Each shard is cast to the unit's dtype before it is sent."""
        sharded = weight.dtensor
        with self._communicating(), torch.no_grad():
            local = sharded.to_local().to(weight.device, weight.dtype)
            converted = type(sharded).from_local(
                local, sharded.device_mesh, sharded.placements, shape=sharded.shape, stride=sharded.stride()
            )
            full: Tensor = converted.full_tensor()
        return full.contiguous()


def _find_weights(units: Sequence[nn.Module]) -> list[_ShardedWeight]:
    """The sharded weights within some units, which must be listed with the outer ones first."""
    innermost_unit = {}
    for unit in units:
        for module in unit.modules():
            innermost_unit[module] = unit

    weights: dict[int, _ShardedWeight] = {}
    for module, unit in innermost_unit.items():
        for slot in slots_of(module):
            tensor = slot.tensor
            if not hasattr(tensor, "device_mesh"):  # FSDP was told to ignore it
                continue
            if id(tensor) not in weights:
                device, policy = compat.fsdp_settings(unit)
                is_cast = tensor.is_floating_point() and policy.param_dtype is not None
                dtype = policy.param_dtype if is_cast else tensor.dtype
                weights[id(tensor)] = _ShardedWeight(tensor, device, dtype)
            weights[id(tensor)].slots.append(slot)
            weights[id(tensor)].units.append(unit)
    return list(weights.values())


def _process_group_of(dtensors: Sequence[Any]) -> "dist.ProcessGroup":
    """The group of all the ranks that hold the weights. Only plain and hybrid sharding are supported."""
    meshes = {dtensor.device_mesh for dtensor in dtensors}
    mesh = next(iter(meshes))
    if len(meshes) == 1 and mesh.ndim == 1:
        return cast(dist.ProcessGroup, mesh.get_group())

    # Hybrid sharding (HSDP) replicates the weights along the mesh's first axis, and shards along its second.
    axis_names = " ".join(mesh.mesh_dim_names or ()).lower().split()
    is_replicated = all(dtensor.placements[0].is_replicate() for dtensor in dtensors)
    is_hybrid = mesh.ndim == 2 and is_replicated and "tp" not in axis_names
    if len(meshes) == 1 and is_hybrid and mesh.size() == dist.get_world_size():
        return cast(dist.ProcessGroup, dist.group.WORLD)

    raise ModelError(
        "The model is split over a mesh that is not FSDP's alone, as with tensor or expert parallelism.\n"
        "Shard it with fully_shard over one mesh."
    )


def _with_casts(method: Callable[..., Any], policy: Any) -> Callable[..., Any]:
    """A unit's forward method, with the casts that FSDP's hooks make for mixed precision."""
    input_dtype = policy.param_dtype if policy.cast_forward_inputs else None

    @wraps(method)
    def method_with_casts(*args: Any, **kwargs: Any) -> Any:
        args, kwargs = _cast_floats((args, kwargs), input_dtype)
        return _cast_floats(method(*args, **kwargs), policy.output_dtype)

    return method_with_casts


def _cast_floats(tree: Any, dtype: torch.dtype | None) -> Any:
    """Cast the floating-point tensors in nested containers. With None, leave them as they are."""
    if dtype is None:
        return tree
    return compat.map_pytree_tensors(
        lambda tensor: tensor.to(dtype) if tensor.is_floating_point() else tensor, tree
    )

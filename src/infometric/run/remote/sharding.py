"""Weights that FSDP2 has split among ranks.

Its own hooks need every rank to run the same layers in the same order. Our ranks do not: their batches differ
in number, and in the passes and checks that they take. So the ranks meet in rounds instead. In each, they
pool what they ask for, and all serve all of it. Ranks that are in step ask for the same, and lose nothing.
"""

import sys
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import wraps
from typing import Any, cast

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from infometric.core.attributes import set_temporarily
from infometric.core.errors import ModelError
from infometric.run.identity import digest
from infometric.run.ranks import RankError, Ranks, Status
from infometric.run.remote.stand_ins import Slot, StandIns, replace_forward, slots_of

_NOTHING = -(2**30)


def sharded_units(model: nn.Module) -> list[Any]:
    """The modules that ``fully_shard`` was applied to, the outer ones first."""
    kind = getattr(sys.modules.get("torch.distributed.fsdp"), "FSDPModule", ())
    return [module for module in model.modules() if isinstance(module, kind)]


class Shards(Ranks):
    """Takes over from FSDP the gathering of weights, among all the ranks that share them.

    Attributes:
        serve: Is told by all ranks, once any has called `offer`, the highest number offered at each place.
        places: How many places there are.
    """

    def __init__(self, undo: ExitStack, model: nn.Module) -> None:
        units = sharded_units(model)
        for unit in units:
            unit.reshard()  # a forward pass leaves the root's weights gathered
        self._weights: list[tuple[Any, torch.device, torch.dtype]] = []
        self._stand_ins, numbers = StandIns(undo, self._fetch), defaultdict(list)
        for weight, uses in _uses(units):
            state = uses[0][0]._get_fsdp_state()
            dtype = (weight.is_floating_point() and state._mp_policy.param_dtype) or weight.dtype
            self._weights.append((weight, state._device, dtype))
            number = self._stand_ins.add([slot for _, slot in uses], state._device, dtype)
            for unit in dict.fromkeys(unit for unit, _ in uses):
                numbers[unit].append(number)
        self.group = _group_of([weight for weight, _, _ in self._weights])
        super().__init__(self.group, units[0]._get_fsdp_state()._device)
        self.places = 0
        self.serve: Callable[[Mapping[int, int]], None] = lambda offers: None
        for unit in units:
            _replace_hooks(undo, unit)
            if set(unit.modules()) >= set(units):  # the root, whose weights FSDP keeps too
                self._stand_ins.load(numbers[unit])
            else:
                self._stand_ins.load_for(unit, numbers[unit])

    def digest(self) -> str:
        """A digest of the weights' values."""
        return digest(self.gather(digest([weight.to_local() for weight, _, _ in self._weights])))

    def offer(self, numbers: Mapping[int, int]) -> None:
        """Have `serve` called on all ranks."""
        self._round(Status.WORKING, {len(self._weights) + place: number for place, number in numbers.items()})

    def scatter(self, whole: Tensor) -> Tensor:
        """This rank's part of the sum over the ranks of a flat tensor, whose length their number divides."""
        whole = whole.to(self._device)
        part = whole.new_empty(len(whole) // self.size)
        with self._in_contact():
            dist.reduce_scatter(part, list(whole.chunk(self.size)), group=self.group)
        return part

    def join(self, part: Tensor) -> Tensor:
        """All ranks' parts, end to end."""
        whole = torch.empty(self.size * len(part), dtype=part.dtype, device=self._device)
        with self._in_contact():
            dist.all_gather(list(whole.chunk(self.size)), part.to(self._device), self.group)
        return whole

    @contextmanager
    def working(self) -> Iterator[Callable[[], None]]:
        """On leaving, serve the others until all are done. A failure on one rank ends the run on all."""
        try:
            yield lambda: None
        except Exception as error:
            with suppress(RankError):
                self._round(Status.FAILED, {}, f"{type(error).__name__}: {error}")
            raise
        while self._round(Status.DONE, {}) is not None:
            pass

    def _fetch(self, numbers: Sequence[int]) -> list[Tensor]:
        found = self._round(Status.WORKING, dict.fromkeys(numbers, 0))
        assert found is not None
        return [found[number] for number in numbers]

    def _round(
        self, status: Status, asked: Mapping[int, int], failure: str | None = None
    ) -> dict[int, Tensor] | None:
        """The weights that this rank asked for; None once all ranks are done."""
        if self._bad_news:  # a check may have passed over the error, and the others have left
            raise self._bad_news
        count = len(self._weights)
        wishes = torch.full((count + self.places + 1,), _NOTHING, dtype=torch.int32, device="cpu")
        wishes[[*asked, -1]] = wishes.new_tensor([*asked.values(), int(status)])
        try:
            with self._in_contact(), torch.no_grad():
                dist.all_reduce(wishes := wishes.to(self._device), dist.ReduceOp.MAX, self.group)
                *pooled, news = wishes.tolist()
            if news == Status.FAILED:
                raise self._failure(failure)
        except RankError as error:
            self._bad_news = error
            raise
        found: dict[int, Tensor] = {}
        for number in (number for number in range(count) if pooled[number] != _NOTHING):
            whole = self._gather_weight(number)
            found |= {number: whole} if number in asked else {}
        if offers := {place: own for place, own in enumerate(pooled[count:]) if own != _NOTHING}:
            self.serve(offers)
        return None if news == Status.DONE else found

    def _gather_weight(self, number: int) -> Tensor:
        weight, device, dtype = self._weights[number]
        with self._in_contact(), torch.no_grad():
            local, form = (
                weight.to_local().to(device, dtype),
                {"shape": weight.shape, "stride": weight.stride()},
            )
            whole: Tensor = (
                type(weight).from_local(local, weight.device_mesh, weight.placements, **form).full_tensor()
            )
        return whole.contiguous()


def _uses(units: Sequence[nn.Module]) -> list[tuple[Any, list[tuple[Any, Slot]]]]:
    """Each sharded weight, with its slots and the innermost unit that each is in."""
    unit_of = {module: unit for unit in units for module in unit.modules()}
    found: dict[int, tuple[Any, list[tuple[Any, Slot]]]] = {}
    for module, unit in unit_of.items():
        for slot, weight in slots_of(module):
            if hasattr(weight, "device_mesh"):
                found.setdefault(id(weight), (weight, []))[1].append((unit, slot))
    return list(found.values())


def _group_of(weights: Sequence[Any]) -> "dist.ProcessGroup":
    meshes = {weight.device_mesh for weight in weights}
    mesh, hybrid = next(iter(meshes)), all(weight.placements[0].is_replicate() for weight in weights)
    names = " ".join(mesh.mesh_dim_names or ()).lower().split()
    whole = mesh.ndim == 2 and hybrid and mesh.size() == dist.get_world_size() and "tp" not in names
    if len(meshes) > 1 or not (mesh.ndim == 1 or whole):
        raise ModelError(
            "The model is split over a mesh that is not FSDP's alone, as with tensor or expert parallelism.\n"
            "Shard it with fully_shard over one mesh."
        )
    return cast(dist.ProcessGroup, mesh.get_group() if mesh.ndim == 1 else dist.group.WORLD)


def _replace_hooks(undo: ExitStack, unit: Any) -> None:
    """Take FSDP's hooks off a unit, and keep what they do for mixed precision."""
    state = unit._get_fsdp_state()
    outer = state._pre_forward_hook_handle, state._post_forward_hook_handle
    keys = {handle.id for own in outer for handle in getattr(own, "handles", [own])}
    for table in ("_forward_pre_hooks", "_forward_hooks"):
        set_temporarily(
            undo,
            unit,
            table,
            OrderedDict(item for item in getattr(unit, table).items() if item[0] not in keys),
        )
    policy = state._mp_policy

    @wraps(forward := unit.forward)
    def casting(*args: Any, **kwargs: Any) -> Any:
        args, kwargs = _cast((args, kwargs), policy.param_dtype if policy.cast_forward_inputs else None)
        return _cast(forward(*args, **kwargs), policy.output_dtype)

    replace_forward(undo, unit, casting)


def _cast(tree: Any, dtype: torch.dtype | None) -> Any:
    if dtype is None:
        return tree
    return tree_map_only(
        Tensor, lambda tensor: tensor.to(dtype) if tensor.is_floating_point() else tensor, tree
    )

"""Load, on demand, the weights that accelerate has offloaded to the CPU or to disk."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import ExitStack
from functools import partial, wraps
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from infometric.core.attributes import set_temporarily
from infometric.core.compat import accelerate_hooks
from infometric.run.identity import digest
from infometric.run.weights.placeholders import Placeholders, TensorSlot, replace_method, slots_of


class OffloadedSlot(NamedTuple):
    """A parameter or buffer of one module, whose values are offloaded.

    Attributes:
        slot: The module and the name of the tensor.
        hooked_module: The module with the hook that loads it: the slot's module, or one that contains it.
        hook: That hook of accelerate's.
        key: The tensor's key in the hook's ``weights_map``.
    """

    slot: TensorSlot
    hooked_module: nn.Module
    hook: Any
    key: str

    def stored_values(self) -> Tensor:
        """Read the tensor's values from where they are offloaded."""
        values: Tensor = self.hook.weights_map[self.key]
        return values


class _WeightSource(NamedTuple):
    """Where to read a weight, and the device and dtype in which the model uses it."""

    origin: OffloadedSlot
    device: torch.device
    dtype: torch.dtype


class OffloadedWeights:
    """Takes over the loading of weights from accelerate's hooks, which go on moving the inputs.

    A module may call a child's hook itself, to use the child's weights without calling it, as Mamba's do. So
    weights are loaded when their hook is called, and stay until the innermost running module returns.

    Args:
        undo: Restores the model when it closes.
        model: The model.
        weights: The slots of each weight, from `offloaded_weights`.
    """

    def __init__(self, undo: ExitStack, model: nn.Module, weights: Sequence[Sequence[OffloadedSlot]]) -> None:
        self._sources: list[_WeightSource] = []
        self._placeholders = Placeholders(undo, self._fetch)
        self._running: list[ExitStack] = []  # one for each running module; closing it unloads its weights

        indices_by_hook = defaultdict(list)
        hooked_modules = set()
        for tied in weights:
            first = tied[0]
            source = _WeightSource(first, torch.device(first.hook.execution_device), first.slot.tensor.dtype)
            self._sources.append(source)
            index = self._placeholders.add(
                [offloaded.slot for offloaded in tied], source.device, source.dtype
            )
            for offloaded in tied:
                indices_by_hook[offloaded.hook].append(index)
                hooked_modules.add(offloaded.hooked_module)

        for hook, indices in indices_by_hook.items():
            set_temporarily(undo, hook, "offload", False)
            distinct_indices = list(dict.fromkeys(indices))
            hook.pre_forward = partial(self._pre_forward, distinct_indices, hook.pre_forward)
            undo.callback(delattr, hook, "pre_forward")

        for module in model.modules():
            if not hooked_modules.isdisjoint(module.modules()):
                replace_method(undo, module, "forward", self._unloading_on_return(module.forward))

    def digest(self) -> str:
        """A digest of the weights' values."""
        return digest([digest(source.origin.stored_values()) for source in self._sources])

    def stored_weights(self) -> Iterator[tuple[Tensor, Tensor]]:
        """Each weight's placeholder and its values, which are left where they are offloaded."""
        for source in self._sources:
            yield source.origin.slot.tensor, source.origin.stored_values()

    def _unloading_on_return(self, forward: Callable[..., Any]) -> Callable[..., Any]:
        """Wrap a forward function so that the weights that are loaded during it are unloaded afterwards."""

        @wraps(forward)
        def forward_then_unload(*args: Any, **kwargs: Any) -> Any:
            with ExitStack() as unload:
                self._running.append(unload)
                unload.callback(self._running.pop)
                return forward(*args, **kwargs)

        return forward_then_unload

    def _pre_forward(
        self, indices: Sequence[int], move_inputs: Callable[..., Any], /, *args: Any, **kwargs: Any
    ) -> Any:
        """The replacement for a hook's ``pre_forward``. It loads the weights, and then calls the original."""
        if self._running:
            self._running[-1].enter_context(self._placeholders.using(indices))
        else:
            self._placeholders.load(indices)
        return move_inputs(*args, **kwargs)

    def _fetch(self, indices: Sequence[int]) -> list[Tensor]:
        sources = [self._sources[index] for index in indices]
        return [
            origin.stored_values().detach().to(device, dtype).contiguous()
            for origin, device, dtype in sources
        ]


def offloaded_weights(model: nn.Module) -> list[list[OffloadedSlot]]:
    """The slots of each of a model's offloaded weights. A tied weight has several.

    Accelerate unties the weights when it first runs the model. So ties are also recognised by where the
    values are in memory, and by what a Hugging Face model declares.
    """
    slots = list(_offloaded_slots(model))
    if not slots:
        return []

    module_paths = {module: path for path, module in model.named_modules()}
    declared_originals = {}
    for module, path in module_paths.items():
        for copy, original in (vars(module).get("all_tied_weights_keys") or {}).items():
            declared_originals[_join(path, copy)] = _join(path, original)

    # Two slots hold the same weight if they have any of their identifiers in common.
    group_by_identifier: dict[Hashable, list[OffloadedSlot]] = {}
    for offloaded in slots:
        name = _join(module_paths[offloaded.slot.module], offloaded.slot.name)
        identifiers: list[Hashable] = [id(offloaded.slot.tensor), declared_originals.get(name, name)]
        if location := _memory_location(offloaded):
            identifiers.append(location)

        known_groups = [group_by_identifier[key] for key in identifiers if key in group_by_identifier]
        group = known_groups[0] if known_groups else []
        group.append(offloaded)
        group_by_identifier |= dict.fromkeys(identifiers, group)

    distinct_groups = {id(group): group for group in group_by_identifier.values()}
    return list(distinct_groups.values())


def _offloaded_slots(model: nn.Module) -> Iterator[OffloadedSlot]:
    """Every slot that an offloading hook loads. Hooks with quantised weights are left to accelerate."""
    for module in model.modules():
        for hook in accelerate_hooks(module):
            if not getattr(hook, "offload", False):
                continue
            slots = list(_slots_of_hook(module, hook))
            if all(type(offloaded.slot.tensor) in (Tensor, nn.Parameter) for offloaded in slots):
                yield from slots


def _slots_of_hook(hooked_module: nn.Module, hook: Any) -> Iterator[OffloadedSlot]:
    modules = hooked_module.named_modules() if hook.place_submodules else [("", hooked_module)]
    for path, module in modules:
        for slot in slots_of(module, buffers=True):
            if slot.tensor.is_meta:
                yield OffloadedSlot(slot, hooked_module, hook, _join(path, slot.name))


def _memory_location(offloaded: OffloadedSlot) -> Hashable | None:
    """The address, shape and strides of a weight's values on the CPU; None if they are on disk or empty."""
    weights_map = offloaded.hook.weights_map
    key = offloaded.key
    while hasattr(weights_map, "prefix"):  # accelerate's PrefixedDataset
        key = weights_map.prefix + key
        weights_map = weights_map.dataset

    in_memory = weights_map if isinstance(weights_map, dict) else getattr(weights_map, "state_dict", {})
    values = in_memory.get(key)
    if values is None or not values.numel():
        return None
    return values.data_ptr(), values.shape, values.stride()


def _join(module_path: str, name: str) -> str:
    return f"{module_path}.{name}".lstrip(".")

"""Weights that accelerate keeps on the CPU or on disk."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import ExitStack
from functools import partial, wraps
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from infometric.core.attributes import set_temporarily
from infometric.run.identity import digest
from infometric.run.remote.stand_ins import Slot, StandIns, replace_forward, slots_of


class _Use(NamedTuple):
    """A slot whose values a hook on ``unit`` has under ``key``."""

    slot: Slot
    unit: nn.Module
    hook: Any
    key: str

    @property
    def tensor(self) -> Tensor:
        found: Tensor = self.slot.table[self.slot.name]
        return found


class Offloaded:
    """Takes over from accelerate's hooks the loading of weights. They go on moving inputs.

    A module may fire a child's hook itself, to use its weights without calling it, as Mamba's do. So weights
    are loaded when their hook fires, and stay until the innermost module that is running returns.
    """

    def __init__(self, undo: ExitStack, model: nn.Module) -> None:
        self._sources: list[tuple[_Use, torch.device, torch.dtype]] = []
        self._stand_ins, self._running = StandIns(undo, self._fetch), list[ExitStack]()
        numbers, units = defaultdict(list), set[nn.Module]()
        for uses in _tied(model):
            source = uses[0], torch.device(uses[0].hook.execution_device), uses[0].tensor.dtype
            self._sources.append(source)
            number = self._stand_ins.add([use.slot for use in uses], *source[1:])
            for use in uses:
                numbers[use.hook].append(number)
                units.add(use.unit)
                set_temporarily(undo, use.hook, "offload", False)
        for hook, own in numbers.items():
            hook.pre_forward = partial(self._fire, list(dict.fromkeys(own)), hook.pre_forward)
            undo.callback(delattr, hook, "pre_forward")
        for module in model.modules() if units else ():
            if not units.isdisjoint(module.modules()):
                replace_forward(undo, module, self._tracked(module.forward))

    def __bool__(self) -> bool:
        return bool(self._sources)

    def digest(self) -> str:
        """A digest of the weights' values."""
        return digest([digest(use.hook.weights_map[use.key]) for use, _, _ in self._sources])

    def _tracked(self, forward: Callable[..., Any]) -> Callable[..., Any]:
        @wraps(forward)
        def tracked(*args: Any, **kwargs: Any) -> Any:
            with ExitStack() as loaded:
                self._running.append(loaded)
                loaded.callback(self._running.pop)
                return forward(*args, **kwargs)

        return tracked

    def _fire(self, numbers: Sequence[int], move: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if self._running:
            self._running[-1].enter_context(self._stand_ins.using(numbers))
        else:
            self._stand_ins.load(numbers)
        return move(*args, **kwargs)

    def _fetch(self, numbers: Sequence[int]) -> list[Tensor]:
        sources = (self._sources[number] for number in numbers)
        return [use.hook.weights_map[use.key].detach().to(*place).contiguous() for use, *place in sources]


def _uses(model: nn.Module) -> Iterator[_Use]:
    for unit in model.modules():
        outer = vars(unit).get("_hf_hook")
        for hook in getattr(outer, "hooks", [outer]):
            if getattr(hook, "offload", False):
                modules = unit.named_modules() if hook.place_submodules else [("", unit)]
                uses = [
                    _Use(slot, unit, hook, f"{prefix}.{slot.name}".lstrip("."))
                    for prefix, module in modules
                    for slot, tensor in slots_of(module, buffers=True)
                    if tensor.is_meta
                ]
                if all(type(use.tensor) in (Tensor, nn.Parameter) for use in uses):  # not quantised
                    yield from uses


def _tied(model: nn.Module) -> list[list[_Use]]:
    """The uses of each weight.

    Accelerate unties a model's weights when it first runs it. What is left to go by is their place in
    memory, and what a Hugging Face model says of itself.
    """
    if not (uses := list(_uses(model))):
        return []
    paths = {module: path for path, module in model.named_modules()}
    declared = {
        f"{path}.{copy}".lstrip("."): f"{path}.{original}".lstrip(".")
        for module, path in paths.items()
        for copy, original in (vars(module).get("all_tied_weights_keys") or {}).items()
    }
    groups: dict[Hashable, list[_Use]] = {}
    for use in uses:
        name = f"{paths[use.slot.module]}.{use.slot.name}".lstrip(".")
        signs = [id(use.tensor), declared.get(name, name), *_in_memory(use)]
        group = next((groups[sign] for sign in signs if sign in groups), [])
        group.append(use)
        groups |= dict.fromkeys(signs, group)
    return list({id(group): group for group in groups.values()}.values())


def _in_memory(use: _Use) -> list[Hashable]:
    """The place of a weight's values, unless they are on disk."""
    weights, key = use.hook.weights_map, use.key
    while hasattr(weights, "prefix"):
        weights, key = weights.dataset, weights.prefix + key
    values = (weights if isinstance(weights, dict) else getattr(weights, "state_dict", {})).get(key)
    return (
        [] if values is None or not values.numel() else [(values.data_ptr(), values.shape, values.stride())]
    )

"""Which parameters a metric covers, and where each lies in a flat vector."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from difflib import get_close_matches
from fnmatch import fnmatchcase
from functools import cached_property
from itertools import accumulate
from typing import Self

import torch
from torch import Tensor, nn

from infometric.core.errors import ArgumentError, ModelError, ShapeError
from infometric.core.numerics import accumulation_dtype, cast
from infometric.core.wording import Phrase


@dataclass(frozen=True)
class Layout:
    """Parameter names and shapes, in the order of ``model.named_parameters()``.

    Attributes:
        shapes: The shape of each parameter.
        dtype: The type that sums over these parameters are kept in.
        device: Where a result over them is kept.
        homes: Where each one's sums grow, by default with the parameter.
    """

    shapes: dict[str, torch.Size]
    dtype: torch.dtype
    device: torch.device
    homes: Mapping[str, torch.device] = field(default_factory=dict, compare=False, repr=False)

    @classmethod
    def of(cls, tensors: Mapping[str, Tensor]) -> Self:
        """The layout of a non-empty mapping of tensors."""
        dtype = max(
            (accumulation_dtype(tensor.dtype) for tensor in tensors.values()),
            key=lambda dtype: dtype.itemsize,
        )
        shapes = {name: tensor.shape for name, tensor in tensors.items()}
        homes = {name: tensor.device for name, tensor in tensors.items()}
        return cls(shapes, dtype, next(iter(homes.values())), homes)

    @cached_property
    def spans(self) -> dict[str, slice]:
        """Each parameter's place in a flat vector."""
        ends = [0, *accumulate(shape.numel() for shape in self.shapes.values())]
        return {name: slice(ends[i], ends[i + 1]) for i, name in enumerate(self.shapes)}

    @property
    def size(self) -> int:
        """The length of a flat vector."""
        return sum(shape.numel() for shape in self.shapes.values())

    def flatten(self, tensors: Mapping[str, Tensor]) -> Tensor:
        """One flat vector from a tensor per parameter."""
        return torch.cat([tensors[name].reshape(-1) for name in self.shapes])

    def unflatten(self, flat: Tensor) -> dict[str, Tensor]:
        """A view per parameter into flat vectors ``(..., size)``."""
        # One split, since the backward pass of each separate slice would fill a whole vector.
        parts = flat.split([shape.numel() for shape in self.shapes.values()], -1)
        return {
            name: part.reshape(flat.shape[:-1] + shape)
            for (name, shape), part in zip(self.shapes.items(), parts, strict=True)
        }

    def only(self, names: Iterable[str]) -> Self:
        """The layout of some of the parameters, in the order given."""
        return replace(self, shapes={name: self.shapes[name] for name in names})

    def home(self, name: str) -> torch.device:
        """The device for a parameter's sums."""
        return self.homes.get(name, self.device)

    def by_module(self) -> dict[str, list[str]]:
        """The names of each module's own parameters."""
        modules: dict[str, list[str]] = {}
        for name in self.shapes:
            modules.setdefault(name.rpartition(".")[0], []).append(name)
        return modules

    def cast(self, tensor: Tensor) -> Tensor:
        """The tensor in this type and on this device."""
        return cast(tensor, self.device, self.dtype)

    def pick(self, tensors: Mapping[str, object], what: str, *, others: bool = False) -> dict[str, Tensor]:
        """These parameters' entries of a mapping, after `check`."""
        given = {name: value for name, value in tensors.items() if name in self.shapes or not others}
        found = {name: value for name, value in given.items() if isinstance(value, Tensor)}
        if strays := [name for name in given if name not in found]:
            raise ShapeError(
                f"{what} has a {type(given[strays[0]]).__name__} for {strays[0]!r}.\n"
                "Give a tensor of the parameter's shape: zeros, where there is no gradient."
            )
        self.check({name: tensor.shape for name, tensor in found.items()}, what)
        return {name: found[name] for name in self.shapes}

    def check(self, shapes: Mapping[str, torch.Size], what: str) -> None:
        """Refuse other names or shapes than these, and say which. ``what`` is the subject of the message."""
        faults = {
            "lacks": [repr(name) for name in self.shapes if name not in shapes],
            "has the unknown": [repr(name) for name in shapes if name not in self.shapes],
            "has": [
                f"{name!r} of shape {tuple(shapes[name])} instead of {tuple(shape)}"
                for name, shape in self.shapes.items()
                if shapes.get(name, shape) != shape
            ],
        }
        if found := [f"{verb} {abridge(items)}" for verb, items in faults.items() if items]:
            raise ShapeError(
                f"{what} does not fit the metric: it {'; it '.join(found)}.\n"
                "Use the same model and the same params=... for both; info.layout.shapes lists the metric's."
            )


def as_device(device: torch.device | str) -> torch.device:
    """A device that can be used, with its index."""
    try:
        return torch.empty(0, device=device).device
    except (RuntimeError, TypeError, AssertionError) as error:  # the last from a torch without CUDA
        raise ArgumentError(
            f'There is no device {device!r} here.\nGive one such as "cpu", or "cuda" where it is available.'
        ) from error


def abridge(items: Sequence[str], most: int = 6) -> str:
    """Write a list that may be long.

    >>> abridge(["a", "b", "c"], most=2)
    'a, b and 1 more'
    """
    return ", ".join(items[:most]) + (f" and {len(items) - most} more" if len(items) > most else "")


def select_parameters(model: nn.Module, patterns: str | Iterable[str] | None) -> dict[str, nn.Parameter]:
    """The parameters that match names or glob patterns; by default, all that require a gradient.

    A tied weight matches under any of its names, and is listed under the one ``named_parameters()`` gives.
    """
    if patterns is None:
        chosen = {id(parameter) for parameter in model.parameters() if parameter.requires_grad}
    else:
        aliases = dict(model.named_parameters(remove_duplicate=False))
        listed = patterns if isinstance(patterns, Iterable) and not isinstance(patterns, str) else [patterns]
        chosen = {id(aliases[name]) for pattern in listed for name in matches(pattern, aliases)}
    selected = {name: parameter for name, parameter in model.named_parameters() if id(parameter) in chosen}
    if not selected:
        raise ArgumentError(
            "No parameter is selected: the model has none that requires a gradient, or params is empty.",
            remedy=Phrase("Name some, frozen or not, as in {params}.", params=("*",)),
        )
    for name, parameter in selected.items():
        if nn.parameter.is_lazy(parameter) or (parameter.is_meta and not _is_offloaded(model)):
            raise ModelError(f"{name} has no values yet.\nLoad the weights, or run the model once.")
        if parameter.is_meta or hasattr(parameter, "device_mesh"):
            raise ModelError(
                f"{name} is offloaded, or split among ranks.\nOnly im.fisher and im.energetic take such a "
                "model, from accelerate without quantisation or from fully_shard. Otherwise load it whole."
            )
        if not parameter.is_floating_point():
            raise ModelError(
                f"{name} has the type {parameter.dtype}, and only real parameters have a Fisher information.",
                remedy=Phrase("Leave it out with {params}."),
            )
    for name, parameter in model.named_parameters():
        needed = name in selected or parameter.requires_grad
        if needed and not nn.parameter.is_lazy(parameter) and parameter.is_inference():
            raise ModelError(
                f"{name} was made under torch.inference_mode(), so autograd cannot use it.\n"
                "Build or load the model outside that mode, or pass copy.deepcopy(model) from outside it."
            )
    return selected


def _is_offloaded(model: nn.Module) -> bool:
    return any("_hf_hook" in vars(module) for module in model.modules())


def matches(pattern: object, names: Iterable[str]) -> list[str]:
    """The names that a name or glob pattern stands for, which must be some."""
    if not isinstance(pattern, str):
        raise ArgumentError(
            f"params holds a {type(pattern).__name__}.\nGive names or glob patterns, as in params=['fc.*']."
        )
    found = [name for name in names if name == pattern or fnmatchcase(name, pattern)]
    if not found:
        nearest = ", ".join(map(repr, get_close_matches(pattern, list(names), cutoff=0)))
        raise ArgumentError(f"The pattern {pattern!r} matches no parameter.\nThe nearest names: {nearest}.")
    return found

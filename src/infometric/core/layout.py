"""Select the parameters that a metric (an information matrix) covers, and map them to one flat vector."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from difflib import get_close_matches
from fnmatch import fnmatchcase
from functools import cached_property
from typing import Self

import torch
from torch import Tensor, nn

from infometric.core.compat import accelerate_hooks
from infometric.core.errors import ArgumentError, ModelError, ShapeError
from infometric.core.numerics import accumulation_dtype, cast
from infometric.core.wording import Phrase


@dataclass(frozen=True)
class Layout:
    """Parameter names and shapes, in the order of ``model.named_parameters()``.

    Attributes:
        shapes: The shape of each parameter.
        dtype: The dtype that sums over these parameters are kept in.
        device: The device of a finished result.
        sum_devices: The device on which each parameter's sums are accumulated, by default the parameter's.
    """

    shapes: dict[str, torch.Size]
    dtype: torch.dtype
    device: torch.device
    sum_devices: Mapping[str, torch.device] = field(default_factory=dict, compare=False, repr=False)

    @classmethod
    def of(cls, tensors: Mapping[str, Tensor]) -> Self:
        """The layout of a non-empty mapping of tensors."""
        dtypes = [accumulation_dtype(tensor.dtype) for tensor in tensors.values()]
        widest_dtype = max(dtypes, key=lambda dtype: dtype.itemsize)
        shapes = {name: tensor.shape for name, tensor in tensors.items()}
        devices = {name: tensor.device for name, tensor in tensors.items()}
        first_device = next(iter(devices.values()))
        return cls(shapes, widest_dtype, first_device, devices)

    @cached_property
    def spans(self) -> dict[str, slice]:
        """Each parameter's slice of a flat vector."""
        spans = {}
        start = 0
        for name, shape in self.shapes.items():
            spans[name] = slice(start, start + shape.numel())
            start += shape.numel()
        return spans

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
        pieces = flat.split([shape.numel() for shape in self.shapes.values()], -1)
        return {
            name: piece.reshape(flat.shape[:-1] + shape)
            for (name, shape), piece in zip(self.shapes.items(), pieces, strict=True)
        }

    def only(self, names: Iterable[str]) -> Self:
        """The layout of some of the parameters, in the order given."""
        return replace(self, shapes={name: self.shapes[name] for name in names})

    def sum_device(self, name: str) -> torch.device:
        """The device for a parameter's sums."""
        return self.sum_devices.get(name, self.device)

    def by_module(self) -> dict[str, list[str]]:
        """The names of the parameters, grouped by the module that directly holds them."""
        modules: dict[str, list[str]] = {}
        for name in self.shapes:
            modules.setdefault(name.rpartition(".")[0], []).append(name)
        return modules

    def cast(self, tensor: Tensor) -> Tensor:
        """The tensor in the layout's dtype and on its device."""
        return cast(tensor, self.device, self.dtype)

    def pick(self, tensors: Mapping[str, object], what: str, *, others: bool = False) -> dict[str, Tensor]:
        """Take a tensor for each parameter out of a mapping, in the layout's order, and `check` them.

        Args:
            tensors: The user's mapping from names to tensors.
            what: The mapping's description, as the subject of an error message.
            others: Whether names outside the layout are ignored. By default they are an error.
        """
        picked = {}
        for name, value in tensors.items():
            if others and name not in self.shapes:
                continue
            if not isinstance(value, Tensor):
                raise ShapeError(
                    f"{what} has a {type(value).__name__} for {name!r}.\n"
                    "Give a tensor of the parameter's shape: zeros, where there is no gradient."
                )
            picked[name] = value

        self.check({name: tensor.shape for name, tensor in picked.items()}, what)
        return {name: picked[name] for name in self.shapes}

    def check(self, shapes: Mapping[str, torch.Size], what: str) -> None:
        """Raise an error that lists the names and shapes that differ. ``what`` is its subject."""
        faults = {
            "lacks": [repr(name) for name in self.shapes if name not in shapes],
            "has the unknown": [repr(name) for name in shapes if name not in self.shapes],
            "has": [
                f"{name!r} of shape {tuple(shapes[name])} instead of {tuple(shape)}"
                for name, shape in self.shapes.items()
                if shapes.get(name, shape) != shape
            ],
        }
        complaints = [f"{verb} {abridge(items)}" for verb, items in faults.items() if items]
        if complaints:
            raise ShapeError(
                f"{what} does not fit the metric: it {'; it '.join(complaints)}.\n"
                "Use the same model and the same params=... for both; info.layout.shapes lists the metric's."
            )


def as_device(device: torch.device | str) -> torch.device:
    """Check that a device exists here, and return it with its index."""
    try:
        return torch.empty(0, device=device).device
    except (RuntimeError, TypeError, AssertionError) as error:  # the last from a torch without CUDA
        raise ArgumentError(
            f'There is no device {device!r} here.\nGive one such as "cpu", or "cuda" where it is available.'
        ) from error


def abridge(items: Sequence[str], most: int = 6) -> str:
    """Join the first few items with commas, and count the rest.

    >>> abridge(["a", "b", "c"], most=2)
    'a, b and 1 more'
    """
    listed = ", ".join(items[:most])
    if len(items) <= most:
        return listed
    return f"{listed} and {len(items) - most} more"


def select_parameters(model: nn.Module, patterns: str | Iterable[str] | None) -> dict[str, nn.Parameter]:
    """The parameters that match names or glob patterns; by default, all that require a gradient.

    A tied weight matches under any of its names, and is listed under the one ``named_parameters()`` gives.
    """
    ids = _matching_ids(model, patterns)
    selected = {name: parameter for name, parameter in model.named_parameters() if id(parameter) in ids}
    if not selected:
        raise ArgumentError(
            "No parameter is selected: the model has none that requires a gradient, or params is empty.",
            remedy=Phrase("Name some, frozen or not, as in {params}.", params=("*",)),
        )

    for name, parameter in selected.items():
        _check_selectable(model, name, parameter)
    for name, parameter in model.named_parameters():
        needs_autograd = name in selected or parameter.requires_grad
        if needs_autograd and not nn.parameter.is_lazy(parameter) and parameter.is_inference():
            raise ModelError(
                f"{name} was made under torch.inference_mode(), so autograd cannot use it.\n"
                "Build or load the model outside that mode, or pass copy.deepcopy(model) from outside it."
            )
    return selected


def _matching_ids(model: nn.Module, patterns: str | Iterable[str] | None) -> set[int]:
    """The ids of the parameters that `select_parameters` selects."""
    if patterns is None:
        return {id(parameter) for parameter in model.parameters() if parameter.requires_grad}
    if isinstance(patterns, str) or not isinstance(patterns, Iterable):
        patterns = [patterns]

    by_any_name = dict(model.named_parameters(remove_duplicate=False))
    ids: set[int] = set()
    for pattern in patterns:
        ids.update(id(by_any_name[name]) for name in matching_names(pattern, by_any_name))
    return ids


def _check_selectable(model: nn.Module, name: str, parameter: Tensor) -> None:
    """Raise an error unless a parameter has real values, all of them in this process's memory."""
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


def _is_offloaded(model: nn.Module) -> bool:
    return any(accelerate_hooks(module) for module in model.modules())


def matching_names(pattern: object, names: Iterable[str]) -> list[str]:
    """The names that match a name or a glob pattern. It is an error if none does."""
    if not isinstance(pattern, str):
        raise ArgumentError(
            f"params holds a {type(pattern).__name__}.\nGive names or glob patterns, as in params=['fc.*']."
        )

    matching = [name for name in names if name == pattern or fnmatchcase(name, pattern)]
    if not matching:
        nearest = ", ".join(map(repr, get_close_matches(pattern, list(names), cutoff=0)))
        raise ArgumentError(f"The pattern {pattern!r} matches no parameter.\nThe nearest names: {nearest}.")
    return matching

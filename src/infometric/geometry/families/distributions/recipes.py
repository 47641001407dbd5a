"""Take a batch of distributions apart into one row of numbers for each, and build it again from any rows.

Torch's classes are built by their constructors, from parameters that are free of each other. Other
classes, and all transforms, are copied with their tensors replaced.
"""

import inspect
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache, cached_property
from typing import Any

import torch
from torch import Tensor
from torch import distributions as td
from torch.distributions.transforms import _InverseTransform

from infometric.core.errors import ModelError
from infometric.core.numerics import to_float64, upcast
from infometric.geometry.families.distributions.formulas import GeneralizedPareto

_SPARE = {"self", "validate_args", "probs", "covariance_matrix", "precision_matrix", "lims"}
_ATTRIBUTES = {"base_distribution": "base_dist"}
_READ_AS: dict[type, type] = {
    td.GeneralizedPareto: GeneralizedPareto,
    td.LowRankMultivariateNormal: td.MultivariateNormal,
} | dict.fromkeys(
    (td.InverseGamma, td.LogisticNormal, td.LogNormal, td.RelaxedBernoulli, td.RelaxedOneHotCategorical),
    td.TransformedDistribution,
)
_AFRESH = {"_validate_args": False, "_cache_size": 0, "_cached_x_y": (None, None)}

Shared = set[tuple[type, Any, torch.Size]]  # tensors by their owner's class, their name and their shape


@dataclass(frozen=True)
class Recipe:
    """How to build a tensor, distribution, transform or list from rows of numbers.

    Attributes:
        kind: Its class.
        inner: Its axes after those of the rows. Each index there is a *copy*, with its own run of numbers.
        parts: What is built from a copy's numbers, in their order, by argument or attribute.
        constants: Its other arguments or attributes.
        copied: Whether those are attributes.
    """

    kind: type
    inner: torch.Size = field(default_factory=torch.Size)
    parts: Mapping[Any, "Recipe"] = field(default_factory=dict)
    constants: Mapping[Any, Any] = field(default_factory=dict)
    copied: bool = False

    @cached_property
    def each(self) -> int:
        """The numbers of one copy."""
        return 1 if self.kind is Tensor else sum(part.width for part in self.parts.values())

    @property
    def width(self) -> int:
        return self.inner.numel() * self.each

    def build(self, rows: Tensor, validate: bool = False) -> Any:
        """The thing itself, from ``(..., width)``."""
        rows = rows.reshape(*rows.shape[:-1], *self.inner, self.each)
        if self.kind is Tensor:
            return rows[..., 0].to(self.constants.get("dtype", rows.dtype))
        pieces = zip(
            self.parts.items(), rows.split([p.width for p in self.parts.values()] or 1, -1), strict=False
        )
        found = {**self.constants, **{name: part.build(piece, validate) for (name, part), piece in pieces}}
        if self.kind is list:
            return [found[index] for index in range(len(found))]
        if not self.copied:
            if "scale_tril" in found:
                found["scale_tril"] = found["scale_tril"].tril()
            if self.kind is td.Multinomial:  # which takes one integer for all rows
                found["total_count"] = int(found["total_count"].detach().max()) if rows.numel() else 1
            return self.kind(**found, validate_args=validate)
        thing: Any = object.__new__(self.kind)
        vars(thing).update(found, _batch_shape=rows.shape[:-1])
        return thing

    def within(self) -> Iterator["Recipe"]:
        """This recipe and all that are in it."""
        yield self
        for part in self.parts.values():
            yield from part.within()


@dataclass(frozen=True)
class Packed:
    """A recipe with its ``rows``, and for each of their numbers whether it is ``live``: not a constant."""

    recipe: Recipe
    rows: Tensor
    live: Tensor


def take_apart(distribution: td.Distribution, shared: Shared) -> Packed:
    """The rows have the shape ``(*batch_shape, width)``, and stay attached to the autograd graph.

    ``shared`` remembers the tensors that are common to all examples, such as the edges of bins, so that a
    batch with as many examples as there are edges is read like any other.
    """
    return _distribution(distribution, distribution.batch_shape, shared)


def unreadable(thing: object, cause: str) -> ModelError:
    """The error for a distribution that cannot be built again."""
    return ModelError(
        f"A {type(thing).__name__} cannot be rebuilt one position at a time: {cause}.\nKeep what it depends "
        "on in tensors that broadcast against its batch_shape, not in a module or a closure. Give one that "
        "all examples share a first axis of size 1, and index it from the end. Or use im.from_scores."
    )


def _distribution(thing: td.Distribution, places: torch.Size, shared: Shared) -> Packed:
    if thing.batch_shape[: len(places)] != places:
        thing = thing.expand(places)
    own: type = type(thing)
    shape, kind = thing.batch_shape, _torch_class(own)
    if kind:
        values = {name: getattr(thing, _ATTRIBUTES.get(name, name)) for name in _arguments(kind)}
    else:
        values = _attributes(thing)
    if kind is td.Multinomial:  # in the rows, as batches with different numbers of trials may be joined
        values["total_count"] = upcast(values["logits"]).new_tensor(values["total_count"])
    constraints: Mapping[str, Any] = {}
    with suppress(NotImplementedError):
        constraints = thing.arg_constraints

    def one(name: str, value: Any) -> Packed | None:
        if not isinstance(value, Tensor):
            return _other(value, shape, len(shape) + len(thing.event_shape), shared)
        if name == "temperature" and thing.event_shape and not value.ndim:  # which torch cannot batch
            return None
        axes = 2 if name == "scale_tril" else getattr(constraints.get(name), "event_dim", 0)
        packed, key = _tensor(value, shape, len(shape) + axes), (type(thing), name, value.shape)
        if not kind and (packed is None or key in shared):
            shared.add(key)
            return _tensor(value[(None,) * len(shape)], shape, 0) if value.requires_grad else None
        if packed and name == "scale_tril":
            packed.live.view(value.shape[-2:]).tril_()
        return packed

    found = {name: one(name, value) for name, value in values.items()}
    return _gather(thing, kind or type(thing), values, found, shape, len(places), copied=not kind)


def _other(value: Any, places: torch.Size, ndim: int, shared: Shared) -> Packed | None:
    """What a distribution or transform holds, whose outcomes have ``ndim`` axes. None for a constant."""
    if isinstance(value, td.Distribution):
        return _distribution(value, places, shared)
    if isinstance(value, Tensor):
        return _tensor(value, places, ndim)
    kind: type
    values: dict[Any, Any]
    if isinstance(value, td.Transform):
        kind, values = type(value), _attributes(value)
    elif type(value) in (list, tuple) and any(
        isinstance(v, Tensor | td.Distribution | td.Transform) for v in value
    ):
        kind, values = list, dict(enumerate(value))
    else:
        return None
    found = {name: _other(part, places, ndim, shared) for name, part in values.items()}
    return _gather(value, kind, values, found, places, len(places), copied=kind is not list)


def _tensor(value: Tensor, places: torch.Size, ndim: int) -> Packed | None:
    """A tensor that broadcasts against ``ndim`` axes, of which ``places`` are the first."""
    value = value[(None,) * max(ndim - value.ndim, 0)]
    if any(own not in (1, size) for own, size in zip(value.shape, places, strict=False)):
        return None
    inner = value.shape[len(places) :]
    recipe = Recipe(Tensor, inner, constants={} if value.is_floating_point() else {"dtype": value.dtype})
    rows = upcast(value).expand((*places, *inner)).reshape(*places, inner.numel())
    return Packed(recipe, rows, torch.full((inner.numel(),), value.requires_grad, device="cpu"))


def _gather(
    thing: object,
    kind: type,
    values: Mapping[Any, Any],
    found: Mapping[Any, Packed | None],
    shape: torch.Size,
    split: int,
    copied: bool,
) -> Packed:
    """Join parts whose rows have the leading axes ``shape``. Those from ``split`` on become copies."""
    parts = {name: packed for name, packed in found.items() if packed}
    constants = {name: _constant(thing, name, value) for name, value in values.items() if name not in parts}
    recipe = Recipe(kind, shape[split:], {name: p.recipe for name, p in parts.items()}, constants, copied)
    filled = [packed for packed in parts.values() if packed.recipe.width]
    if not filled:
        empty = torch.zeros(*shape[:split], 0, device="cpu")
        return Packed(recipe, empty, torch.zeros(0, dtype=torch.bool, device="cpu"))
    device = min((packed.rows.device for packed in filled), key=lambda device: device.type == "cpu")
    rows = torch.cat([packed.rows.to(device) for packed in filled], -1).flatten(split)
    return Packed(recipe, rows, torch.cat([packed.live for packed in filled]).repeat(recipe.inner.numel()))


def _constant(thing: object, name: Any, value: Any) -> Any:
    if not isinstance(value, Tensor):
        return value
    if value.requires_grad:
        raise unreadable(thing, f"its {name} is learnt, but has no entry for each example")
    return to_float64(value) if value.is_floating_point() else value


def _attributes(thing: object) -> dict[str, Any]:
    """Without caches: a transform may remember its inverse and its last call."""
    return vars(thing) | _AFRESH | ({} if isinstance(thing, _InverseTransform) else {"_inv": None})


@cache
def _torch_class(own: type) -> type | None:
    """Torch's class that a distribution behaves as, if there is one."""
    base = next(cls for cls in own.__mro__ if cls.__module__.startswith("torch.distributions."))
    same = all(getattr(own, name) is getattr(base, name) for name in ("log_prob", "sample", "rsample"))
    return _READ_AS.get(base, base) if same and base not in (td.Distribution, td.ExponentialFamily) else None


@cache
def _arguments(kind: type) -> list[str]:
    return [name for name in inspect.signature(kind).parameters if name not in _SPARE]

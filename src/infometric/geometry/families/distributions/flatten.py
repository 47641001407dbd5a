"""Flatten a batch of distributions into one row of parameters for each, and a spec to build them again.

`ConstructorSpec` and its module explain the layout of a row, the *copies* within it, and *cloned* objects.
"""

import inspect
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch import distributions as td

from infometric.core import compat
from infometric.core.errors import ModelError
from infometric.core.numerics import to_float64, upcast
from infometric.geometry.families.distributions.closed_forms import GeneralizedPareto
from infometric.geometry.families.distributions.spec import ConstructorSpec

# Constructor arguments that are not parameters, or are alternatives to `logits` and `scale_tril`.
_SKIPPED_ARGUMENTS = {"self", "validate_args", "probs", "covariance_matrix", "precision_matrix", "lims"}

# Constructor arguments that torch stores under another name.
_ATTRIBUTE_NAMES = {"base_distribution": "base_dist"}

# Torch's classes that are rebuilt as an equivalent class, for which the information is easier to get.
_REBUILT_AS: dict[type, type] = {
    td.GeneralizedPareto: GeneralizedPareto,
    td.InverseGamma: td.TransformedDistribution,
    td.LogisticNormal: td.TransformedDistribution,
    td.LogNormal: td.TransformedDistribution,
    td.LowRankMultivariateNormal: td.MultivariateNormal,
    td.RelaxedBernoulli: td.TransformedDistribution,
    td.RelaxedOneHotCategorical: td.TransformedDistribution,
}

# Tensors that all examples share, each by the class that holds it, its attribute name and its shape.
SharedTensors = set[tuple[type, Any, torch.Size]]


@dataclass(frozen=True)
class Flattened:
    """An object as rows of parameters.

    Attributes:
        spec: Builds the object again from the rows.
        rows: ``(*batch_shape, width)``, attached to the autograd graph.
        free: ``(width,)``, on the CPU. True for a parameter that requires grad, and False for a constant.
    """

    spec: ConstructorSpec
    rows: Tensor
    free: Tensor


def flatten_distribution(distribution: td.Distribution, shared: SharedTensors) -> Flattened:
    """Flatten a distribution into one row for each index of its ``batch_shape``.

    Args:
        distribution: What the model gave for one batch.
        shared: The tensors that earlier batches have shown to be common to all examples, such as the edges
            of bins; this call adds to it. Without it, a batch with as many examples as there are edges
            would seem to have one edge for each example.
    """
    return _flatten_distribution(distribution, distribution.batch_shape, shared)


def rebuild_error(value: object, cause: str) -> ModelError:
    """The error for a distribution or transform that cannot be built again from rows."""
    return ModelError(
        f"A {type(value).__name__} cannot be rebuilt one position at a time: {cause}.\nKeep what it depends "
        "on in tensors that broadcast against its batch_shape, not in a module or a closure. Give one that "
        "all examples share a first axis of size 1, and index it from the end. Or use im.from_scores."
    )


def _flatten_distribution(
    distribution: td.Distribution, outer_shape: torch.Size, shared: SharedTensors
) -> Flattened:
    """Flatten into rows ``(*outer_shape, width)``. Any further batch axes become copies within a row."""
    if distribution.batch_shape[: len(outer_shape)] != outer_shape:
        distribution = distribution.expand(outer_shape)

    actual_class: type = type(distribution)
    torch_class = _equivalent_torch_class(actual_class)
    cloned = torch_class is None
    if torch_class is None:
        members = compat.attributes_without_caches(distribution)
    else:
        members = _constructor_arguments(distribution, torch_class)

    children = {}
    for name, member in members.items():
        if isinstance(member, Tensor):
            children[name] = _flatten_parameter(distribution, name, member, cloned, shared)
        else:
            outcome_ndim = len(distribution.batch_shape) + len(distribution.event_shape)
            children[name] = _flatten_member(member, distribution.batch_shape, outcome_ndim, shared)

    cls = torch_class or actual_class
    return _concatenate(
        distribution, cls, members, children, distribution.batch_shape, len(outer_shape), cloned
    )


def _flatten_parameter(
    distribution: td.Distribution, name: str, tensor: Tensor, cloned: bool, shared: SharedTensors
) -> Flattened | None:
    """Flatten a tensor that a distribution holds as ``name``. None means that it stays out of the rows."""
    if name == "temperature" and distribution.event_shape and tensor.ndim == 0:
        return None  # RelaxedOneHotCategorical cannot take a batch of temperatures

    batch_shape = distribution.batch_shape
    ndim = len(batch_shape) + _parameter_ndim(distribution, name)
    flattened = _flatten_tensor(tensor, batch_shape, ndim)

    key = (type(distribution), name, tensor.shape)
    if cloned and (flattened is None or key in shared):
        # All examples share this tensor. If it is learnt, every row gets the whole of it.
        shared.add(key)
        if not tensor.requires_grad:
            return None
        return _flatten_tensor(_unsqueeze_left(tensor, len(batch_shape)), batch_shape, ndim=0)

    if flattened is not None and name == "scale_tril":
        flattened.free.view(tensor.shape[-2:]).tril_()  # the upper triangle is constant
    return flattened


def _parameter_ndim(distribution: td.Distribution, name: str) -> int:
    """How many axes a parameter has beyond the batch shape, as far as its constraint tells."""
    if name == "scale_tril":
        return 2
    with suppress(NotImplementedError):
        return getattr(distribution.arg_constraints.get(name), "event_dim", 0)
    return 0


def _flatten_member(
    member: Any, batch_shape: torch.Size, outcome_ndim: int, shared: SharedTensors
) -> Flattened | None:
    """Flatten anything that a distribution or transform holds. None means that it stays out of the rows.

    ``outcome_ndim`` counts the batch and event axes of the outcomes, against which a transform's tensors
    broadcast.
    """
    if isinstance(member, td.Distribution):
        return _flatten_distribution(member, batch_shape, shared)
    if isinstance(member, Tensor):
        return _flatten_tensor(member, batch_shape, outcome_ndim)

    cls: type
    members: dict[Any, Any]
    if isinstance(member, td.Transform):
        cls = type(member)
        members = compat.attributes_without_caches(member)
    elif _is_list_with_parameters(member):
        cls = list
        members = dict(enumerate(member))
    else:
        return None

    children = {
        name: _flatten_member(value, batch_shape, outcome_ndim, shared) for name, value in members.items()
    }
    return _concatenate(member, cls, members, children, batch_shape, len(batch_shape), cloned=cls is not list)


def _is_list_with_parameters(value: Any) -> bool:
    if type(value) not in (list, tuple):
        return False
    return any(isinstance(item, Tensor | td.Distribution | td.Transform) for item in value)


def _flatten_tensor(tensor: Tensor, batch_shape: torch.Size, ndim: int) -> Flattened | None:
    """Flatten a tensor that broadcasts against ``ndim`` axes, the first of which are ``batch_shape``.

    Returns None if it does not broadcast against them.
    """
    tensor = _unsqueeze_left(tensor, max(ndim - tensor.ndim, 0))
    if any(size not in (1, wanted) for size, wanted in zip(tensor.shape, batch_shape, strict=False)):
        return None

    inner_shape = tensor.shape[len(batch_shape) :]
    constants = {} if tensor.is_floating_point() else {"dtype": tensor.dtype}
    spec = ConstructorSpec(Tensor, inner_shape, constants=constants)
    rows = upcast(tensor).expand((*batch_shape, *inner_shape)).reshape(*batch_shape, spec.width)
    free = torch.full((spec.width,), tensor.requires_grad, device="cpu")
    return Flattened(spec, rows, free)


def _unsqueeze_left(tensor: Tensor, count: int) -> Tensor:
    return tensor[(None,) * count]


def _concatenate(
    parent: object,
    cls: type,
    members: Mapping[Any, Any],
    children: Mapping[Any, Flattened | None],
    batch_shape: torch.Size,
    outer_ndim: int,
    cloned: bool,
) -> Flattened:
    """Flatten an object by concatenating the rows of its members.

    Args:
        parent: The object, for error messages.
        cls: The class to rebuild it as.
        members: Its constructor's arguments or, if it is ``cloned``, its attributes.
        children: Each member flattened into ``(*batch_shape, width)``, or None for a constant.
        batch_shape: The leading axes of the members' rows.
        outer_ndim: How many of those axes the result keeps. The others become copies within a row.
        cloned: See `ConstructorSpec`.
    """
    child_specs = {}
    constants = {}
    nonempty = []
    for name, child in children.items():
        if child is None:
            constants[name] = _as_constant(parent, name, members[name])
            continue
        child_specs[name] = child.spec
        if child.spec.width:
            nonempty.append(child)
    spec = ConstructorSpec(cls, batch_shape[outer_ndim:], child_specs, constants, cloned)

    if not nonempty:
        no_rows = torch.zeros(*batch_shape[:outer_ndim], 0, device="cpu")
        return Flattened(spec, no_rows, free=torch.zeros(0, dtype=torch.bool, device="cpu"))

    # A scalar parameter may be on the CPU while the others are on an accelerator.
    devices = [child.rows.device for child in nonempty]
    device = next((device for device in devices if device.type != "cpu"), devices[0])
    rows = torch.cat([child.rows.to(device) for child in nonempty], -1).flatten(outer_ndim)
    free = torch.cat([child.free for child in nonempty]).repeat(spec.inner_shape.numel())
    return Flattened(spec, rows, free)


def _as_constant(parent: object, name: Any, member: Any) -> Any:
    """A member that stays out of the rows. A tensor goes to float64, in which the object is rebuilt."""
    if not isinstance(member, Tensor):
        return member
    if member.requires_grad:
        raise rebuild_error(parent, f"its {name} is learnt, but has no entry for each example")
    return to_float64(member) if member.is_floating_point() else member


@cache
def _equivalent_torch_class(cls: type) -> type | None:
    """The torch class to rebuild a distribution as, or None if ``cls`` has its own density or sampler."""
    base = next(parent for parent in cls.__mro__ if parent.__module__.startswith("torch.distributions."))
    if base in (td.Distribution, td.ExponentialFamily):
        return None
    if any(getattr(cls, name) is not getattr(base, name) for name in ("log_prob", "sample", "rsample")):
        return None
    return _REBUILT_AS.get(base, base)


def _constructor_arguments(distribution: td.Distribution, torch_class: type) -> dict[str, Any]:
    """The arguments with which ``torch_class`` would construct the distribution."""
    arguments = {}
    for name in _argument_names(torch_class):
        arguments[name] = getattr(distribution, _ATTRIBUTE_NAMES.get(name, name))
    if torch_class is td.Multinomial:
        # The count goes into the rows, because batches with different numbers of trials may be joined.
        arguments["total_count"] = upcast(arguments["logits"]).new_tensor(arguments["total_count"])
    return arguments


@cache
def _argument_names(torch_class: type) -> list[str]:
    return [name for name in inspect.signature(torch_class).parameters if name not in _SKIPPED_ARGUMENTS]

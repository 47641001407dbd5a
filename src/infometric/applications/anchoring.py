"""Pair each weight that a metric covers with its value at an anchor, through any adapters on either side."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from functools import cached_property

import torch
from torch import Tensor, nn

from infometric.applications.adapted_weights import (
    NO_FOLDING_REMEDY,
    AdaptedWeight,
    adapted_weights,
    has_adapters,
    learns_prompt,
)
from infometric.applications.states import ADAPTER_FACTOR
from infometric.core.errors import ArgumentError, ModelError
from infometric.core.layout import Layout
from infometric.metric.resizing import has_gained_rows
from infometric.model.eval_context import strip_wrapper_prefix, unwrap


class AnchoredWeights:
    """The weights of a model and of its anchor, under the names that a metric has for them.

    A metric of an adapted model may cover both a weight and its adapter's factors. The update is then priced
    once, as a change of the weight, and the factors count as unchanged.

    Attributes:
        device: The device of the model's first covered weight.
        is_trainable: Whether any covered weight depends on a parameter that requires a gradient.
    """

    def __init__(self, model: nn.Module, anchor: Mapping[str, Tensor] | nn.Module, layout: Layout) -> None:
        self._layout = layout
        self._weights = _covered(_weights_by_name(unwrap(model), layout), layout, "The model")
        self._folded_factors = {
            name for weight in self._weights.values() for name in weight.adapter_parameters
        }

        self._anchor_state: Mapping[str, Tensor] | None = None
        if isinstance(anchor, Mapping):
            self._anchor_state, _ = strip_wrapper_prefix(anchor, layout)
            anchors = {name: self._in_state(name, self._anchor_state) for name in layout.shapes}
        else:
            found = _weights_by_name(unwrap(anchor), layout)
            anchors = {
                name: found.get(name) or found.get(weight.name) for name, weight in self._weights.items()
            }
        anchors |= {name: self._weights[name] for name in self._folded_factors & layout.shapes.keys()}
        self._anchors = _covered(anchors, layout, "The anchor")
        self._refuse_shared_memory()

        self.device = next(iter(self._weights.values())).tensor.device
        self.is_trainable = any(
            tensor.requires_grad for weight in self._weights.values() for tensor in _sources(weight)
        )

    def needs_folding(self, names: Sequence[str]) -> bool:
        """Whether `pair` makes new tensors for any of these weights."""
        return any(self._weights[name].layers or self._anchors[name].layers for name in names)

    def pair(self, name: str) -> tuple[Tensor, Tensor]:
        """A weight and its anchor, without any rows that they have gained since the metric was computed."""
        anchor = self._anchors[name]
        with torch.no_grad():
            before = anchor.fold(self._layout.dtype, self._anchor_state if anchor.layers else None).detach()
        now = before if name in self._folded_factors else self._weights[name].fold(self._layout.dtype)
        shape = self._layout.shapes[name]
        return _old_rows(now, shape), _old_rows(before, shape)

    def _in_state(self, name: str, state: Mapping[str, Tensor]) -> AdaptedWeight | None:
        """A weight in the anchor's state dict, which may be the base model's or the adapted model's."""
        weight = self._weights[name]
        if weight.layers and weight.stored_name in state:
            if all(factor in state for factor in weight.adapter_parameters):
                return weight
            if any(f"{path}." in self._anchor_adapters for path, _ in weight.layers):
                raise ArgumentError(
                    f"The anchor has other adapters on {weight.name} than those that are active now, and a "
                    "state dict does not tell which it used.\nTake the anchor with copy.deepcopy(model)."
                )
        key = next((key for key in (weight.stored_name, name, weight.name) if key in state), None)
        return None if key is None else AdaptedWeight.plain(key, state[key])

    @cached_property
    def _anchor_adapters(self) -> set[str]:
        """The layers for which the anchor's state dict has an adapter."""
        return {match["layer"] for match in map(ADAPTER_FACTOR.fullmatch, self._anchor_state or ()) if match}

    def _refuse_shared_memory(self) -> None:
        for name, weight in self._weights.items():
            if name in self._folded_factors:
                continue
            anchor = self._anchors[name]
            anchor_tensors = _sources(anchor)
            if anchor.layers and self._anchor_state is not None:
                anchor_tensors = [
                    self._anchor_state[key] for key in (anchor.stored_name, *anchor.adapter_parameters)
                ]

            trained = {
                tensor.data_ptr() for tensor in _sources(weight) if tensor.requires_grad and tensor.numel()
            }
            if trained and any(tensor.data_ptr() in trained for tensor in anchor_tensors):
                remedy = "Take the anchor with copy.deepcopy(model.state_dict())."
                if weight.layers:
                    remedy += (
                        " PEFT changes a base model in place, so take that one's before it gets an adapter."
                    )
                raise ArgumentError(
                    f"The anchor's {name} shares its memory with the model, so it would follow the training "
                    f"and the penalty would stay zero.\n{remedy}"
                )


def _weights_by_name(model: nn.Module, layout: Layout) -> dict[str, AdaptedWeight]:
    """All parameters by their stored names, and with their adapters by the names that the metric has."""
    parameters = dict(model.named_parameters(remove_duplicate=False))
    weights = {name: AdaptedWeight.plain(name, parameter) for name, parameter in parameters.items()}
    if not has_adapters(model):
        _refuse_foreign_adapters(parameters, layout)
        return weights
    if learns_prompt(model) and not _covers_trained(parameters, layout):
        raise ModelError(f"The model's adapter is no change of its weights.\n{NO_FOLDING_REMEDY}")

    uses_by_original = defaultdict(list)
    for use in adapted_weights(model):
        uses_by_original[id(use.original)].append(use)

    for uses in uses_by_original.values():
        uncovered = [use for use in uses if not {use.name, use.stored_name} & layout.shapes.keys()]
        for use in uses:
            if use.name in layout.shapes:
                weights[use.name] = _changed_use([use, *uncovered])
            elif use.stored_name in layout.shapes:  # the metric is of an adapted model
                changed = _changed_use([use, *(other for other in uncovered if other.tensor is use.tensor)])
                if changed.is_additive:
                    weights[use.stored_name] = changed
                elif not changed.adapter_parameters.keys() & layout.shapes.keys():
                    raise ModelError(
                        f"The metric covers {use.stored_name}, but not its adapter, which does more than add "
                        "to it.\nCompute the metric on the base model, or for the adapter's own parameters."
                    )
            else:
                weights.setdefault(use.name, use)
    return weights


def _changed_use(uses: Sequence[AdaptedWeight]) -> AdaptedWeight:
    """Of the uses of a tied weight, the one that an adapter changes. Merging it would change them all."""
    changed: dict[frozenset[int], AdaptedWeight] = {}
    for use in uses:
        if use.is_adapted:
            changed.setdefault(frozenset(tensor.data_ptr() for tensor in _sources(use)), use)
    if len(changed) > 1:
        first, second, *_ = (use.name for use in changed.values())
        raise ModelError(
            f"The metric treats {first} and {second} as one tied weight, and the adapter changes them "
            "apart.\nCompute the metric on a copy in which they are untied, or set ensure_weight_tying=True "
            "in PEFT."
        )
    return next(iter(changed.values()), uses[0])


def _covers_trained(parameters: Mapping[str, Tensor], layout: Layout) -> bool:
    """Whether the metric has the stored name of a parameter that is being trained, or none is."""
    trained = [name for name, parameter in parameters.items() if parameter.requires_grad]
    return not trained or any(name in layout.shapes for name in trained)


def _refuse_foreign_adapters(parameters: Mapping[str, Tensor], layout: Layout) -> None:
    """Refuse an adapter that is not PEFT's, if it is free to change a layer that the metric covers."""
    free = [
        name
        for name, parameter in parameters.items()
        if parameter.requires_grad and name not in layout.shapes
    ]
    layers = {match["layer"] for match in map(ADAPTER_FACTOR.fullmatch, free) if match}
    priced = {
        match["layer"] for match in map(ADAPTER_FACTOR.fullmatch, layout.shapes if layers else ()) if match
    }
    prefixes = tuple(layers - priced)
    if name := next((name for name in layout.shapes if name.startswith(prefixes)), None):
        raise ModelError(
            f"The metric covers {name}, which an adapter changes in a way that only its own code knows.\n"
            "Use PEFT's LoRA. Or compute the metric on the adapted model, for the adapter's own parameters."
        )


def _covered(
    weights: Mapping[str, AdaptedWeight | None], layout: Layout, subject: str
) -> dict[str, AdaptedWeight]:
    """The weights that the metric covers, checked against its shapes."""
    found = {name: weight for name in layout.shapes if (weight := weights.get(name))}
    for weight in found.values():
        if weight.layers and not (type(weight.tensor) is nn.Parameter and weight.tensor.is_floating_point()):
            raise ModelError(
                f"{weight.name} is quantized or sharded, so its adapter cannot be folded into it.\n"
                "Compute the metric on the adapted model, for the adapter's own parameters."
            )
    layout.pick(
        {name: _old_rows(weight.tensor, layout.shapes[name]) for name, weight in found.items()}, subject
    )
    return found


def _old_rows(tensor: Tensor, shape: torch.Size) -> Tensor:
    return tensor[: shape[0]] if has_gained_rows(shape, getattr(tensor, "shape", shape)) else tensor


def _sources(weight: AdaptedWeight) -> list[Tensor]:
    return [weight.tensor, *weight.adapter_parameters.values()]

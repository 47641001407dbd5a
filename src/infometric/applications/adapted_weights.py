"""The weights that a model with PEFT adapters acts with, as differentiable functions of its parameters.

*Folding* adds an adapter's update to the weight beneath it. PEFT's own merge does that in place, and without
a graph. A weight has a *plain* name, which is its name without the adapters, and a *stored* name, which is
its key in the adapted model's state dict.
"""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import cached_property
from operator import attrgetter
from typing import Any, Self

import torch
from torch import Tensor, nn

from infometric.core.attributes import set_temporarily
from infometric.core.errors import ModelError

# The kinds of PEFT layer whose `get_delta_weight` is all that they add to the weight.
_ADDITIVE_KINDS = ("lora", "adalora", "loha", "lokr", "vera")
_KNOWN_KINDS = (*_ADDITIVE_KINDS, "trainable_tokens")

NO_FOLDING_REMEDY = (
    "Use an adapter such as LoRA or DoRA. Or compute the metric on the adapted model, for the adapter's own "
    "parameters."
)


@dataclass(frozen=True, eq=False)
class AdaptedWeight:
    """One use of a parameter of the base model.

    Attributes:
        name: Its plain name.
        stored_name: The stored name of ``tensor``.
        tensor: The parameter in use. That is a copy of ``original`` in one of PEFT's ``modules_to_save``.
        original: The base model's parameter.
        layers: The PEFT layers that change it, the innermost first, by their paths in the model.
    """

    name: str
    stored_name: str
    tensor: Tensor
    original: Tensor
    layers: tuple[tuple[str, Any], ...] = ()

    @classmethod
    def plain(cls, name: str, tensor: Tensor) -> Self:
        """A weight without adapters."""
        return cls(name, name, tensor, tensor)

    @property
    def is_adapted(self) -> bool:
        """Whether the model uses anything but the original."""
        return bool(self.layers) or self.tensor is not self.original

    @property
    def is_additive(self) -> bool:
        """Whether the adapters only add to the weight, so that it has the gradient of the folded one."""
        return all(
            _kind(layer) in _ADDITIVE_KINDS and not getattr(layer, "lora_variant", None)
            for _, layer in self.layers
        )

    @cached_property
    def adapter_parameters(self) -> dict[str, Tensor]:
        """The parameters of the layers' active adapters, by their stored names."""
        parameters = {}
        for path, layer in self.layers:
            for name, parameter in layer.named_parameters(remove_duplicate=False):
                table, _, rest = name.partition(".")
                if table != "base_layer" and rest.split(".")[0] in layer.active_adapters:
                    parameters[_join(path, name)] = parameter
        return parameters

    def fold(self, dtype: torch.dtype, state: Mapping[str, Tensor] | None = None) -> Tensor:
        """The weight with its adapters' updates, in ``dtype``, lest half precision round them away.

        Args:
            dtype: The dtype of the result, if there are any updates.
            state: Values to use in place of the model's, by their stored names.
        """
        weight = self.tensor if state is None else state[self.stored_name]
        for path, layer in self.layers:
            values = {}
            if state is not None:
                names = [name for name in self.adapter_parameters if name.startswith(_join(path, ""))]
                values = {_join("layer", name.removeprefix(_join(path, ""))): state[name] for name in names}
            with torch.autocast(weight.device.type, enabled=False):
                weight = torch.func.functional_call(_Folding(layer, self.name), values, (weight.to(dtype),))
        return weight

    def under(self, path: str, layer: Any) -> Self:
        """This weight with one more layer around it."""
        return replace(self, layers=(*self.layers, (path, layer)))


def has_adapters(model: nn.Module) -> bool:
    """Whether PEFT has wrapped the model, or any module in it."""
    return any(map(_is_of_peft, model.modules()))


def learns_prompt(model: nn.Module) -> bool:
    """Whether the model has an adapter that adds to its inputs or activations, in place of its weights."""
    wrappers = filter(_is_of_peft, model.modules())
    return any(
        _kind(module) in ("adaption_prompt", "xlora") or "prompt_encoder" in _children(module)
        for module in wrappers
    )


def adapted_weights(module: Any, name: str = "", path: str = "") -> Iterator[AdaptedWeight]:
    """Each use of a base model's parameter within a module, whose plain and stored names are given."""
    if not _is_of_peft(module):
        for key, parameter in module.named_parameters(recurse=False, remove_duplicate=False):
            yield AdaptedWeight(_join(name, key), _join(path, key), parameter, parameter)
        for key, child in _children(module).items():
            yield from adapted_weights(child, _join(name, key), _join(path, key))
        return

    children = _children(module)
    if "modules_to_save" in children:
        yield from _saved_copies(module, name, path)
    elif "base_layer" in children:
        for weight in adapted_weights(module.base_layer, name, _join(path, "base_layer")):
            yield weight.under(path, module) if _changes(module, weight.name) else weight
    else:  # a PeftModel, the tuner within it, or the wrapper of trainable tokens
        for key in children.keys() & {"base_model", "model", "token_adapter"}:
            yield from adapted_weights(children[key], name, _join(path, key))


def _saved_copies(wrapper: Any, name: str, path: str) -> Iterator[AdaptedWeight]:
    """The weights of one of ``modules_to_save``, of which the active adapter may train a whole copy."""
    originals = list(adapted_weights(wrapper.original_module, name, _join(path, "original_module")))
    active = [adapter for adapter in wrapper.active_adapters if adapter in wrapper.modules_to_save]
    if wrapper.disable_adapters or not active:
        yield from originals
        return

    original_of = {weight.name: weight.original for weight in originals}
    copy_path = _join(path, f"modules_to_save.{active[0]}")
    for weight in adapted_weights(wrapper.modules_to_save[active[0]], name, copy_path):
        yield replace(weight, original=original_of[weight.name])


def _changes(layer: Any, name: str) -> bool:
    """Whether a PEFT layer changes this parameter of the layer that it wraps, or is not known not to."""
    if layer.disable_adapters or layer.merged:
        return False
    if _kind(layer) not in _KNOWN_KINDS:
        return True
    adapters = _active_adapters(layer)
    if not adapters:
        return False

    attribute = name.rpartition(".")[2]
    if hasattr(layer, "parameter_name"):  # LoRA's target_parameters
        return bool(attribute == layer.parameter_name)
    if attribute == "bias":
        return any(getattr(layer, "lora_bias", {}).get(adapter) for adapter in adapters)
    return True


def _active_adapters(layer: Any) -> list[str]:
    """Those of the model's active adapters that this layer has."""
    tables = [attrgetter(name)(layer) for name in layer.adapter_layer_names]
    return [adapter for adapter in layer.active_adapters if any(adapter in table for table in tables)]


class _Folding(nn.Module):
    """Applies one PEFT layer to a weight. As a module, it can be called with other values for the adapter."""

    def __init__(self, layer: Any, name: str) -> None:
        super().__init__()
        self.layer = layer
        self.name = name

    def forward(self, base: Tensor) -> Tensor:
        layer: Any = self.layer
        if _kind(layer) not in _KNOWN_KINDS or isinstance(layer.get_base_layer(), nn.MultiheadAttention):
            raise self._refusal(type(layer))

        weight = base
        with ExitStack() as undo:
            set_temporarily(undo, layer, "training", False)  # or some kinds drop out a part of the update
            for adapter in _active_adapters(layer):
                weight = self._apply_adapter(layer, adapter, base, weight)
        return weight

    def _apply_adapter(self, layer: Any, adapter: str, base: Tensor, weight: Tensor) -> Tensor:
        """Update ``weight``, which is ``base`` with the updates of the layer's earlier adapters."""
        if _kind(layer) == "trainable_tokens":
            rows = torch.tensor(layer.token_indices[adapter], dtype=torch.long, device=weight.device)
            return weight.index_copy(0, rows, layer.trainable_tokens_delta[adapter].to(weight))

        variant = getattr(layer, "lora_variant", {}).get(adapter)
        is_dora = type(variant).__name__.startswith("Dora")
        if variant and not is_dora:
            raise self._refusal(type(variant))

        if self.name.rpartition(".")[2] == "bias":
            bias = layer.lora_B[adapter].bias if adapter in layer.lora_B else None
            return weight if bias is None else weight + layer.scaling[adapter] * bias.to(weight)

        update: Tensor = layer.get_delta_weight(adapter).to(weight)
        if update.shape != weight.shape:  # as for a grouped convolution
            raise self._refusal(type(layer))
        if not is_dora:
            return weight + update

        # DoRA gives each output's weights a learnt length.
        magnitude = layer.lora_magnitude_vector[adapter]
        output_axis = 1 if magnitude.fan_in_fan_out else 0
        input_axes = [axis for axis in range(weight.ndim) if axis != output_axis]
        length: Tensor = torch.linalg.vector_norm(base + update, dim=input_axes, keepdim=True)
        scale: Tensor = magnitude.weight.to(weight).view_as(length) / length
        return scale * (weight + update)

    def _refusal(self, kind: type) -> ModelError:
        return ModelError(
            f"The metric covers {self.name}, and the change that {kind.__module__}.{kind.__name__} makes to "
            f"it cannot be priced.\n{NO_FOLDING_REMEDY}"
        )


def _is_of_peft(module: nn.Module) -> bool:
    return any(base.__module__.startswith("peft.") for base in type(module).__mro__)


def _kind(module: nn.Module) -> str:
    """The PEFT method that a module's class is of, such as ``"lora"``; for a user's subclass, its module."""
    return type(module).__module__.removeprefix("peft.tuners.").partition(".")[0]


def _children(module: nn.Module) -> dict[str, nn.Module]:
    return dict(module.named_children())


def _join(path: str, name: str) -> str:
    return f"{path}.{name}" if path else name

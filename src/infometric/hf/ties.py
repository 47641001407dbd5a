"""Untie weights that are about to differ, as when an adapter is folded into one of their uses."""

import warnings
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from torch import nn


def tied_groups(model: nn.Module) -> list[list[str]]:
    """The names of each parameter that has several."""
    names = defaultdict(list)
    for name, parameter in model.named_parameters(remove_duplicate=False):
        names[id(parameter)].append(name)
    return [group for group in names.values() if len(group) > 1]


def has_broken_ties(model: Any) -> bool:
    """Whether a Hugging Face model's config ties weights that are now apart."""
    group_of = {name: index for index, group in enumerate(tied_groups(model)) for name in group}
    declared = model.get_expanded_tied_weights_keys(all_submodels=True)
    return any(group_of.get(copy, copy) != group_of.get(source, source) for copy, source in declared.items())


def slot_of(model: nn.Module, name: str) -> tuple[nn.Module, str]:
    """The module that holds a parameter, and its attribute there. Both outlast untying and folding."""
    path, _, attribute = name.rpartition(".")
    return model.get_submodule(path), attribute


def fold_adapter(model: Any) -> Any:
    """The base of a PEFT model, with the adapter merged into its weights, in place.

    PEFT by itself adds the update of a head to the embedding that it is tied to, which changes the model.
    """
    adapted_ties = [
        [slot_of(model, name) for name in group]
        for group in tied_groups(model)
        if any(".base_layer." in name for name in group)
    ]
    for _, *others in adapted_ties:
        for slot in others:
            _give_own_copy(*slot)

    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*(tie_word_embeddings|no longer tied)")
        config = model.get_base_model().config
        was_tied = getattr(config, "tie_word_embeddings", False)
        folded = model.merge_and_unload()
    if was_tied:  # PEFT has seen the copies, which may be equal still
        config.tie_word_embeddings = True

    for slots in adapted_ties:
        distinct: list[nn.Parameter] = []
        for slot in slots:
            weight = getattr(*slot)
            twin = next((other for other in distinct if other.equal(weight)), weight)
            setattr(*slot, twin)
            distinct.append(twin)
    return folded


def untie_unless_all_tie(models: Sequence[nn.Module]) -> None:
    """Untie any weights that one of the models keeps apart, so that each can have its own merged value."""
    weights = [dict(model.named_parameters(remove_duplicate=False)) for model in models]
    for model in models:
        for group in tied_groups(model):
            shared = [table for table in weights if all(name in table for name in group)]
            parts: dict[tuple[int, ...], nn.Parameter] = {}
            for name in group:
                key = tuple(id(table[name]) for table in shared)
                if key not in parts:
                    if parts:
                        _give_own_copy(*slot_of(model, name))
                    parts[key] = model.get_parameter(name)
                setattr(*slot_of(model, name), parts[key])


def _give_own_copy(module: nn.Module, attribute: str) -> None:
    weight = getattr(module, attribute)
    setattr(module, attribute, nn.Parameter(weight.detach().clone(), weight.requires_grad))

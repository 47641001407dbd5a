"""Tell a parameter that the model does not use from one that it has swapped for another tensor."""

from collections.abc import Collection, Iterator, Mapping
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn

from infometric.core.errors import ModelError
from infometric.core.graph import reverse_topological
from infometric.core.layout import abridge
from infometric.core.wording import Phrase
from infometric.model.outputs import ModelRunner


def unreached_note(names: Collection[str]) -> str:
    """What to say of parameters that no batch's graph has reached."""
    return (
        f"The output does not depend on {abridge(list(names))}, as far as autograd can see, so they have "
        "zeros. If they are in use, look for torch.no_grad(), .detach() or .data in the model."
    )


def refuse_swapped(call: ModelRunner, batch: Any, output: Tensor, unreached: Mapping[str, Tensor]) -> None:
    """Refuse if something else stands for one of the parameters that the graph of ``output`` lacks."""
    strangers = [leaf for leaf in _leaves(output) if not any(leaf is own for own in call.model.parameters())]
    replaced = _replaced(call, batch, unreached.values())
    swapped = [
        name
        for name, parameter in unreached.items()
        if id(parameter) in replaced or any(_stands_for(leaf, parameter) for leaf in strangers)
    ]
    if swapped:
        raise ModelError(
            f"While it runs, the model uses other tensors in place of {abridge(swapped)}, so their gradients "
            "cannot be seen. That happens with FSDP1, torch.func.functional_call, and copies of a model.",
            remedy=Phrase(
                "Call the model that was given, with its own parameters; shard it with fully_shard; or leave "
                "these out with {params}."
            ),
        )


def _leaves(output: Tensor) -> Iterator[Tensor]:
    nodes = reverse_topological(output.grad_fn) if output.grad_fn else ()
    return (node.variable for node, _ in nodes if hasattr(node, "variable"))


def _stands_for(leaf: Tensor, parameter: Tensor) -> bool:
    """Whether a tensor is FSDP1's flat one, or a copy that is none by chance, as two of zeros would be."""
    if getattr(leaf, "_is_flat_param", False):
        return True
    if leaf.shape != parameter.shape or leaf.numel() < 2 or type(leaf) not in (Tensor, nn.Parameter):
        return False
    return bool(leaf.min() < leaf.max()) and torch.equal(leaf, parameter.to(leaf))


class _Watched(dict[str, Any]):
    """A module's parameters, which notes those that are replaced."""

    def __init__(self, table: Mapping[str, Any], replaced: set[int]) -> None:
        super().__init__(table)
        self._replaced = replaced

    def __setitem__(self, name: str, value: Any) -> None:
        if (before := self.get(name)) is not value:
            self._replaced.add(id(before))
        super().__setitem__(name, value)

    def __delitem__(self, name: str) -> None:
        self._replaced.add(id(self[name]))
        super().__delitem__(name)


def _replaced(call: ModelRunner, batch: Any, parameters: Collection[Tensor]) -> set[int]:
    """The ids of the parameters that are out of the model at some time during a call, or after it."""
    wanted = set(map(id, parameters))
    replaced = wanted - set(map(id, call.model.parameters()))
    with ExitStack() as undo:
        for module in call.model.modules():
            if isinstance(table := vars(module).get("_parameters"), dict) and wanted & set(
                map(id, table.values())
            ):
                undo.callback(vars(module).__setitem__, "_parameters", table)
                vars(module)["_parameters"] = _Watched(table, replaced)
        call.forward_no_grad(batch)
    return replaced

"""Find out why a selected parameter is missing from the autograd graph.

It may be unused, and then zeros are the right answer. Or the model may have swapped it for another tensor, as
FSDP1, ``functional_call`` and a copy of the model do. Then zeros would be wrong, and the model is refused.
"""

from collections.abc import Collection, Mapping
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn

from infometric.core.compat import is_fsdp1_flat_parameter, parameter_table, replace_parameter_table
from infometric.core.errors import ModelError
from infometric.core.graph import reverse_topological
from infometric.core.layout import abridge
from infometric.core.wording import Phrase
from infometric.model.runner import ModelRunner


def unreached_note(names: Collection[str]) -> str:
    """A note for the user about the parameters that were in no batch's graph."""
    return (
        f"The output does not depend on {abridge(list(names))}, as far as autograd can see, so they have "
        "zeros. If they are in use, look for torch.no_grad(), .detach() or .data in the model."
    )


def refuse_swapped(runner: ModelRunner, batch: Any, output: Tensor, unreached: Mapping[str, Tensor]) -> None:
    """Raise if the model uses another tensor in place of a parameter that the graph of ``output`` lacks."""
    foreign_leaves = _foreign_leaves(output, runner.model)
    replaced_ids = _replaced_ids(runner, batch, unreached.values())
    matched = {
        name
        for name, parameter in unreached.items()
        if any(_is_like(leaf, parameter) for leaf in foreign_leaves)
    }
    # Two tensors filled with one value, such as zeros, may be equal without one being a copy. So such a
    # match counts only if all that is missing of its module has a match.
    unmatched_modules = {name.rpartition(".")[0] for name in unreached.keys() - matched}
    swapped = [
        name
        for name, parameter in unreached.items()
        if id(parameter) in replaced_ids
        or (name in matched and (name.rpartition(".")[0] not in unmatched_modules or _is_varied(parameter)))
    ]
    if swapped:
        raise ModelError(
            f"While it runs, the model uses other tensors in place of {abridge(swapped)}, so their gradients "
            "cannot be seen. That happens with FSDP1, torch.func.functional_call, and copies of a model.",
            remedy=Phrase(  # which spells {params} as a keyword in Python, and as a flag in the command
                "Call the model that was given, with its own parameters; shard it with fully_shard; or leave "
                "these out with {params}."
            ),
        )


def _foreign_leaves(output: Tensor, model: nn.Module) -> list[Tensor]:
    """The leaves of the graph of ``output`` that are not parameters of the model."""
    if output.grad_fn is None:
        return []
    parameter_ids = set(map(id, model.parameters()))
    # Only a leaf's AccumulateGrad node has a variable.
    leaves = [node.variable for node, _ in reverse_topological(output.grad_fn) if hasattr(node, "variable")]
    return [leaf for leaf in leaves if id(leaf) not in parameter_ids]


def _is_like(leaf: Tensor, parameter: Tensor) -> bool:
    """Whether a leaf is FSDP1's flat parameter, or has the values of ``parameter``."""
    if is_fsdp1_flat_parameter(leaf):
        return True
    is_plain = type(leaf) in (Tensor, nn.Parameter)
    return is_plain and leaf.shape == parameter.shape and torch.equal(leaf, parameter.to(leaf))


def _is_varied(parameter: Tensor) -> bool:
    return parameter.numel() > 1 and bool(parameter.min() < parameter.max())


class _RecordingParameterDict(dict[str, Any]):
    """A module's dict of parameters, which adds the id of each one that is replaced or deleted to a set."""

    def __init__(self, table: Mapping[str, Any], replaced_ids: set[int]) -> None:
        super().__init__(table)
        self._replaced_ids = replaced_ids

    def __setitem__(self, name: str, value: Any) -> None:
        previous = self.get(name)
        if previous is not value:
            self._replaced_ids.add(id(previous))
        super().__setitem__(name, value)

    def __delitem__(self, name: str) -> None:
        self._replaced_ids.add(id(self[name]))
        super().__delitem__(name)


def _replaced_ids(runner: ModelRunner, batch: Any, parameters: Collection[Tensor]) -> set[int]:
    """The ids of the parameters that have left the model, or that leave it during one more forward pass."""
    watched_ids = set(map(id, parameters))
    replaced_ids = watched_ids - set(map(id, runner.model.parameters()))
    with ExitStack() as undo:
        for module in runner.model.modules():
            table = parameter_table(module)  # module._parameters, which under TorchScript is not a dict
            if isinstance(table, dict) and not watched_ids.isdisjoint(map(id, table.values())):
                replace_parameter_table(undo, module, _RecordingParameterDict(table, replaced_ids))
        runner.forward_no_grad(batch)
    return replaced_ids

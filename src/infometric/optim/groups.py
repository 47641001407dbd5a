"""Parameter groups: which of the model's parameters each one holds, and the settings that may differ."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from torch import Tensor, nn

from infometric.core.errors import ArgumentError
from infometric.core.layout import select_parameters
from infometric.metric.checks import as_nonnegative

#: Names or glob patterns of parameters, the tensors themselves, or groups of either as in torch.
Params = str | Iterable[str] | Iterable[Tensor] | Iterable[Mapping[str, Any]]

#: An optimizer's ``param_groups``.
Groups = Sequence[Mapping[str, Any]]

DEFAULT_LR = 0.1

NO_GRADIENT = "No parameter has a gradient.\nCall loss.backward() first, or in the closure."
UNCHANGED = "The parameters were left as they were."

#: The settings of the metric and of the trust region, which join all parameters. Each asks for exact steps.
EXACT_SETTINGS = ("relative_damping", "max_divergence", "averaging", "refresh")


class GroupSettings(NamedTuple):
    """The settings that each group has for itself. They are arguments of `NaturalGradient`."""

    lr: float
    weight_decay: float
    momentum: float
    decoupled_decay: float | None

    @classmethod
    def of(cls, group: Mapping[str, Any]) -> "GroupSettings":
        """Read and check a group, which schedulers and users may change between steps."""
        decay = group["decoupled_decay"]
        settings = cls(
            as_nonnegative("lr", group["lr"]),
            as_nonnegative("weight_decay", group["weight_decay"]),
            as_nonnegative("momentum", group["momentum"]),
            None if decay is None else as_nonnegative("decoupled_decay", decay),
        )
        if settings.momentum >= 1:
            raise ArgumentError(f"momentum must be below 1, not {settings.momentum!r}.")
        return settings


def as_groups(params: Params | None) -> list[Mapping[str, Any]]:
    """The argument ``params`` as a list of groups."""
    if isinstance(params, str | Tensor) or not isinstance(params, Iterable):
        return [{"params": params}]
    entries: list[Any] = list(params)
    if entries and all(isinstance(entry, Mapping) for entry in entries):
        return entries
    return [{"params": entries}]


def members_of(model: nn.Module, group: Mapping[str, Any], taken: Collection[str]) -> dict[str, nn.Parameter]:
    """A new group's parameters by name. Its patterns leave out those that earlier groups have ``taken``."""
    if "params" not in group:
        raise ArgumentError('A parameter group has no "params".\nGive it names, patterns or tensors.')
    params = group["params"]
    if params is None:
        members = select_parameters(model, None)
    else:
        is_single = isinstance(params, str | Tensor) or not isinstance(params, Iterable)
        members = _select(model, [params] if is_single else list(params), taken)

    for name, parameter in members.items():
        if not parameter.requires_grad:
            raise ArgumentError(f"{name} is frozen.\nLeave it out of params, or call requires_grad_() on it.")
    return members


def check_shared_settings(groups: Groups) -> None:
    """Refuse groups that differ in a setting which applies to the step as a whole."""
    for name in (*EXACT_SETTINGS, "momentum"):
        if any(group[name] != groups[0][name] for group in groups[1:]):
            raise ArgumentError(
                f"The groups differ in {name}, which applies to the whole step.\nGive all the same value."
            )


def _select(model: nn.Module, entries: list[Any], taken: Collection[str]) -> dict[str, nn.Parameter]:
    names = {id(parameter): name for name, parameter in model.named_parameters()}
    patterns = []
    for entry in entries:
        if isinstance(entry, tuple):  # from named_parameters()
            _, entry = entry
        if isinstance(entry, Tensor):
            if id(entry) not in names:
                raise ArgumentError(
                    "A tensor in params is not a parameter of the model, so it has no metric.\n"
                    "Register it in the model, or give it to a second optimizer."
                )
            if not entry.requires_grad:  # as torch's optimizers take all of model.parameters()
                continue
            entry = names[id(entry)]
            if entry in taken:
                raise ArgumentError(f"{entry} is in two parameter groups.\nLeave it out of one.")
        patterns.append(entry)

    selected = select_parameters(model, patterns) if patterns else {}
    return {name: parameter for name, parameter in selected.items() if name not in taken}

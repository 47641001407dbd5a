"""Elastic weight consolidation (Kirkpatrick et al., 2017)."""

from collections.abc import Mapping

from torch import Tensor, nn

from infometric.core.errors import ArgumentError
from infometric.metric.base import Metric, aligned
from infometric.model.borrowing import unwrap, unwrapped


def ewc_penalty(model: nn.Module, anchor: Mapping[str, Tensor] | nn.Module, info: Metric) -> Tensor:
    """Half the quadratic form of the change in the parameters, to add to a loss.

        penalty = (theta - anchor)^T G (theta - anchor) / 2

    For the Fisher this is, to second order, the mean KL divergence from the anchor's predictions.

    Args:
        model: The model that is being trained. Parameters that ``info`` does not cover are free.
        anchor: A copy of the earlier model, or of its ``state_dict()``.
        info: The metric at the anchor, in any structure. An implicit one must be of that copy.

    Example:
        >>> import copy, torch, infometric as im
        >>> model = torch.nn.Linear(1, 1)
        >>> anchor, info = copy.deepcopy(model), im.fisher(model, torch.ones(4, 1), "gaussian")
        >>> _ = model.bias.data.add_(2)
        >>> round(im.ewc_penalty(model, anchor, info).item(), 4)
        2.0
    """
    layout = aligned(info, info, "info").layout
    if not isinstance(anchor, Mapping | nn.Module):
        raise ArgumentError(f"The anchor is a {type(anchor).__name__}.\nGive a model or its state_dict().")
    now = layout.pick(_parameters(model), "The model", others=True)
    state = unwrapped(anchor, layout)[0] if isinstance(anchor, Mapping) else _parameters(anchor)
    then = layout.pick(state, "The anchor", others=True)
    for name, parameter in now.items():
        if parameter.requires_grad and parameter.numel() and parameter.data_ptr() == then[name].data_ptr():
            raise ArgumentError(
                f"The anchor's {name} shares its memory with the model, so it would follow the training and "
                "the penalty would stay zero.\nTake the anchor with copy.deepcopy(model.state_dict())."
            )
    change = {name: layout.cast(now[name]) - layout.cast(then[name].detach()) for name in now}
    return info.quadratic(change).to(next(iter(now.values())).device) / 2


def _parameters(model: nn.Module) -> dict[str, nn.Parameter]:
    return dict(unwrap(model).named_parameters(remove_duplicate=False))

"""Signs that a model's output or weights are not what they are taken for, and the notes that say so."""

import warnings
from collections.abc import Callable, Mapping

import torch
from torch import Tensor

from infometric.core.graph import Node, normalize_dim, op_name, operands
from infometric.core.layout import abridge
from infometric.core.wording import Phrase, printable
from infometric.geometry.families.base import Family
from infometric.geometry.families.discrete import Bernoulli, Categorical, Poisson
from infometric.model.writes import Writes

_MOVES = (
    *("Alias", "AsStrided", "Cat", "Clone", "Expand", "Gather", "Index", "IndexSelect", "Permute", "Repeat"),
    *("ReshapeAlias", "Select", "Slice", "Split", "SplitWithSizes", "Squeeze", "Stack", "T", "ToCopy"),
    *("Transpose", "Unbind", "UnsafeView", "Unsqueeze", "View", "Flip", "Roll"),
)
_LIMITS = ("Clamp", "ClampMax", "ClampMin", "Hardtanh", "MaskedFill", "NanToNum", "NativeDropout", "Where")
_AVERAGES = ("Add", "Amax", "Div", "Max", "Mean", "Mul", "Sum")
_RESAMPLES = ("Upsample", "AvgPool", "MaxPool", "AdaptiveAvgPool", "AdaptiveMaxPool")
_LOOKED_AT = 200  # nodes: an output's last steps are few


class InputWarning(UserWarning):
    """A model's output or a batch is probably not what it is taken for."""


class Notes(list[str]):
    """The doubts of a run, each once."""

    def warn_once(self, note: str) -> None:
        """Warn of ``note`` and keep it, unless that has been done."""
        if note not in self:
            self.append(note)
            warnings.warn(printable(note), InputWarning, stacklevel=2)


def validate_output(
    output: Tensor, family: Family, labels: Tensor | None, hugging_face: bool, notes: Notes
) -> None:
    """Doubt an output that has been through its link already, or has its classes on another axis."""
    axis = family.dim % output.ndim if isinstance(family, Categorical) else None
    if found := _already_linked(output, family, axis):
        notes.warn_once(
            Phrase(
                "The model's output looks like {found}, but {family} takes it for {expected}, and the result "
                "is then wrong. Give what comes before that last step, with {forward} if need be.",
                found=found,
                family=repr(family),
                expected="the logarithm of a rate" if isinstance(family, Poisson) else "logits",
            )
        )
    # The labels of speech have a length of their own, which may be the number of classes by chance.
    if axis is not None and output.ndim > 2 + hugging_face and (other := _other_axis(output, axis, labels)):
        notes.warn_once(
            f"The output has the shape {tuple(output.shape[1:])} for each example, and {family!r} takes axis "
            f"{axis} for the classes, but the labels or the model's softmax have them on axis {other}. "
            f"If so, the result is wrong: use im.families.Categorical(dim={other})."
        )


def validate_weights(writes: Writes, selected: Mapping[str, Tensor], notes: Notes) -> None:
    """Doubt a result for parameters that the model has changed while it ran."""
    if changed := [name for name, parameter in selected.items() if writes.changed(parameter)]:
        notes.warn_once(
            f"Running the model changed its own weights: {abridge(changed, 3)}. They have been put back, but "
            "this result is for the changed values. If the change is made only once, run the model in eval "
            "mode beforehand."
        )
    if lost := [name for name, parameter in selected.items() if writes.lost(parameter)]:
        notes.warn_once(
            f"Something wrote to {abridge(lost, 3)} during the run, in a way that could not be undone. If "
            "that changed their values, this result is not for the weights that were given."
        )


def _already_linked(output: Tensor, family: Family, axis: int | None) -> str | None:
    """What the output is instead of a natural parameter. The graph and the values must both show it."""
    node, values = output.grad_fn, output.detach()
    if isinstance(family, Poisson):
        return "rates" if _made_by(node, _is_rate) and _within(values, 0, torch.inf) else None
    if not isinstance(family, Categorical | Bernoulli):
        return None
    if axis is None and _made_by(node, _is_log_probability) and _within(values, -torch.inf, 0.01):
        return "logarithms of probabilities"
    if not _within(values, 0, 1.01):
        return None
    squashed = _made_by(node, _is_probability) or (axis is not None and _sums_to_one(values, axis))
    return "probabilities, from a softmax or sigmoid" if squashed else None


def _other_axis(output: Tensor, axis: int, labels: Tensor | None) -> int | None:
    """The axis of the classes, where there are signs that it is not ``axis``."""
    node: Node = output.grad_fn
    if op_name(node) == "LogSoftmax":
        own = normalize_dim(node._saved_dim, output.ndim)
        return None if own == axis else own
    fitting = [k for k in range(1, output.ndim) if labels is not None and _fits(labels, output.shape, k)]
    return fitting[0] if fitting and axis not in fitting else None


def _fits(labels: Tensor, shape: torch.Size, axis: int) -> bool:
    """Whether labels suit classes on ``axis``: as probabilities, or as a map, perhaps at a finer scale."""
    if labels.shape == shape:
        return _within(labels, 0, 1) and _sums_to_one(labels, axis)
    if labels.ndim == len(shape) and labels.shape[axis] == 1:
        labels = labels.squeeze(axis)
    places = shape[1:axis] + shape[axis + 1 :]
    scale = labels.shape[-1] // max(1, places[-1]) if labels.ndim > 2 else 1
    return shape[axis] > 1 and labels.shape == (shape[0], *(scale * size for size in places))


def _made_by(root: Node, is_source: Callable[[Node], bool]) -> bool:
    """Whether all of a tensor comes from such sources, by steps that leave its meaning as it is."""
    pending = [root]
    for _ in range(_LOOKED_AT):
        node = pending.pop()
        if not is_source(node):
            name = op_name(node)
            if not (name in _MOVES + _LIMITS + _AVERAGES or name.startswith(_RESAMPLES)):
                return False
            if name == "Div" and 1 in operands(node):  # as odds are
                return False
            pending += [source for source, _ in operands(node).values()]
        if not pending:
            return True
    return False


def _is_probability(node: Node) -> bool:
    name = op_name(node)
    if name in ("Exp", "Rsub"):
        return _made_by(operands(node)[0][0], _is_log_probability if name == "Exp" else _is_probability)
    if name == "Reciprocal":  # 1 / (1 + exp(-x))
        return _made_by(operands(node)[0][0], lambda source: op_name(source) == "Exp")
    return name in ("Softmax", "SafeSoftmax", "Sigmoid", "Hardsigmoid")


def _is_log_probability(node: Node) -> bool:
    name = op_name(node)
    return name in ("LogSoftmax", "LogSigmoid") or (
        name == "Log" and _made_by(operands(node)[0][0], _is_probability)
    )


def _is_rate(node: Node) -> bool:
    return op_name(node) in ("Exp", "Softplus")


def _within(values: Tensor, least: float, most: float) -> bool:
    return bool((values.amin() >= least) & (values.amax() <= most))


def _sums_to_one(values: Tensor, axis: int) -> bool:
    """However it was normalised. Equal entries show nothing."""
    slack = 4 * torch.finfo(values.dtype).eps + 1e-5 if values.is_floating_point() else 0
    totals = values.sum(axis, dtype=torch.float32)
    return bool(((totals - 1).abs() <= slack).all() & (values.amax(axis) > values.amin(axis)).any())

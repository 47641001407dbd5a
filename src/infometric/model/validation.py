"""Warn about likely mistakes in a model's output, and about weights that changed during a run.

A family, which is the model's output distribution, expects natural parameters such as logits. Giving it
probabilities, or classes on another axis, raises no error but makes the result wrong. So the first batch's
output is checked for signs of that, in both its values and its autograd graph.
"""

import warnings
from collections.abc import Callable, Mapping

import torch
from torch import Tensor

from infometric.core.compat import saved
from infometric.core.graph import Node, normalize_dim, op_name, operands
from infometric.core.layout import abridge
from infometric.core.wording import Phrase, printable
from infometric.geometry.families.base import Family
from infometric.geometry.families.discrete import Bernoulli, Categorical, Poisson
from infometric.model.writes import WriteTracker

# Operations that leave the meaning of their input as it is: a probability stays a probability.
_REARRANGING_OPS = (
    *("Alias", "AsStrided", "Cat", "Clone", "Expand", "Gather", "Index", "IndexSelect", "Permute", "Repeat"),
    *("ReshapeAlias", "Select", "Slice", "Split", "SplitWithSizes", "Squeeze", "Stack", "T", "ToCopy"),
    *("Transpose", "Unbind", "UnsafeView", "Unsqueeze", "View", "Flip", "Roll"),
)
_CLAMPING_OPS = (
    *("Clamp", "ClampMax", "ClampMin", "Hardtanh"),
    *("MaskedFill", "NanToNum", "NativeDropout", "Where"),
)
_AVERAGING_OPS = ("Add", "Amax", "Div", "Max", "Mean", "Mul", "Sum")
_RESAMPLING_PREFIXES = ("Upsample", "AvgPool", "MaxPool", "AdaptiveAvgPool", "AdaptiveMaxPool")

_MAX_VISITED_NODES = 200  # only a few operations follow a model's last activation


class InputWarning(UserWarning):
    """A model's output or a batch is probably not what it is taken for."""


class Notes(list[str]):
    """The warnings of a run, without repeats. They are stored in the result's notes."""

    def warn_once(self, note: str) -> None:
        """Issue ``note`` as an `InputWarning` and record it, unless it is recorded already."""
        if note not in self:
            self.append(note)
            warnings.warn(printable(note), InputWarning, stacklevel=2)


def validate_output(
    output: Tensor, family: Family, labels: Tensor | None, is_hugging_face: bool, notes: Notes
) -> None:
    """Warn if an output has been through a softmax or the like, or has its classes on another axis."""
    class_axis = family.dim % output.ndim if isinstance(family, Categorical) else None
    if description := _describe_if_activated(output, family, class_axis):
        notes.warn_once(
            Phrase(
                "The model's output looks like {found}, but {family} takes it for {expected}, and the result "
                "is then wrong. Give what comes before that last step, with {forward} if need be.",
                found=description,
                family=repr(family),
                expected="the logarithm of a rate" if isinstance(family, Poisson) else "logits",
            )
        )

    # Hugging Face's outputs (batch, time, classes) are not checked: the labels of a speech model have a
    # length of their own, which may equal the number of classes by chance.
    min_ndim = 4 if is_hugging_face else 3
    if class_axis is None or output.ndim < min_ndim:
        return
    if other_axis := _other_class_axis(output, class_axis, labels):
        notes.warn_once(
            f"The output has the shape {tuple(output.shape[1:])} for each example, and {family!r} takes axis "
            f"{class_axis} for the classes, but the labels or the model's softmax have them on axis "
            f"{other_axis}. If so, the result is wrong: use im.families.Categorical(dim={other_axis})."
        )


def validate_weights(writes: WriteTracker, selected: Mapping[str, Tensor], notes: Notes) -> None:
    """Warn if the model changed any of the ``selected`` parameters while it ran."""
    changed = [name for name, parameter in selected.items() if writes.has_changed(parameter)]
    if changed:
        notes.warn_once(
            f"Running the model changed its own weights: {abridge(changed, 3)}. They have been put back, but "
            "this result is for the changed values. If the change is made only once, run the model in eval "
            "mode beforehand."
        )

    unrestorable = [name for name, parameter in selected.items() if writes.missed_write(parameter)]
    if unrestorable:
        notes.warn_once(
            f"Something wrote to {abridge(unrestorable, 3)} during the run, in a way that could not be "
            "undone. If that changed their values, this result is not for the weights that were given."
        )


def _describe_if_activated(output: Tensor, family: Family, class_axis: int | None) -> str | None:
    """What an output seems to be, such as "rates"; None if it may be the family's natural parameter."""
    node = output.grad_fn
    values = output.detach()
    if isinstance(family, Poisson):
        are_rates = _comes_from(node, _is_rate) and _in_range(values, 0, torch.inf)
        return "rates" if are_rates else None
    if not isinstance(family, Categorical | Bernoulli):
        return None

    # Log-probabilities are valid logits for a categorical distribution, but not for a Bernoulli one.
    if class_axis is None and _comes_from(node, _is_log_probability) and _in_range(values, -torch.inf, 0.01):
        return "logarithms of probabilities"
    if not _in_range(values, 0, 1.01):
        return None
    if _comes_from(node, _is_probability) or (class_axis is not None and _sums_to_one(values, class_axis)):
        return "probabilities, from a softmax or sigmoid"
    return None


def _other_class_axis(output: Tensor, class_axis: int, labels: Tensor | None) -> int | None:
    """The axis on which a final log-softmax or the labels have the classes, if it is not ``class_axis``."""
    node: Node = output.grad_fn
    if op_name(node) == "LogSoftmax":
        softmax_axis = normalize_dim(saved(node, "dim"), output.ndim)
        return None if softmax_axis == class_axis else softmax_axis
    if labels is None:
        return None

    possible_axes = [axis for axis in range(1, output.ndim) if _labels_fit(labels, output.shape, axis)]
    if possible_axes and class_axis not in possible_axes:
        return possible_axes[0]
    return None


def _labels_fit(labels: Tensor, output_shape: torch.Size, axis: int) -> bool:
    """Whether labels suit an output with its classes on ``axis``.

    They may be probabilities, or a map of class indices, perhaps at a multiple of the output's resolution.
    """
    if labels.shape == output_shape:
        return _in_range(labels, 0, 1) and _sums_to_one(labels, axis)
    if labels.ndim == len(output_shape) and labels.shape[axis] == 1:
        labels = labels.squeeze(axis)

    spatial_shape = output_shape[1:axis] + output_shape[axis + 1 :]
    scale = labels.shape[-1] // max(1, spatial_shape[-1]) if labels.ndim > 2 else 1
    expected_shape = (output_shape[0], *(scale * size for size in spatial_shape))
    return output_shape[axis] > 1 and labels.shape == expected_shape


def _comes_from(root: Node, is_source: Callable[[Node], bool]) -> bool:
    """Whether all of a tensor comes from nodes that ``is_source`` accepts, by steps that keep its meaning."""
    pending = [root]
    for _ in range(_MAX_VISITED_NODES):
        node = pending.pop()
        if not is_source(node):
            if not _keeps_meaning(node):
                return False
            pending += [operand for operand, _ in operands(node).values()]
        if not pending:
            return True
    return False


def _keeps_meaning(node: Node) -> bool:
    name = op_name(node)
    if name == "Div" and 1 in operands(node):  # the divisor depends on the parameters too, as in odds
        return False
    return name in _REARRANGING_OPS + _CLAMPING_OPS + _AVERAGING_OPS or name.startswith(_RESAMPLING_PREFIXES)


def _first_operand(node: Node) -> Node:
    operand, _ = operands(node)[0]
    return operand


def _is_probability(node: Node) -> bool:
    match op_name(node):
        case "Softmax" | "SafeSoftmax" | "Sigmoid" | "Hardsigmoid":
            return True
        case "Exp":
            return _comes_from(_first_operand(node), _is_log_probability)
        case "Rsub":  # 1 - p
            return _comes_from(_first_operand(node), _is_probability)
        case "Reciprocal":  # 1 / (1 + exp(-x))
            return _comes_from(_first_operand(node), lambda source: op_name(source) == "Exp")
    return False


def _is_log_probability(node: Node) -> bool:
    name = op_name(node)
    if name == "Log":
        return _comes_from(_first_operand(node), _is_probability)
    return name in ("LogSoftmax", "LogSigmoid")


def _is_rate(node: Node) -> bool:
    return op_name(node) in ("Exp", "Softplus")


def _in_range(values: Tensor, low: float, high: float) -> bool:
    return bool((values.amin() >= low) & (values.amax() <= high))


def _sums_to_one(values: Tensor, axis: int) -> bool:
    """Whether values are normalised along an axis. Uniform ones do not count, since they may be logits."""
    tolerance = 4 * torch.finfo(values.dtype).eps + 1e-5 if values.is_floating_point() else 0
    totals = values.sum(axis, dtype=torch.float32)
    normalised = ((totals - 1).abs() <= tolerance).all()
    varied = (values.amax(axis) > values.amin(axis)).any()
    return bool(normalised & varied)

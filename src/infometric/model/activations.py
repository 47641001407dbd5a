"""Recognise an output that has been through a softmax, a sigmoid or the like.

A family, which is the model's output distribution, expects what comes before that step, such as logits. The
evidence is the end of the output's autograd graph, together with the range of its values.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from infometric.core.compat import saved
from infometric.core.graph import Node, normalize_dim, op_name, operands, shape_of
from infometric.geometry.families.base import Family
from infometric.geometry.families.continuous import Gamma, HeteroscedasticGaussian
from infometric.geometry.families.discrete import Bernoulli, Categorical, Poisson

# Operations that leave the meaning of their input as it is: a probability stays a probability.
_REARRANGING_OPS = {
    *("Alias", "AsStrided", "Cat", "Clone", "Expand", "Gather", "Index", "IndexSelect", "Permute", "Repeat"),
    *("ReshapeAlias", "Select", "Slice", "Split", "SplitWithSizes", "Squeeze", "Stack", "T", "ToCopy"),
    *("Transpose", "Unbind", "UnsafeView", "Unsqueeze", "View", "Flip", "Roll"),
}
_CLAMPING_OPS = {
    *("Clamp", "ClampMax", "ClampMin", "Hardtanh", "MaskedFill", "Maximum", "Minimum", "NanToNum"),
    *("NativeDropout", "Where"),
}
_AVERAGING_OPS = {"Add", "Amax", "Div", "Max", "Mean", "Mul", "Sqrt", "Sum"}
_MEANING_PRESERVING_OPS = _REARRANGING_OPS | _CLAMPING_OPS | _AVERAGING_OPS
RESAMPLING_PREFIXES = ("Upsample", "AvgPool", "MaxPool", "AdaptiveAvgPool", "AdaptiveMaxPool")
# Operations that can make logits out of probabilities: layers, and the inverses of activations.
_LAYER_OPS = {"Addmm", "Addmv", "Baddbmm", "Convolution", "Linear", "Trilinear"}
_PRODUCT_OPS = {"Bmm", "Dot", "Mm", "Mv"}
_INVERSE_PREFIXES = ("Log", "Atanh", "Erfinv", "SpecialNdtri", "Xlogy")

_MAX_VISITED_NODES = 200  # only a few operations follow a model's last activation

_PROBABILITIES = "probabilities, as from a softmax or sigmoid"
_POSITIVE = "positive numbers, as from an exp or softplus"


def find_activation(output: Tensor, family: Family) -> tuple[str, str] | None:
    """What an output holds and what the family takes it for, if they differ: ``("rates", "log rates")``."""
    if isinstance(family, Categorical | Bernoulli):
        found = _instead_of_logits(output, family)
        return None if found is None else (found, "logits")
    if isinstance(family, Poisson) and _is_made_positive(output.grad_fn, output):
        return _POSITIVE, "the logarithms of rates"
    if isinstance(family, HeteroscedasticGaussian) and _is_parameter_made_positive(output, 1):
        return f"{_POSITIVE}, in its second parameter", "the logarithms of standard deviations"
    if isinstance(family, Gamma) and any(_is_parameter_made_positive(output, index) for index in (0, 1)):
        return _POSITIVE, "the logarithms of shapes and rates"
    return None


def last_operation(output: Tensor) -> str:
    """The name of the last operation behind an output that could have changed its meaning."""
    node: Node = output.grad_fn
    while (name := op_name(node)) in _MEANING_PRESERVING_OPS:
        node = next(operand for operand, _ in node.next_functions if operand is not None)
    return name


def are_probabilities(values: Tensor, axis: int) -> bool:
    """Whether values are normalised along an axis. Uniform ones do not count, since they may be logits."""
    return _in_range(values, 0, 1.01) and _sums_to_one(values, axis)


def _instead_of_logits(output: Tensor, family: Categorical | Bernoulli) -> str | None:
    node = output.grad_fn
    values = output.detach()

    # Log-probabilities are valid logits for a categorical distribution, but not for a Bernoulli one.
    if isinstance(family, Bernoulli):
        if _comes_from(node, _is_log_probability) and _in_range(values, -torch.inf, 0.01):
            return "logarithms of probabilities"
    elif are_probabilities(values, family.dim):
        return _PROBABILITIES
    if _is_made_of_probabilities(node) and _in_range(values, 0, 1.01):
        return _PROBABILITIES

    def is_positive_output(source: Node) -> bool:  # and not a positive factor, such as a temperature
        if not _is_positive(source) or _is_scalar_parameter(_first_operand(source)):
            return False
        return shape_of((source, 0)).numel() >= output.numel()

    if _comes_from(node, is_positive_output) and _in_range(values, 0, torch.inf):
        return _POSITIVE
    return None


def _is_made_of_probabilities(root: Node) -> bool:
    """Whether a tensor depends on the parameters only through probabilities, with no layer after those.

    The steps in between may be any others, as in a mixture, a noisy or, or an ordinal model.
    """
    pending, seen = [root], {root}
    has_probability = False
    while pending and len(seen) < _MAX_VISITED_NODES:
        node = pending.pop()
        if _is_probability(node):
            has_probability = True
        elif not _is_scalar_parameter(node):  # such as the weight in a mixture of two
            if _may_make_logits(node):
                return False
            unseen = {operand for operand, _ in operands(node).values()} - seen
            seen |= unseen
            pending += unseen
    return has_probability and not pending


def _is_scalar_parameter(node: Node) -> bool:
    return hasattr(node, "variable") and node.variable.numel() == 1


def _may_make_logits(node: Node) -> bool:
    name = op_name(node)
    if name in _PRODUCT_OPS:
        return len(operands(node)) < 2  # the other factor may be a frozen weight
    is_unknown = not name and type(node).__name__ != "CopySlices"  # a parameter, or a custom function
    return is_unknown or name in _LAYER_OPS or name.startswith(_INVERSE_PREFIXES)


def _is_made_positive(node: Node, values: Tensor) -> bool:
    is_share = _is_one_of("Softmax", "SafeSoftmax", "Sigmoid")  # of a total, or of a largest value
    has_activation = _comes_from(node, lambda source: _is_positive(source) or is_share(source))
    values = values.detach()
    return has_activation and _in_range(values, 0, torch.inf) and not _is_shifted_down(node, values)


def _is_shifted_down(node: Node, values: Tensor) -> bool:
    """Whether values are ``a + b * activation`` with a < 0, which only bounds a logarithm from below.

    The graph does not keep the constant, so it is found from the two ends of the values' range.
    """
    while op_name(node) in _MEANING_PRESERVING_OPS and len(operands(node)) == 1:
        ((node, _),) = operands(node).values()
    if op_name(node) == "Softplus":
        activated = torch.nn.functional.softplus(saved(node, "self"), saved(node, "beta"))
    elif op_name(node) == "Sigmoid":
        activated = saved(node, "result")
    else:
        return False

    low, high = activated.detach().float().aminmax()
    if activated.numel() != values.numel() or high - low <= 16 * torch.finfo(activated.dtype).eps * high:
        return False
    smallest, largest = values.float().aminmax()
    constant = smallest - low * (largest - smallest) / (high - low)
    return bool(constant < -largest / 4)  # more than rounding


def _is_parameter_made_positive(output: Tensor, index: int) -> bool:
    """Whether one of the two parameters on an output's last axis has been made positive."""
    if output.shape[-1:] != (2,):
        return False
    node: Node = output.grad_fn
    while op_name(node) in ("Clone", "ToCopy", "View", "UnsafeView", "Squeeze", "Unsqueeze"):
        node = _first_operand(node)

    if op_name(node) in ("Stack", "Cat") and len(node.next_functions) == 2:
        ndim = len(shape_of((node, 0)))
        if normalize_dim(saved(node, "dim"), ndim) == ndim - 1:
            node, _ = node.next_functions[index]
    return _is_made_positive(node, output[..., index])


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
    return name in _MEANING_PRESERVING_OPS or name.startswith(RESAMPLING_PREFIXES)


def _first_operand(node: Node) -> Node:
    operand, _ = node.next_functions[0]
    return operand


def _is_one_of(*names: str) -> Callable[[Node], bool]:
    return lambda node: op_name(node) in names


def _is_shifted(node: Node, *names: str) -> bool:
    """Whether an addition adds a constant to the result of one of the operations ``names``."""
    summands = [operand for operand, _ in operands(node).values()]
    return len(summands) == 1 and _comes_from(summands[0], _is_one_of(*names))


def _is_probability(node: Node) -> bool:
    match op_name(node):
        case "Softmax" | "SafeSoftmax" | "Sigmoid" | "Hardsigmoid":
            return True
        case "Exp" | "Expm1":
            exponent = _first_operand(node)
            is_hazard = op_name(exponent) == "Neg" and _comes_from(_first_operand(exponent), _is_positive)
            return is_hazard or _comes_from(exponent, _is_log_probability)
        case "Rsub":  # 1 - p
            return _comes_from(_first_operand(node), _is_probability)
        case "Reciprocal":  # 1 / (1 + exp(-x))
            return _comes_from(_first_operand(node), _is_one_of("Exp"))
        case "Div":  # exp(x) / (1 + exp(x))
            return all(_comes_from(operand, _is_positive) for operand, _ in node.next_functions)
        case "Add":  # (1 + tanh(x)) / 2, or the normal distribution function
            return _is_shifted(node, "Tanh", "Erf")
    return False


def _is_log_probability(node: Node) -> bool:
    name = op_name(node)
    if name == "Log":
        return _comes_from(_first_operand(node), _is_probability)
    return name in ("LogSoftmax", "LogSigmoid")


def _is_positive(node: Node) -> bool:
    match op_name(node):
        case "Exp" | "Exp2" | "Softplus":
            return True
        case "Log1P":  # softplus, written out
            return _comes_from(_first_operand(node), _is_one_of("Exp"))
        case "Add":  # elu(x) + 1
            return _is_shifted(node, "Elu")
    return False


def _in_range(values: Tensor, low: float, high: float) -> bool:
    return bool((values.amin() >= low) & (values.amax() <= high))


def _sums_to_one(values: Tensor, axis: int) -> bool:
    tolerance = 4 * torch.finfo(values.dtype).eps + 1e-5 if values.is_floating_point() else 0
    totals = values.sum(axis, dtype=torch.float32)
    normalised = ((totals - 1).abs() <= tolerance).all()
    varied = (values.amax(axis) > values.amin(axis)).any()
    return bool(normalised & varied)

"""Check that a model's own ``torch.autograd.Function`` has a true second derivative.

Autograd silently drops the curvature of one that is ``once_differentiable``, or whose backward pass uses
values that it computed in the forward pass. Only finite differences can tell.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction

from infometric.core.graph import reverse_topological
from infometric.core.precision import full_float32
from infometric.core.random import keyed_generator
from infometric.engine.engine import Evaluation
from infometric.engine.second_order.derivatives import flat_gradient, no_second_derivative
from infometric.engine.second_order.units import outputs_at

# The finite-difference steps to try, as multiples of sqrt(eps). A long step may cross a ReLU's kink, and a
# short one is lost in rounding error.
_STEP_FACTORS = (1, 1 / 8, 1 / 64)


def check_custom_functions(evaluation: Evaluation, rows: Tensor) -> None:
    """Refuse a model with custom functions, unless a Hessian-vector product agrees with finite differences.

    ``rows`` are the positions that count, such as tokens that are not padding, as `outputs_at` takes them.
    """
    values = evaluation.output.values
    if values.grad_fn is None:
        return
    nodes = reverse_topological(values.grad_fn)
    custom_types = {type(node) for node, _ in nodes if isinstance(node, BackwardCFunction)}
    if not custom_types:
        return

    owners = rows // values.shape[1]
    if _matches_finite_differences(evaluation, rows[owners == owners[0]]):  # one example has the fewest kinks
        return

    names = ", ".join(sorted(node_type.__name__.removesuffix("Backward") for node_type in custom_types))
    raise no_second_derivative(
        f"with {names} in it, autograd's disagrees with finite differences.",
        "If that is only rounding, {float64} will pass. ",
    )


def _matches_finite_differences(evaluation: Evaluation, rows: Tensor) -> bool:
    """Whether autograd's product of a Hessian with a random vector matches a central difference."""
    engine = evaluation.engine
    values = evaluation.output.values
    parameters = list(engine.parameters.values())
    outputs = outputs_at(values, rows)
    grad_output, *perturbation = (
        torch.empty_like(tensor).normal_(generator=keyed_generator(tensor.device, key))
        for key, tensor in enumerate([outputs, *parameters])
    )

    gradient = flat_gradient(outputs, parameters, grad_output, create_graph=True)
    product = flat_gradient(
        gradient, parameters, torch.cat([change.flatten().to(gradient.device) for change in perturbation])
    )

    def gradient_at(step: float) -> Tensor:
        with _perturbed(parameters, perturbation, step), full_float32(convolutions=True):
            new_outputs = outputs_at(engine.runner.rerun(evaluation.batch), rows)
            return flat_gradient(new_outputs, parameters, grad_output)

    eps = max(torch.finfo(dtype).eps for dtype in engine.dtypes | {values.dtype})
    tolerance = min(eps**0.25, 0.02)
    for factor in _STEP_FACTORS:
        step = factor * eps**0.5
        error = ((gradient_at(step) - gradient_at(-step)) / (2 * step) - product).norm()
        if error <= tolerance * (product.norm() + tolerance * gradient.norm()):
            return True
    return False


@contextmanager
def _perturbed(parameters: Sequence[Tensor], perturbation: Sequence[Tensor], step: float) -> Iterator[None]:
    """Add ``step * perturbation`` to the parameters in new storage, so that the graph stays valid."""
    originals = [parameter.data for parameter in parameters]
    try:
        for parameter, original, change in zip(parameters, originals, perturbation, strict=True):
            parameter.data = original + step * change
        yield
    finally:
        for parameter, original in zip(parameters, originals, strict=True):
            parameter.data = original

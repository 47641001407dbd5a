"""Test a model's own ``torch.autograd.Function`` for a true second derivative.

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

_STEPS = (1, 1 / 8, 1 / 64)  # a long step may cross a ReLU's kink, and a short one drowns in rounding


def check_custom_functions(evaluation: Evaluation, rows: Tensor) -> None:
    """Refuse a model with such a function, unless a Hessian-vector product at ``rows`` proves right."""
    values, engine = evaluation.output.values, evaluation.engine
    nodes = reverse_topological(values.grad_fn) if values.grad_fn else ()
    kinds = {type(node) for node, _ in nodes if isinstance(node, BackwardCFunction)}
    if not kinds:
        return
    rows = rows[rows // values.shape[1] == rows[0] // values.shape[1]]  # one example has the fewest kinks
    parameters, outputs = list(engine.parameters.values()), outputs_at(values, rows)
    seed, *direction = (
        torch.empty_like(like).normal_(generator=keyed_generator(like.device, number))
        for number, like in enumerate([outputs, *parameters])
    )
    slope = flat_gradient(outputs, parameters, seed, again=True)
    claimed = flat_gradient(
        slope, parameters, torch.cat([part.flatten().to(slope.device) for part in direction])
    )

    def slope_at(step: float) -> Tensor:
        with _moved(parameters, direction, step), full_float32(convolutions=True):
            return flat_gradient(outputs_at(engine.runner.rerun(evaluation.batch), rows), parameters, seed)

    eps = max(torch.finfo(dtype).eps for dtype in engine.dtypes | {values.dtype})
    tolerance = min(eps**0.25, 0.02)
    for fraction in _STEPS:
        step = fraction * eps**0.5
        gap = ((slope_at(step) - slope_at(-step)) / (2 * step) - claimed).norm()
        if gap <= tolerance * (claimed.norm() + tolerance * slope.norm()):
            return
    names = ", ".join(sorted(kind.__name__.removesuffix("Backward") for kind in kinds))
    raise no_second_derivative(
        f"with {names} in it, autograd's disagrees with finite differences.",
        "If that is only rounding, {float64} will pass. ",
    )


@contextmanager
def _moved(parameters: Sequence[Tensor], direction: Sequence[Tensor], step: float) -> Iterator[None]:
    """Swap the parameters' storage, which leaves their values and the batch's graph intact."""
    before = [parameter.data for parameter in parameters]
    try:
        for parameter, data, part in zip(parameters, before, direction, strict=True):
            parameter.data = data + step * part
        yield
    finally:
        for parameter, data in zip(parameters, before, strict=True):
            parameter.data = data

"""Check the fast path against plain autograd, once a run."""

from collections.abc import Mapping

import torch
from torch import Tensor

from infometric.core.numerics import peak
from infometric.core.random import keyed_generator, signs_like
from infometric.engine.backward import FastPath
from infometric.engine.plan import make_plan


def audit(output: Tensor, parameters: Mapping[str, Tensor], tolerance: float) -> set[str]:
    """The parameters whose fast gradient for the last example of ``output`` is not autograd's.

    The plan should rule that out. This guards against what it cannot see: hooks that change
    gradients, and operations that behave differently in another release of torch.
    """
    plan = make_plan(output, parameters)
    names = sorted(plan.used - plan.general)
    if not names:
        return set()
    vector = signs_like(output, keyed_generator(output.device, 0))
    path = FastPath(output, plan, parameters)
    fast = path.collect(path.pull([vector]), 1, slice(len(output) - 1, len(output)))
    alone = torch.zeros_like(vector)
    alone[-1] = vector[-1]
    plain = torch.autograd.grad(
        output, [parameters[name] for name in names], alone, retain_graph=True, materialize_grads=True
    )
    figures = []
    for name, expected in zip(names, plain, strict=True):
        expected = expected.to_dense().reshape(-1)
        pair = [peak(fast[name].dense().view(-1).sub_(expected)).double(), peak(expected).double()]
        figures.append(torch.stack(pair).to(output.device))
    gaps, sizes = torch.stack(figures).T
    # A gradient that is truly zero, such as that of attention's key bias, is all rounding.
    agreed = ~(gaps > tolerance * (sizes + 1e-2 * sizes.nan_to_num(0, 0, 0).max()))
    return {name for name, agrees in zip(names, agreed.tolist(), strict=True) if not agrees}

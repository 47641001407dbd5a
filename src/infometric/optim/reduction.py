"""Notice a loss that is a mean over positions, where the metric is their sum."""

import warnings

import torch
from torch import Tensor

from infometric.core.numerics import norm
from infometric.core.random import keyed_generator
from infometric.estimators.positions import Positions
from infometric.estimators.sampling import Factors
from infometric.estimators.tally import Tally
from infometric.optim.average import RunningMetric
from infometric.optim.observed import Observed

_SUSPECT = 0.5


def check_summed(
    average: RunningMetric, observed: Observed, gradient: Tensor, damping: float, extra: float
) -> None:
    """Warn if the gradient is smaller than the noise of the labels alone would make that of a sum.

    A mean over T positions divides its square by T^2. Both are weighed by the inverse metric, which
    levels the few directions in which a gradient is large for better reasons.
    """
    if observed.length <= 1:
        return
    noise = _noise(average, observed)
    found, least = (float(own @ average.solve(own, damping, extra)) for own in (gradient, noise))
    if found < _SUSPECT * least:
        warnings.warn(
            f"The loss looks like a mean over each example's {observed.length:,.0f} positions, PyTorch's "
            f"default: its gradient is {(found / least) ** 0.5:.2g} times what noise alone would give their "
            "sum. That makes the steps too short.\n"
            'If it is a mean, pass reduction="mean" to NaturalGradient; if not, reduction="sum".',
            stacklevel=5,
        )


def _noise(average: RunningMetric, observed: Observed) -> Tensor:
    """A draw of the gradient that labels from the model itself would give."""
    engine, geometry = average.engine, average.geometry
    family, layout = engine.runner.family, engine.layout
    total = torch.zeros(layout.size, dtype=layout.dtype, device=layout.device)
    with engine.eval_context():
        for number, batch in enumerate(observed.batches):
            output = engine.runner(batch)
            positions = Positions(output, family)
            generator = keyed_generator(output.values.device, number)
            factors = [Factors(own, positions, generator, Tally()) for own in (geometry, family)]
            pieces = []
            for rows in positions.chunks():
                own, score = (each.at(rows).probe(0, generator) for each in factors)
                # An energy score's gradient is about E F^-1 times the log loss's.
                pieces.append((rows, own * (norm(own) / (norm(score) or 1))))
            vector = positions.assemble(pieces).to(output.values)
            parts = torch.autograd.grad(
                output.values, list(engine.parameters.values()), vector, materialize_grads=True
            )
            total += layout.flatten(
                {n: part.to_dense() for n, part in zip(engine.parameters, parts, strict=True)}
            )
    return total / observed.examples

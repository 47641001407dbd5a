"""Warn about a loss that averages over each example's positions, when the metric sums over them.

A *position* is one prediction of an example, such as a token or a pixel.
"""

import warnings

import torch
from torch import Tensor

from infometric.core.numerics import norm
from infometric.core.random import keyed_generator
from infometric.estimators.positions import Positions
from infometric.estimators.sampling import Factors
from infometric.estimators.tally import Tally
from infometric.geometry.factors import Geometry
from infometric.geometry.families.base import Family
from infometric.optim.batches import ObservedBatches
from infometric.optim.running_metric import RunningMetric

_MIN_RATIO_TO_NOISE = 0.5  # below this |gradient|^2 / |label noise|^2, the loss looks like a mean


def warn_if_mean_reduction(
    running_metric: RunningMetric,
    observed: ObservedBatches,
    gradient: Tensor,
    relative_damping: float,
    absolute_damping: float,
) -> None:
    """Warn if the gradient is smaller than the noise of the labels alone would make that of a summed loss.

    A mean over T positions divides the gradient's squared norm by ``T^2``. Both norms are taken in the
    inverse metric, which evens out the few directions in which a gradient is large because the fit is poor.
    """
    positions = observed.mean_positions
    if positions <= 1:
        return

    def squared_norm(vector: Tensor) -> float:
        return float(vector @ running_metric.solve(vector, relative_damping, absolute_damping))

    noise = _label_noise_gradient(running_metric.geometry, observed)
    gradient_square = squared_norm(gradient)
    noise_square = squared_norm(noise)
    if gradient_square < _MIN_RATIO_TO_NOISE * noise_square:
        ratio = (gradient_square / noise_square) ** 0.5
        warnings.warn(
            f"The loss looks like a mean over each example's {positions:,.0f} positions, PyTorch's "
            f"default: its gradient is {ratio:.2g} times what noise alone would give their "
            "sum. That makes the steps too short.\n"
            'If it is a mean, pass reduction="mean" to NaturalGradient; if not, reduction="sum".',
            stacklevel=5,  # the caller of step(), beyond torch's two wrappers around it
        )


def _label_noise_gradient(geometry: Geometry, observed: ObservedBatches) -> Tensor:
    """A random flat gradient, as large as the summed loss's would be on labels from the model itself."""
    engine = observed.engine
    family = engine.runner.family
    layout = engine.layout
    parameters = list(engine.parameters.values())

    total = torch.zeros(layout.size, dtype=layout.dtype, device=layout.device)
    with engine.eval_context():
        for batch_index, batch in enumerate(observed.batches):
            output = engine.runner(batch)
            generator = keyed_generator(output.values.device, batch_index)
            grad_output = _output_noise(Positions(output, family), geometry, family, generator)
            grad_output = grad_output.to(output.values)

            gradients = torch.autograd.grad(output.values, parameters, grad_output, materialize_grads=True)
            named_gradients = zip(engine.parameters, gradients, strict=True)
            total += layout.flatten({name: gradient.to_dense() for name, gradient in named_gradients})
    return total / observed.examples


def _output_noise(
    positions: Positions, geometry: Geometry, family: Family, generator: torch.Generator
) -> Tensor:
    """A random gradient of the loss in a batch's outputs, for labels from the model itself.

    A *probe* of a matrix is a random vector with that covariance. One of the ``family``'s Fisher ``F`` has
    the covariance of the log loss's gradient. If the ``geometry`` is an energetic metric ``E``, an energy
    score's gradient is about ``E F^-1`` times that, so a probe of ``E`` is scaled by the ratio of the two
    probes' norms.
    """
    metric_factors = Factors(geometry, positions, generator, Tally())
    fisher_factors = Factors(family, positions, generator, Tally())

    row_vectors = []
    for rows in positions.chunks():
        metric_probe = metric_factors.at(rows).probe(skip=0, generator=generator)
        fisher_probe = fisher_factors.at(rows).probe(skip=0, generator=generator)
        scale = norm(metric_probe) / (norm(fisher_probe) or 1)
        row_vectors.append((rows, metric_probe * scale))
    return positions.assemble(row_vectors)

"""The probability that `NegativeHessian` is positive semidefinite on a data set.

This extends Soen and Sun's Theorem 10 from one input to a data set, whose Fisher has a far higher rank.
`infometric.bounds` defines the letters. A *position* is one prediction of an example, such as a token.
A *sweep* reads the whole data set once.
"""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from infometric.core.errors import check_count
from infometric.core.memory import require_memory
from infometric.core.numerics import to_float64
from infometric.core.random import keyed_generator, signs_like
from infometric.engine.second_order.derivatives import flat_gradient
from infometric.engine.second_order.units import natural_parameters, outputs_at
from infometric.estimators.base import require_passes
from infometric.estimators.hessian import MAX_PASSES
from infometric.estimators.probe import Exact
from infometric.geometry.factors import ExplicitFactor
from infometric.geometry.families.exponential import ExponentialFamily
from infometric.metric.checks import as_nonnegative
from infometric.model.runner import Forward
from infometric.run.sweeps import Run
from infometric.schedules.base import StepWithGraph
from infometric.theory.bounds.result import Bound, probability_bound
from infometric.theory.hessian_products import hessian_vector_products, mean_and_stderr
from infometric.theory.sweep import ClosedFormSweep

_SINGULAR_NOTE = (
    "The Fisher is singular in a direction in which the estimate has noise, so more samples do not help. "
    "Pass damping=..., or select fewer parameters."
)


def dataset_psd_probability(
    model: nn.Module,
    data: Any,
    family: str | ExponentialFamily,
    *,
    samples: int = 1,
    damping: float = 0.0,
    probes: int | None = 200,
    seed: int = 0,
    params: str | Sequence[str] | None = None,
    forward: Forward | None = None,
    batch_size: int | None = None,
    max_passes: int | None = MAX_PASSES,
    progress: bool | None = None,
) -> Bound:
    """A lower bound on the probability that a dense `NegativeHessian` of a data set is positive semidefinite.

        1 - E|W D W|_F^2 / N,      W = (F + damping Id)^(-1/2)

    Here ``D`` is the estimate's deviation from the Fisher ``F`` with one label for each position. The damped
    estimate can be indefinite only if ``W D W`` has an eigenvalue below -1, so this is Markov's inequality.

    The bound rises towards 1 with more examples. It is at least that of Soen and Sun's Theorem 10
    (`psd_probability`), which takes the smallest eigenvalue of ``F`` in every direction. Directions in which
    both ``F`` and ``D`` vanish, as when all of a softmax's logits shift together, are left out.

    Args:
        model: The model, as for `fisher`. Its dense Fisher must fit in memory.
        data: The inputs, in any form that `fisher` reads.
        family: The distribution that the model's output describes. It must be an exponential family.
        samples: N, the number of labels for each position.
        damping: What is added to the estimate's diagonal.
        probes: The number of Hessian-vector products for each batch, from which the bound is estimated with
            a ``stderr``. None computes it exactly, with a product for each parameter, example and output.
        seed: The seed of the probes.
        params: Names or glob patterns of the parameters to include.
        forward: ``forward(model, batch)``, for a model that needs a call of its own.
        batch_size: The size of the batches into which a tensor, mapping or Dataset is split.
        max_passes: Refuse a batch that needs more backward passes than this. None lifts the limit.
        progress: Whether to show a progress bar.

    Example:
        >>> import torch, infometric as im
        >>> im.bounds.dataset_psd_probability(torch.nn.Linear(3, 4), torch.randn(50, 3), "categorical").value
        1.0
    """
    check_count("samples", samples)
    check_count("seed", seed, least=0)
    if probes is not None:
        check_count("probes", probes, least=2)
    damping = as_nonnegative("damping", damping)

    sweep = ClosedFormSweep(model, data, family, params, forward, batch_size, max_passes, progress, seed)
    sweep.cache_data()
    deviation = _WhitenedDeviation(sweep, damping, probes)
    sweep.for_each_batch(deviation.add_batch, second_order=True)

    if deviation.acts_on_null_space:
        return Bound(0.0, vacuous=True, note=_SINGULAR_NOTE)
    if probes is None:
        return probability_bound(float(deviation.squared_norms) / sweep.examples**2, samples)
    failure_bound, stderr = mean_and_stderr(deviation.squared_norms / sweep.examples**2)
    return probability_bound(failure_bound, samples, stderr)


class _WhitenedDeviation:
    """Sums ``E|W D W|_F^2`` over the examples, where an example's deviation ``D`` is ``-delta . H``.

    Building it takes one pass over the data, for the exact Fisher from which ``W`` follows.

    Attributes:
        squared_norms: Each probe's estimate of the sum, ``(probes,)``; or the exact sum, ``(1,)``.
    """

    def __init__(self, sweep: ClosedFormSweep, damping: float, probes: int | None) -> None:
        self._sweep = sweep
        self._probes = probes
        self._eps = max(torch.finfo(dtype).eps for dtype in sweep.engine.dtypes)

        layout = sweep.engine.layout
        description = f"whitening a matrix over {layout.size:,} parameters"
        require_memory(48 * layout.size**2, layout.device, description, "Select fewer with params=[...].")
        run = Run(sweep.engine, sweep.source, sweep.family, Exact(sweep.max_passes), progress=False)
        fisher = to_float64(run.compute("dense").to_dense())
        fisher.diagonal().add_(damping)

        # Scale to a unit diagonal, so that the parameters' units do not decide which eigenvalues are zero.
        scales = fisher.diagonal().rsqrt().nan_to_num(posinf=1.0)
        eigenvalues, eigenvectors = torch.linalg.eigh(fisher.mul_(scales).mul_(scales[:, None]))
        is_nonzero = eigenvalues > 8 * torch.finfo(layout.dtype).eps * eigenvalues[-1]

        self._axes = eigenvectors.T * scales  # one row for each eigenvector, (P, P)
        self._null_and_range = torch.stack([~is_nonzero, is_nonzero])  # masks of the axes, (2, P)
        self._whitening = self._axes[is_nonzero] * eigenvalues[is_nonzero, None].rsqrt()  # W, (rank, P)

        self.squared_norms = fisher.new_zeros(probes or 1)
        # The squared norms of D times a random vector of the Fisher's null space, and times one of its range.
        self._null_and_range_norms = fisher.new_zeros(2)

    @property
    def acts_on_null_space(self) -> bool:
        """Whether ``D`` is nonzero on the Fisher's null space, by more than rounding."""
        on_null_space, on_range = self._null_and_range_norms
        return bool(on_null_space > self._eps * on_range)

    def add_batch(self, step: StepWithGraph) -> None:
        """Add the examples of one batch.

        ``I`` is factored into columns whose outer products sum to it. A *probe*, their sum with random signs,
        has the same covariance as a label's residual ``delta``, so it takes its place. One probe serves all
        examples at once: their signs are independent, so the products of different examples' terms have mean
        zero.
        """
        family = self._sweep.family
        whitening = self._whitening
        parameters = list(step.parameters.values())
        outputs = outputs_at(step.evaluation.output.values, step.positions.rows)
        natural = natural_parameters(family, outputs)
        factor = ExplicitFactor.of_matrices(family.cumulants(outputs).tensor(order=2), like=natural)
        generator = keyed_generator(natural.device, step.generator.initial_seed())

        passes = natural.numel() * (1 + len(whitening)) if self._probes is None else 2 * self._probes
        require_passes("The bound", self._sweep.max_passes, passes)

        def deviation_times(residual: Tensor, vectors: Tensor) -> Tensor:
            """The products of ``residual . H`` with ``vectors (K, P)``."""
            gradient = flat_gradient(natural, parameters, residual, create_graph=True)
            return hessian_vector_products(gradient, parameters, vectors)

        def random_signs(count: int) -> Tensor:
            return signs_like(natural.new_empty(1, count), generator).to(whitening)

        null_and_range_vectors = (random_signs(len(self._axes)) * self._null_and_range) @ self._axes
        products = deviation_times(factor.probe(skip=0, generator=generator), null_and_range_vectors)
        self._null_and_range_norms += (products @ self._axes.T).square().sum(1)
        if len(whitening) == 0:
            return

        if self._probes is None:
            for residual in _columns_at_single_positions(factor):
                self.squared_norms += (deviation_times(residual, whitening) @ whitening.T).square().sum()
            return

        for probe in range(self._probes):
            residual = factor.probe(skip=0, generator=generator)
            products = deviation_times(residual, random_signs(len(whitening)) @ whitening)
            self.squared_norms[probe] += (products @ whitening.T).square().sum()


def _columns_at_single_positions(factor: ExplicitFactor) -> Iterator[Tensor]:
    """Each column of the factor at each position, with zeros at all other positions."""
    for column in factor.vectors:
        for position in range(len(column)):
            single = torch.zeros_like(column)
            single[position] = column[position]
            yield single

"""Theorem 10 for a data set, whose Fisher has far fewer null directions than one input's."""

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
from infometric.metric.solvers import as_amount
from infometric.model.outputs import Forward
from infometric.run.sweeps import Run
from infometric.schedules.base import LiveStep
from infometric.theory.bounds import Bound, chance
from infometric.theory.products import mean_and_error, products
from infometric.theory.survey import Survey

_SINGULAR = (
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

    Here ``D`` is the estimate's deviation from the Fisher ``F`` with one label per position. The damped
    estimate can be indefinite only if ``W D W`` has an eigenvalue below -1, so this is Markov's inequality.
    It is at least the bound of Theorem 10, which has ``lambda_min(F)`` in every direction, and what it
    subtracts falls as the examples grow. Directions in which both ``F`` and ``D`` vanish, as when all of a
    softmax's logits shift together, are left out.

    Args:
        model: As for `variance`, like the other arguments that it has. ``F`` must fit in memory.
        data: The inputs.
        family: What the output means.
        samples: N, the labels per position.
        damping: What is added to the estimate's diagonal.
        probes: Hessian-vector products per batch, from which the bound is estimated with a ``stderr``.
            None computes it exactly, in a product for each parameter, example and output.
        seed: The seed of the probes.
        params: Names or glob patterns.
        forward: How to call the model.
        batch_size: How to split a whole tensor, mapping or Dataset.
        max_passes: Refuse a batch that needs more backward passes. None lifts the limit.
        progress: Whether to show a bar.

    Example:
        >>> import torch, infometric as im
        >>> im.bounds.dataset_psd_probability(torch.nn.Linear(3, 4), torch.randn(50, 3), "categorical").value
        1.0
    """
    check_count("samples", samples)
    check_count("seed", seed, least=0)
    if probes is not None:
        check_count("probes", probes, least=2)
    damping = as_amount("damping", damping)
    survey = Survey(model, data, family, params, forward, batch_size, max_passes, progress, seed)
    survey.keep_data()
    noise = _Noise(survey, damping, probes)
    survey.visit(noise.add, second=True)
    if noise.leaks:
        return Bound(0.0, True, _SINGULAR)
    if probes is None:
        return chance(float(noise.squares) / survey.examples**2, samples)
    risk, stderr = mean_and_error(noise.squares / survey.examples**2)
    return chance(risk, samples, stderr)


class _Noise:
    """The sum of the examples' ``E|W D W|_F^2``, for each probe or exactly."""

    def __init__(self, survey: Survey, damping: float, probes: int | None) -> None:
        self._survey, self._probes, layout = survey, probes, survey.engine.layout
        what = f"whitening a matrix over {layout.size:,} parameters"
        require_memory(48 * layout.size**2, layout.device, what, "Select fewer with params=[...].")
        run = Run(survey.engine, survey.source, survey.family, Exact(survey.max_passes), progress=False)
        fisher = to_float64(run.compute("dense").to_dense())
        fisher.diagonal().add_(damping)
        scales = fisher.diagonal().rsqrt().nan_to_num(posinf=1.0)  # so that units do not decide what is zero
        values, vectors = torch.linalg.eigh(fisher.mul_(scales).mul_(scales[:, None]))
        self._eps = max(torch.finfo(dtype).eps for dtype in survey.engine.dtypes)
        kept = values > 8 * torch.finfo(layout.dtype).eps * values[-1]
        self._axes, self._null = vectors.T * scales, ~kept
        self._whiten = self._axes[kept] * values[kept, None].rsqrt()
        self.squares, self._sizes = fisher.new_zeros(probes or 1), fisher.new_zeros(2)

    @property
    def leaks(self) -> bool:
        """Whether ``D`` acts on the null directions by more than rounding."""
        return bool(self._sizes[0] > self._eps * self._sizes[1])

    def add(self, step: LiveStep) -> None:
        """Take in a batch. Under random signs, the products of different examples' terms have mean zero."""
        parameters, whiten = list(step.parameters.values()), self._whiten
        outputs = outputs_at(step.evaluation.output.values, step.positions.rows)
        natural = natural_parameters(self._survey.family, outputs)
        factor = ExplicitFactor.of_matrices(self._survey.family.cumulants(outputs).tensor(2), natural)
        generator = keyed_generator(natural.device, step.generator.initial_seed())
        passes = 2 * self._probes if self._probes else natural.numel() * (1 + len(whiten))
        require_passes("The bound", self._survey.max_passes, passes)

        def images(vector: Tensor, rows: Tensor) -> Tensor:
            return products(flat_gradient(natural, parameters, vector, again=True), parameters, rows)

        def signs(count: int) -> Tensor:
            return signs_like(natural.new_empty(1, count), generator).to(whiten)

        mixed = signs(len(self._axes)) * torch.stack([self._null, ~self._null]) @ self._axes
        self._sizes += (images(factor.probe(0, generator), mixed) @ self._axes.T).square().sum(1)
        if not len(whiten):
            return
        for number in range(self._probes or 0):
            found = images(factor.probe(0, generator), signs(len(whiten)) @ whiten)
            self.squares[number] += (found @ whiten.T).square().sum()
        for vector in () if self._probes else _one_by_one(factor):
            self.squares += (images(vector, whiten) @ whiten.T).square().sum()


def _one_by_one(factor: ExplicitFactor) -> Iterator[Tensor]:
    """Each column at each position, with zeros at the other positions."""
    for column in factor.vectors:
        for position in range(len(column)):
            alone = torch.zeros_like(column)
            alone[position] = column[position]
            yield alone

"""The implicit structure: the whole matrix, never stored, at one sweep over the data for each product."""

import math
from collections.abc import Iterator
from contextlib import AbstractContextManager
from dataclasses import replace

import torch
from torch import Tensor

from infometric.accumulate.base import Sweeper, require_replay, sweep_again
from infometric.accumulate.dense import DenseAccumulator
from infometric.accumulate.diagonal import DiagonalAccumulator
from infometric.accumulate.products import (
    GradientProducts,
    RandomCombinations,
    TangentProducts,
)
from infometric.accumulate.witness import Evidence, Witness
from infometric.core.errors import ArgumentError
from infometric.core.random import as_global, keyed_generator
from infometric.estimators.base import Estimator, Squares, Step, Term
from infometric.metric.base import Metric
from infometric.metric.solvers import (
    ConjugateGradients,
    Solution,
    SolveError,
    default_rtol,
    require_finite,
    symmetric,
)
from infometric.schedules.adaptive import Adaptive

_ROWS_AT_ONCE = 32  # each keeps a batch's outputs alive twice
_NO_TANGENTS = (
    "Products go by way of per-example gradients, which is slow: forward-mode differentiation does not cover "
    "this model. Look for custom autograd functions, gradient hooks, checkpointing or sparse gradients."
)


class Implicit(Metric):
    """A metric that keeps the model and the data instead of the matrix. Neither may change."""

    structure = "implicit"

    def __init__(self, run: Sweeper, diagonal: Metric, evidence: Evidence) -> None:
        super().__init__(diagonal.layout, diagonal.provenance, diagonal.stderr())
        self._run, self._evidence, self._diagonal = run, evidence, diagonal.diagonal()
        self._trace, self._scale, self._tangents = diagonal.trace(), 1.0, True
        kind = run.layout.device.type  # the model is to run as it did, wherever a product is asked for
        self._autocast = kind, torch.get_autocast_dtype(kind), torch.is_autocast_enabled(kind)

    def diagonal(self) -> dict[str, Tensor]:
        return dict(self._diagonal)

    @torch.inference_mode(False)
    def to_dense(self) -> Tensor:
        self._replay(whole := _WholeMatrix(self._run.layout))
        return self.layout.cast(whole.sums["matrix"].total(self._scale / self.examples))

    def _apply(self, rows: Tensor) -> Tensor:
        plain = require_finite(rows.detach(), "The vector", "Check where it comes from.")
        sizes = plain.abs().amax(1, keepdim=True).clamp_min(torch.finfo(plain.dtype).tiny)
        units = self._run.layout.cast(plain / sizes)  # in range for the model, whatever its type
        products = torch.cat([self._multiply(some) for some in units.split(_ROWS_AT_ONCE)])
        require_finite(products, "The product", "Rescale the inputs or the outputs, or use model.double().")
        return symmetric(rows, self.layout.cast(products).mul_(sizes * self._scale), self._apply)

    def _solve(self, rows: Tensor, damping: float, solver: ConjugateGradients) -> Solution[Tensor]:
        coarsest = max(default_rtol(self._run.layout.dtype), default_rtol(self.layout.dtype))
        coarsest = max(coarsest, 8 * self._evidence.tolerance)  # for a model in half precision
        return super()._solve(rows, damping, replace(solver, rtol=solver.rtol or coarsest))

    @torch.inference_mode(False)
    def _sample(self, n: int, damping: float, generator: torch.Generator) -> Tensor:
        """Solve for a draw whose covariance is ``G + damping Id`` (Papandreou and Yuille, 2010)."""
        if not damping:
            raise SolveError("An implicit metric may be singular.\nPass a positive damping=... to sample.")
        draws = self._noise(n, generator).mul_(math.sqrt(damping))
        for number, some in enumerate(draws.split(_ROWS_AT_ONCE)):
            self._replay(
                found := RandomCombinations(self._run.layout, len(some), generator.initial_seed() + number)
            )
            some += self.layout.cast(found.sums["rows"].total(math.sqrt(self._scale / self.examples)))
        return self._solve(draws, damping, ConjugateGradients()).value

    def _convert(self, factor: float) -> None:
        self._scale *= factor
        self._diagonal = {name: self.layout.cast(part) * factor for name, part in self._diagonal.items()}

    @torch.inference_mode(False)
    def _multiply(self, rows: Tensor) -> Tensor:
        rows = rows.clone() if rows.is_inference() else rows
        if self._tangents and (products := self._by_tangents(rows)) is not None:
            return products
        self._replay(found := GradientProducts(self._run.layout, rows))
        if self._tangents:
            self._tangents, self.provenance = False, self.provenance.noting(_NO_TANGENTS)
        return found.sums["rows"].total(1 / self.examples)

    def _by_tangents(self, rows: Tensor) -> Tensor | None:
        try:
            self._replay(found := TangentProducts(self._run.layout, rows))
        except torch.OutOfMemoryError:
            raise
        except RuntimeError:  # no forward mode for some operation; any other cause shows again without it
            return None
        products, energies = (found.sums[key].total(1 / self.examples) for key in ("rows", "energies"))
        return products if self._agree(rows, products, energies) else None

    def _agree(self, rows: Tensor, products: Tensor, energies: Tensor) -> bool:
        """Whether ``v . G v`` is the mean of ``(z . J v)^2``, as it is if both modes have the same ``J``.

        They do not where the model has a gradient hook, or runs a part under ``no_grad``.
        """
        lengths, tolerance = rows.norm(dim=1), 10 * self._evidence.tolerance
        floor = tolerance * lengths * self._trace  # for a vector in the null space
        scales = lengths * (products.norm(dim=1) + floor)
        return bool((((rows * products).sum(1) - energies).abs() <= tolerance * scales).all())

    def _replay(self, witness: Witness) -> None:
        with _same_shuffle(), torch.autocast(*self._autocast):
            sweep_again(self._run, witness, self.provenance)
        self._evidence.check(witness)


class _FirstSweep(DiagonalAccumulator, Witness):
    """The diagonal with its error bars, and the evidence that later sweeps are held to."""

    accepts = (Squares,)

    def terms(self, estimator: Estimator, step: Step) -> Iterator[Term]:
        for term in super().terms(estimator, step):
            assert isinstance(term, Squares)
            self.record("drawn", any(isinstance(noise, Tensor) or noise for noise in term.noise))
            yield term
            del term


class _WholeMatrix(DenseAccumulator, Witness):
    """The matrix written out, with evidence that it is still the same."""


def _same_shuffle() -> AbstractContextManager[None]:
    """Give a loader that shuffles or augments by torch's global state the same state in every sweep."""
    return as_global(keyed_generator(torch.device("cpu"), 0))


def build(run: Sweeper) -> Metric:
    """Sweep the data once, for the diagonal."""
    require_replay(run, "implicit", instead="kfac")
    if isinstance(run.estimator, Adaptive):
        raise ArgumentError(
            "Adaptive would choose other directions in each product of an implicit metric.\n"
            "Use im.Exact(), whose products cost no more, or im.Probe()."
        )
    first = _FirstSweep(run.layout, run.error)
    with _same_shuffle():
        diagonal = first.finalize(run.sweep(first))
    return Implicit(run, diagonal, Evidence.of(first))

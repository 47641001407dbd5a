"""The optimizer's metric: measured on batches, averaged over steps, and inverted on demand.

The metric is ``G = mean(J^T M J)``, for the model's Jacobian ``J`` and a matrix ``M`` in output space. For
the Fisher, ``M`` is the Fisher information of the output distribution.
"""

from collections.abc import Sequence
from dataclasses import asdict
from typing import Any, NamedTuple

from torch import Tensor

from infometric.accumulate.base import Accumulator
from infometric.core.numerics import norm
from infometric.core.provenance import Provenance
from infometric.core.random import keyed_generator
from infometric.core.structures import STRUCTURES
from infometric.engine.engine import Engine
from infometric.geometry.factors import Geometry
from infometric.metric.base import Metric
from infometric.metric.solvers import Operator, SolveError
from infometric.optim.direction import mean_eigenvalue
from infometric.optim.exact.measurement import MeasurementPlan
from infometric.optim.exact.preconditioners import preconditioner
from infometric.optim.exact.solve import RowAccumulator
from infometric.run.source import Source
from infometric.run.sweeps import Run, accumulator_of
from infometric.schedules.base import StepWithGraph


class _CachedInverse(NamedTuple):
    """The metric's preconditioner, and the relative and absolute damping that it was built with."""

    dampings: tuple[float, float]
    apply: Operator


class RunningMetric:
    """An exponential moving average of the metric ``G``, which can solve for a direction.

    Attributes:
        engine: The model. All measurements share it, so that the model is checked only once.
        geometry: Gives ``M`` at any output of the model.
        kind: ``"Fisher"``, or ``"energetic"`` if ``M`` comes from a distance between outcomes.
        structure: How the latest measurement represents ``G``: a key of `STRUCTURES`, such as ``"kfac"``.
        metric: The average so far; None before the first measurement.
        output_trace: The average trace of ``M``, per example. A step ``v`` that moves each output by about
            ``r`` has a ``v^T G v`` of about ``r**2`` times this.
    """

    def __init__(self, engine: Engine, geometry: Geometry, structure: str) -> None:
        self.engine = engine
        self.geometry = geometry
        self.kind = "Fisher" if geometry is engine.runner.family else "energetic"
        self.structure = structure
        self.metric: Metric | None = None
        self.output_trace = 0.0
        self._sums: Accumulator | None = None  # None unless the metric can be averaged with the next one
        self._inverse: _CachedInverse | None = None

    def measure(self, batches: Sequence[Any], plan: MeasurementPlan, decay: float, seed: int) -> None:
        """Add a measurement on some batches, after multiplying the weight of all earlier ones by ``decay``.

        If a batch raises an error, the average stays as it was.
        """
        source = Source(batches, replayable=True, length=len(batches))
        run = Run(
            self.engine,
            source,
            self.geometry,
            plan.estimator,
            seed=seed,
            progress=False,
            kind=self.kind,
            for_user=False,
        )
        batch_traces: list[float] = []

        def record_trace(step: StepWithGraph) -> None:
            batch_traces.append(_estimate_output_trace(step, seed, batch_index=len(batch_traces)))

        structure = plan.structure
        if not STRUCTURES[structure].blocks:  # a matrix-free metric has no sums to average
            metric = run.compute(structure, record_trace)
            self._set_average(structure, metric, sum(batch_traces) / metric.examples, sums=None)
            return

        layout = self.engine.layout
        sums = (
            RowAccumulator(layout, plan.kept_gradients)
            if plan.kept_gradients
            else accumulator_of(structure)(layout)
        )
        provenance = run.sweep(sums, record_trace)
        trace_sum = sum(batch_traces)

        if self._sums is not None and decay and structure == self.structure:
            self._sums.decay(decay)
            trace_sum += self._sums.example_count * self.output_trace
            self._sums.merge(sums)
            sums = self._sums

        metric = sums.finalize(provenance)
        # A `RowAccumulator` cannot be averaged with later measurements, so it is not kept.
        self._set_average(
            structure, metric, trace_sum / sums.example_count, sums=None if plan.kept_gradients else sums
        )

    def solve(self, gradient: Tensor, relative_damping: float, absolute_damping: float) -> Tensor:
        """The direction ``(G + damping Id)^-1 gradient`` for a flat gradient, as `preconditioner` gives it.

        The damping is ``relative_damping`` times the mean eigenvalue of ``G``, plus ``absolute_damping``,
        such as the curvature of weight decay.
        """
        dampings = (relative_damping, absolute_damping)
        with self.engine.runner.autocast_only_in_forward():
            if self._inverse is None or self._inverse.dampings != dampings:
                self._inverse = _CachedInverse(dampings, self._invert(*dampings))
            return self._inverse.apply(gradient[None])[0]

    def state_dict(self) -> dict[str, Any]:
        """A copy of the average, as tensors and plain values; empty if no later step can use the metric.

        The inverse is left out, since it follows from the rest.
        """
        if self._sums is None or self.metric is None:
            return {}
        sums = {name: tensor.clone() for name, tensor in self._sums.state_dict().items()}
        return {"sums": sums, "provenance": asdict(self.metric.provenance), "trace": self.output_trace}

    def load_state_dict(self, state: dict[str, Any], structure: str) -> None:
        """Restore an average of this ``structure`` from the result of `state_dict`."""
        if not state:
            self._set_average(structure, metric=None, output_trace=0.0, sums=None)
            return
        sums = accumulator_of(structure)(self.engine.layout)
        sums.load_state_dict(state["sums"])
        metric = sums.finalize(Provenance(**state["provenance"]))
        self._set_average(structure, metric, state["trace"], sums)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_inverse": None}  # a closure cannot be pickled, and `solve` rebuilds it

    def _set_average(
        self, structure: str, metric: Metric | None, output_trace: float, sums: Accumulator | None
    ) -> None:
        self.structure = structure
        self.metric = metric
        self.output_trace = output_trace
        self._sums = sums
        self._inverse = None

    def _invert(self, relative_damping: float, absolute_damping: float) -> Operator:
        assert self.metric is not None
        damping = relative_damping * mean_eigenvalue(self.metric) + absolute_damping
        if not damping:
            raise SolveError(
                "The metric is zero where the gradient is not: the outputs are saturated, or the batch "
                "does not use the parameters.\nObserve the batch of the loss, or rescale the inputs."
            )
        return preconditioner(self.metric, damping)


def _estimate_output_trace(step: StepWithGraph, seed: int, batch_index: int) -> float:
    """The trace of ``M``, summed over a batch, as ``|z|^2`` for a *probe*: a random ``z`` of covariance M.

    It only sets a scale, so one probe for each position (each prediction, such as a token) is precise enough.
    """
    generator = keyed_generator(step.generator.device, seed, batch_index)
    squared_norms = []
    for rows in step.positions.chunks():
        probe = step.factor(rows).probe(skip=0, generator=generator)
        weighted_probe = step.positions.apply_weights(rows, probe)
        squared_norms.append(norm(weighted_probe) ** 2)
    return sum(squared_norms)

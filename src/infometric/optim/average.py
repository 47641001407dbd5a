"""The optimizer's metric: measured on the observed batches, averaged, and inverted when it changes."""

from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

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
from infometric.optim.direction import mean_eigenvalue, preconditioner
from infometric.optim.exact import RowAccumulator
from infometric.optim.method import Method
from infometric.run.source import Source
from infometric.run.sweeps import Run, accumulator_of
from infometric.schedules.base import LiveStep


class RunningMetric:
    """A running average of a metric.

    Attributes:
        engine: The model, which is checked only once.
        kind: ``"Fisher"`` or ``"energetic"``.
        structure: That of the last measurement.
        metric: The average so far; None before the first measurement.
        output_trace: The average trace of the matrix in output space, per example. A step that moves
            the outputs by ``r`` has a ``v^T G v`` of about ``r**2`` times this.
    """

    _inverse: tuple[tuple[float, float], Operator] | None  # with the dampings that it is for

    def __init__(self, engine: Engine, geometry: Geometry, structure: str) -> None:
        self.engine, self.geometry = engine, geometry
        self.kind = "Fisher" if geometry is engine.runner.family else "energetic"
        self.load_state_dict({}, structure)

    def measure(self, batches: Sequence[Any], method: Method, decay: float, seed: int) -> None:
        """Add batches, after weighing all earlier ones by ``decay``. A batch that fails changes nothing."""
        source, traces = Source(batches, replayable=True, length=len(batches)), list[float]()
        run = Run(self.engine, source, self.geometry, method.estimator, None, seed, False, self.kind)

        def watch(step: LiveStep) -> None:
            """From one probe per position: a scale needs no more."""
            generator, positions = keyed_generator(step.generator.device, seed, len(traces)), step.positions
            probes = (
                positions.apply_weights(rows, step.factor(rows).probe(0, generator))
                for rows in positions.chunks()
            )
            traces.append(sum(norm(probe) ** 2 for probe in probes))

        structure, layout = method.structure, self.engine.layout
        if not STRUCTURES[structure].blocks:
            metric = run.compute(structure, watch)
            self._adopt(structure, metric, sum(traces) / metric.examples, None)
            return
        sums = RowAccumulator(layout, method.rows) if method.rows else accumulator_of(structure)(layout)
        provenance, trace = run.sweep(sums, watch), sum(traces)
        if self._sums is not None and decay and structure == self.structure:
            self._sums.decay(decay)
            trace += self._sums.weight * self.output_trace
            self._sums.merge(sums)
            sums = self._sums
        self._adopt(structure, sums.finalize(provenance), trace / sums.weight, None if method.rows else sums)

    def solve(self, gradient: Tensor, relative_damping: float, extra: float) -> Tensor:
        """The direction for a flat gradient. ``extra`` is absolute damping, such as weight decay's."""
        with self.engine.runner.confining_autocast():
            if self._inverse is None or self._inverse[0] != (relative_damping, extra):
                self._inverse = (relative_damping, extra), self._invert(relative_damping, extra)
            return self._inverse[1](gradient[None])[0]

    def state_dict(self) -> dict[str, Any]:
        """Copies of all that outlives a step, as tensors and plain values. The inverse follows from it."""
        if self._sums is None or self.metric is None:
            return {}
        sums = {name: tensor.clone() for name, tensor in self._sums.state_dict().items()}
        return {"sums": sums, "provenance": asdict(self.metric.provenance), "trace": self.output_trace}

    def load_state_dict(self, state: dict[str, Any], structure: str) -> None:
        """The inverse of `state_dict`."""
        if not state:
            self._adopt(structure, None, 0.0, None)
            return
        sums = accumulator_of(structure)(self.engine.layout)
        sums.load_state_dict(state["sums"])
        self._adopt(structure, sums.finalize(Provenance(**state["provenance"])), state["trace"], sums)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_inverse": None}

    def _adopt(self, structure: str, metric: Metric | None, trace: float, sums: Accumulator | None) -> None:
        self.structure, self.metric, self.output_trace, self._sums = structure, metric, trace, sums
        self._inverse = None

    def _invert(self, relative_damping: float, extra: float) -> Operator:
        assert self.metric is not None
        if not (damping := relative_damping * mean_eigenvalue(self.metric) + extra):
            raise SolveError(
                "The metric is zero where the gradient is not: the outputs are saturated, or the batch "
                "does not use the parameters.\nObserve the batch of the loss, or rescale the inputs."
            )
        return preconditioner(self.metric, damping)

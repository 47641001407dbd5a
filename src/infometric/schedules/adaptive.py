"""`Adaptive`: an estimator that runs backward passes until the Fisher's diagonal is accurate enough.

With ``error="dataset"``, it works on one *pool*, a few consecutive batches, at a time (`pool`):

1. A *pilot pass* estimates how much variance each example would add (`pilot`). It is a trial with a *probe*,
   a backward pass of a random vector. The examples whose outputs promised little variance keep that probe,
   and are done (`keeping`).
2. The variance that the target still allows (`budget`) is shared out, which gives each other example its
   number of backward passes (`allocation`).
3. Those passes are run. If the measured variance is too large after all, they are undone and run again
   with more (`controller`).

With ``error="population"``, all examples get the same passes, and it stops reading once there are enough.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from numbers import Real
from statistics import NormalDist
from typing import Any, Literal

from infometric.accumulate.base import Accumulator
from infometric.accumulate.error_bars import ErrorBarAccumulator
from infometric.core.errors import ArgumentError, check_choice, check_count
from infometric.core.wording import Phrase
from infometric.engine.engine import Engine, Evaluation
from infometric.estimators.base import Assessment
from infometric.estimators.probe import Probe
from infometric.estimators.tally import Tally
from infometric.metric.summary import format_percent
from infometric.model.batches import batch_signature, copy_to
from infometric.schedules.allocation import FloatArray
from infometric.schedules.base import FixedSchedule, Round, Schedule, StepWithGraph
from infometric.schedules.budget import VarianceBudget
from infometric.schedules.controller import PoolController, one_probe_suffices
from infometric.schedules.keeping import Keeping
from infometric.schedules.pilot import PilotPass, pilot_probes
from infometric.schedules.pool import Pool
from infometric.schedules.tails import traces

#: Makes the step of an evaluation. The integer selects its random stream.
MakeStep = Callable[[Evaluation, int], StepWithGraph]

_MIN_POPULATION_EXAMPLES = 500  # before the variance between examples is trusted
_STOPS_EARLY_NOTE = (
    "Reading stops once there are enough examples. That assumes a random order, and that no rare examples "
    "outweigh those that were read."
)


@dataclass(frozen=True)
class Adaptive:
    """Spend backward passes where the variance is, until the diagonal is within ``rtol``.

    A pilot pass shows how much each example matters. For those that matter little, its one probe is enough.
    The others get exact directions, and sequences get more probes. No example is left out. If the
    result turns out too noisy, more passes follow. So without ``max_passes`` it always converges, at worst
    at the cost of `Exact`. It reads the data once, so a stream will do.

    ``rtol`` bounds the error in the Euclidean norm, so small elements may be much further off.
    ``Metric.converged`` says whether the bound was met.

    With ``error="population"`` it stops reading once it has enough examples, so the data must be shuffled.
    That error is estimated from the examples seen: rare ones that would outweigh them all can be missed.

    Args:
        rtol: The relative error to stay within.
        confidence: The probability with which to stay within it.
        max_passes: The most backward passes for any example, besides the pilot pass. None sets no limit.
        per: What is held to ``rtol``: the whole ``"model"``, or each ``"parameter"`` by itself.
    """

    rtol: float = 0.05
    confidence: float = 0.95
    max_passes: int | None = None
    per: Literal["model", "parameter"] = "model"

    any_geometry = True

    def __post_init__(self) -> None:
        for name, value in (("rtol", self.rtol), ("confidence", self.confidence)):
            if not isinstance(value, Real) or not 0 < float(value) < 1:
                raise ArgumentError(f"{name} must lie between 0 and 1, as 0.05 does for 5%, not {value!r}.")
        if self.max_passes is not None:
            check_count("max_passes", self.max_passes)
        check_choice("per", self.per, ("model", "parameter"))

    def __repr__(self) -> str:
        # Checkpoints identify their estimator by this text, and the earliest ones have no `per`.
        arguments = f"rtol={self.rtol!r}, confidence={self.confidence!r}, max_passes={self.max_passes!r}"
        if self.per != "model":
            arguments += f", per={self.per!r}"
        return f"Adaptive({arguments})"

    @property
    def target(self) -> float:
        """The root-mean-square error at which the real error is within ``rtol`` with the given confidence.

        The error is nearly normal, and the norm of a normal vector has its heaviest tail when all the
        variance lies in one direction (Szekely and Bakirov, 2003, for a confidence above 0.79).
        """
        return self.rtol / NormalDist().inv_cdf((1 + max(self.confidence, 0.79)) / 2)


def schedule_for(goal: Adaptive, accumulator: Accumulator, engine: Engine, make_step: MakeStep) -> Schedule:
    """The schedule that reaches ``goal``, as measured by the error bars of ``accumulator``."""
    if accumulator.repeatable:
        raise ArgumentError(
            "Adaptive would choose other directions in each product of an implicit metric.\n"
            "Use im.Exact(), whose products cost no more, or im.Probe()."
        )
    if not isinstance(accumulator, ErrorBarAccumulator) or accumulator.error is None:
        raise ArgumentError(
            "Adaptive steers by error bars, and these settings have none.",
            remedy=Phrase(
                "Use {structure} with {error}, or {probe}.",
                structure=("diagonal", "block", "dense"),
                error=("dataset", "population"),
            ),
        )

    budget = VarianceBudget(accumulator, goal.target, per_parameter=goal.per == "parameter")
    if accumulator.error == "population":
        return _PopulationSchedule(goal, budget)
    return _DatasetSchedule(goal, budget, Pool(engine), make_step, pilot_probes(engine.layout))


class _PopulationSchedule(FixedSchedule):
    """Gives all examples the same few passes, and stops reading once the error is small enough.

    More examples reduce both the estimator's noise and the population's, so they beat more passes.
    """

    def __init__(self, goal: Adaptive, budget: VarianceBudget) -> None:
        passes = min(2, goal.max_passes or 2)
        super().__init__(Probe(passes), budget.accumulator)
        self._goal = goal
        self._budget = budget

    def read(self, batches: Iterable[Any]) -> Iterator[Any]:
        for batch in batches:
            yield batch
            has_enough_examples = self.accumulator.example_count >= _MIN_POPULATION_EXAMPLES
            if has_enough_examples and self._budget.error_over_target().max() <= 1:
                return

    def assess(self, tally: Tally) -> Assessment:
        note = _shortfall_note(self._goal, self._budget, "More examples are needed.")
        return Assessment(notes=(note or _STOPS_EARLY_NOTE,), converged=note is None)


@dataclass
class _DatasetSchedule(Schedule):
    """Runs the pilot pass on each batch and adds it to the pool. A `PoolController` finishes a full pool.

    Attributes:
        probes: The number of probes in the pilot pass.
        pilot: The pilot pass's statistics for the current pool; None until a batch has had one.
        keeping: Chooses which probes of that pilot pass are kept; None until it is asked.
    """

    goal: Adaptive
    budget: VarianceBudget
    pool: Pool
    make_step: MakeStep
    probes: int
    pilot: PilotPass | None = None
    keeping: Keeping | None = None

    def held(self) -> int:
        return len(self.pool)

    def read(self, batches: Iterable[Any]) -> Iterator[Any]:
        # A stream may fill the same tensors again, so a batch that could be held back is copied.
        is_stream = not isinstance(batches, Sequence)
        for batch in batches:
            yield copy_to(batch, device=None) if is_stream and batch_signature(batch) else batch

    def before_forward(self, batch: Any) -> Iterator[Round]:
        if not self.pool.accepts_input(batch):
            yield from self.finish()
        self.pool.live = None  # never keep two graphs at once

    def after_forward(self, step: StepWithGraph) -> Iterator[Round]:
        if not self.pool.accepts_output(step.evaluation):
            yield from self.finish()
        if not step.examples:
            return

        accumulator = self.budget.accumulator
        if not self.pool and step.exact_passes <= self.probes:  # exact for the price of the pilot pass
            yield from FixedSchedule(Probe(self.probes), accumulator).after_forward(step)
            return

        if self.pool or not self._can_skip_pilot(step):
            self.pilot = self.pilot or PilotPass(accumulator, self.probes)
            yield from self.pilot.rounds(step, self._kept_weights(step, self.pilot))
        self.pool.add(step.evaluation)
        del step  # from here on, only the pool may keep the graph alive
        if self.pool.full or self.pilot is None:
            yield from self.finish()

    def finish(self) -> Iterator[Round]:
        if not self.pool:
            return
        # No batch has a negative index, so these draws are independent of the pilot pass's.
        stream = -1 - int(self.budget.accumulator.example_count)
        step = self.make_step(self.pool.as_one_batch(), stream)
        yield from PoolController(step, self.pool, self.pilot, self.budget, self.goal.max_passes).rounds()
        self.pool.clear()
        self.pilot = None
        self.keeping = None

    def assess(self, tally: Tally) -> Assessment:
        remedy = "The rest is the noise of the family's own samples, which no pass removes."
        if self.goal.max_passes:
            remedy = Phrase("Raise {max_passes}.")
        note = _shortfall_note(self.goal, self.budget, remedy)
        return Assessment(notes=(note,) if note else (), converged=note is None)

    def _can_skip_pilot(self, step: StepWithGraph) -> bool:
        """Whether a batch would keep none of its pilot pass, and one probe each is predicted to be ample.

        A first probe that is kept then shows as much as a discarded one.
        """
        return not self._can_keep(step) and self.probes == 1 and one_probe_suffices(self.budget, step)

    def _can_keep(self, step: StepWithGraph) -> bool:
        """Whether it may pay to keep some of a batch's pilot probes.

        A trace says little of a sequence, and that of a sampled matrix has the probe's own draws in it. A
        batch that will be alone in its pool, as the earlier ones were, still has its graph for more passes.
        """
        tally = step.tally
        has_sequences = step.exact_passes > step.rank
        is_alone = not self.pool and tally.examples < 2 * tally.pools * step.examples
        is_sampled = step.geometry.is_sampled(step.output.values.shape[2:])
        return not (has_sequences or is_sampled or is_alone)

    def _kept_weights(self, step: StepWithGraph, pilot: PilotPass) -> FloatArray | None:
        if not self._can_keep(step):
            return None
        if self.probes > 1:  # an outlier whose signs cancelled would be kept, and never get a second look
            return None
        step.evaluation.check_and_plan()
        if step.evaluation.engine.split_axis is None:  # the others could not be run without them
            return None
        self.keeping = self.keeping or Keeping(self.budget)
        return self.keeping.weights(traces(step), pilot, step.tally)


def _shortfall_note(goal: Adaptive, budget: VarianceBudget, remedy: str) -> str | None:
    """A note with the upper confidence bound on the relative error; None if that is within the goal."""
    ratios = budget.error_over_target()
    if ratios.max() <= 1:
        return None

    subject = "the error"
    if budget.per_parameter:
        subject += f" of {budget.part_names[ratios.argmax()]}"
    bound = format_percent(goal.rtol * ratios.max())
    shortfall = f"{subject} may be {bound}, and {format_percent(goal.rtol)} was asked for"
    return Phrase("Not converged: {shortfall}. {remedy}", shortfall=shortfall, remedy=remedy)

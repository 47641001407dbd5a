"""Accuracy on demand."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from numbers import Real
from statistics import NormalDist
from typing import Any, Literal

from infometric.accumulate.base import Accumulator
from infometric.accumulate.moments import MomentAccumulator
from infometric.core.errors import ArgumentError, check_choice, check_count
from infometric.core.wording import Phrase
from infometric.engine.engine import Engine, Evaluation
from infometric.estimators.base import Assessment, Tally
from infometric.estimators.probe import Probe
from infometric.metric.summary import format_percent
from infometric.model.batches import batch_signature, copy_to
from infometric.schedules.allowance import Allowance
from infometric.schedules.base import FixedSchedule, LiveStep, Round, Schedule
from infometric.schedules.pool import Pool
from infometric.schedules.steering import Steering, has_room
from infometric.schedules.survey import Survey, probes_for

MakeStep = Callable[[Evaluation, int], LiveStep]  # with a number that keys its draws

_LEAST_EXAMPLES = 500  # before a population's spread is believed
_STOPS_EARLY = (
    "Reading stops once there are enough examples. That assumes a random order, and that no rare examples "
    "outweigh those that were read."
)


@dataclass(frozen=True)
class Adaptive:
    """Spend backward passes where the variance is, until the diagonal is within ``rtol``.

    A look at each example, with a probe that is thrown away, shows how much it matters. Those that matter
    little are then sampled at random, the others get exact directions, and sequences get more probes. If the
    result turns out too noisy, it spends more, so without ``max_passes`` it converges, at worst as `Exact`.
    It reads the data once, so a stream will do.

    ``rtol`` bounds the error in the Euclidean norm, so small entries may be much further off.
    ``Metric.converged`` says whether the bound was met.

    With ``error="population"`` it stops reading once it has enough, so the data must be shuffled.
    That error is judged by the examples seen: rare ones that would outweigh them all can be missed.

    Args:
        rtol: The relative error to stay within.
        confidence: How sure to be of that.
        max_passes: The most backward passes for any example, besides that look. None sets no limit.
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
        per = "" if self.per == "model" else f", per={self.per!r}"  # stored runs are known by this text
        rtol, confidence, max_passes = self.rtol, self.confidence, self.max_passes
        return f"Adaptive({rtol=}, {confidence=}, {max_passes=}{per})"

    @property
    def target(self) -> float:
        """The root-mean-square error at which the real one is within ``rtol`` with the given confidence.

        The error is nearly normal, and the norm of a normal vector has its heaviest tail when all the
        variance lies in one direction (Szekely and Bakirov, 2003, for a confidence above 0.79).
        """
        return self.rtol / NormalDist().inv_cdf((1 + max(self.confidence, 0.79)) / 2)


def schedule_for(goal: Adaptive, accumulator: Accumulator, engine: Engine, make_step: MakeStep) -> Schedule:
    """The schedule that pursues ``goal``, by the error bars of ``accumulator``."""
    if accumulator.repeatable:
        raise ArgumentError(
            "Adaptive would choose other directions in each product of an implicit metric.\n"
            "Use im.Exact(), whose products cost no more, or im.Probe()."
        )
    if not isinstance(accumulator, MomentAccumulator) or accumulator.error is None:
        raise ArgumentError(
            "Adaptive steers by error bars, and these settings have none.",
            remedy=Phrase(
                "Use {structure} with {error}, or {probe}.",
                structure=("diagonal", "block", "dense"),
                error=("dataset", "population"),
            ),
        )
    allowance = Allowance(accumulator, goal.target, apart=goal.per == "parameter")
    if accumulator.error == "population":
        return _UntilEnough(goal, allowance)
    return _Pooling(goal, allowance, Pool(engine), make_step, probes_for(engine.layout))


class _UntilEnough(FixedSchedule):
    """For a population, more examples help against both kinds of noise, so all get the same few passes."""

    def __init__(self, goal: Adaptive, allowance: Allowance) -> None:
        super().__init__(Probe(min(2, goal.max_passes or 2)), allowance.sums)
        self._goal, self._allowance = goal, allowance

    def read(self, batches: Iterable[Any]) -> Iterator[Any]:
        for batch in batches:
            yield batch
            if self.accumulator.weight >= _LEAST_EXAMPLES and self._allowance.excess().max() <= 1:
                return

    def assess(self, tally: Tally) -> Assessment:
        missed = _missed(self._goal, self._allowance, "More examples are needed.")
        return Assessment(notes=missed or (_STOPS_EARLY,), converged=not missed)


@dataclass
class _Pooling(Schedule):
    """Looks at each batch, and holds it back while it can be pooled, so that passes go where they matter."""

    goal: Adaptive
    allowance: Allowance
    pool: Pool
    make_step: MakeStep
    probes: int
    survey: Survey | None = None

    def held(self) -> int:
        return len(self.pool)

    def read(self, batches: Iterable[Any]) -> Iterator[Any]:
        streamed = not isinstance(batches, Sequence)  # and so may fill the same tensors again
        for batch in batches:
            yield copy_to(batch, None) if streamed and batch_signature(batch) else batch

    def make_room(self, batch: Any) -> Iterator[Round]:
        if not self.pool.expects(batch):
            yield from self.finish()
        self.pool.live = None  # never two graphs at once

    def take(self, step: LiveStep) -> Iterator[Round]:
        if not self.pool.accepts(step.evaluation):
            yield from self.finish()
        if not step.examples:
            return
        if not self.pool and step.exact_passes <= self.probes:  # the exact result costs no more than the look
            yield from FixedSchedule(Probe(self.probes), self.allowance.sums).take(step)
            return
        # Sequences are never skipped, so a probe that counts can stand in for a look that has only one.
        optional = step.exact_passes > step.rank and self.probes == 1
        if self.pool or not (optional and has_room(self.allowance, step)):
            self.survey = self.survey or Survey(self.allowance.sums, self.probes)
            yield from self.survey.look(step)
        self.pool.add(step.evaluation)
        del step  # the pool alone says whether its graph is kept
        if self.pool.full or not self.survey:
            yield from self.finish()

    def finish(self) -> Iterator[Round]:
        if self.pool:
            # No batch has a negative number, so these draws are independent of the look's.
            step = self.make_step(self.pool.whole(), -1 - int(self.allowance.sums.weight))
            yield from Steering(step, self.pool, self.survey, self.allowance, self.goal.max_passes).rounds()
            self.pool.clear()
            self.survey = None

    def assess(self, tally: Tally) -> Assessment:
        remedy = Phrase(
            "Raise {max_passes}."
            if self.goal.max_passes
            else "The rest is the noise of the family's own samples, which no pass removes."
        )
        missed = _missed(self.goal, self.allowance, remedy)
        return Assessment(notes=missed, converged=not missed)


def _missed(goal: Adaptive, allowance: Allowance, remedy: str) -> tuple[str, ...]:
    """A note with the upper confidence bound on the relative error, if that is beyond the goal."""
    excess = allowance.excess()
    if excess.max() <= 1:
        return ()
    where = f" of {list(allowance.sums.layout.shapes)[excess.argmax()]}" if allowance.apart else ""
    bound, rtol = format_percent(goal.rtol * excess.max()), format_percent(goal.rtol)
    asked = f"the error{where} may be {bound}, and {rtol} was asked for"
    return (Phrase("Not converged: {asked}. {remedy}", asked=asked, remedy=remedy),)

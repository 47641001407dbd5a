"""The first steps of a regression, which move only its heads, until ``search.py`` has found their units."""

import copy
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from itertools import compress, starmap
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor

from infometric.core.attributes import set_temporarily
from infometric.core.errors import ArgumentError
from infometric.engine.engine import Engine
from infometric.engine.linear_maps import LinearMap
from infometric.model.batches import copy_to
from infometric.model.runner import ModelRunner
from infometric.optim.batches import ObservedBatches
from infometric.optim.minibatch.heads import HeadRows, Role, matrix_of, set_matrix
from infometric.optim.minibatch.new_weights import is_new
from infometric.optim.minibatch.readings import Evidence, Reading
from infometric.optim.minibatch.refusals import FEW_OUTPUTS, refuse_drowned_outputs, refuse_large_shapes
from infometric.optim.minibatch.sampling import Sample, take_sample
from infometric.optim.minibatch.search import Peers, Search
from infometric.optim.replicas import Replicas

_MIN_EXAMPLES = 16  # for one reading, which may take several steps
_MAX_READINGS = 50
_NEGLIGIBLE = 1e-2  # of the median pull


class _Look(NamedTuple):
    """What the ranks share of one batch."""

    examples: int
    heads: dict[LinearMap, HeadRows]
    evidence: dict[LinearMap, Evidence]


@dataclass
class Opening:
    """The searches of all heads, and what has been gathered for their next reading.

    Attributes:
        searches: The search of each head.
        gradients: The sum of each head's gradients.
        batches: Each head's inputs in the batches of those.
        examples: The number of examples in those batches.
        readings: The number of readings so far.
        spread_lags: Whether the model has a spread that is far off, and that no head can correct.
        is_repeat: Whether an earlier opening was misled.
        is_over: Whether training has begun.
    """

    searches: dict[LinearMap, Search] = field(default_factory=dict)
    gradients: dict[LinearMap, Tensor] = field(default_factory=dict)
    batches: dict[LinearMap, list[Evidence]] = field(default_factory=dict)
    examples: int = 0
    readings: int = 0
    spread_lags: bool = False
    is_repeat: bool = False
    is_over: bool = False

    def state_dict(self) -> dict[str, Any]:
        """A copy of the fields, as tensors and plain values."""
        state = vars(self).copy()
        state["searches"] = [(tuple(head), vars(search)) for head, search in self.searches.items()]
        state["gradients"] = [(tuple(head), gradient) for head, gradient in self.gradients.items()]
        state["batches"] = [(tuple(head), list(map(tuple, each))) for head, each in self.batches.items()]
        return copy.deepcopy(state)

    @classmethod
    def from_state_dict(cls, state: Mapping[str, Any]) -> Self:
        """Restore the result of `state_dict`."""
        saved = copy_to(dict(state), torch.device("cpu"))
        saved["searches"] = {LinearMap(*head): Search(**search) for head, search in saved["searches"]}
        saved["gradients"] = {LinearMap(*head): gradient for head, gradient in saved["gradients"]}
        saved["batches"] = {LinearMap(*head): [*starmap(Evidence, each)] for head, each in saved["batches"]}
        return cls(**saved)

    def step(
        self, engine: Engine, replicas: Replicas, moving: Collection[str], batches: Sequence[Any]
    ) -> bool:
        """Add a step's gradient and batches. Returns whether the opening has used up the step."""
        parameters = engine.parameters
        gradients = {name: grad for name in moving if (grad := parameters[name].grad) is not None}
        if not _are_finite(gradients.values(), engine.layout.dtype):
            return self._retreat(parameters)

        own = [self._look_at(engine, batch) for batch in ObservedBatches(engine, batches).batches]
        looks = [look for each in replicas.gather(own) for look in each if look.examples]
        if not looks:
            return False
        if not self.searches:
            self._start(looks[0], parameters, gradients)
            if self.is_over:
                return False

        self.examples += sum(look.examples for look in looks)
        for head in self.searches:
            evidence = [look.evidence[head] for look in looks if head in look.evidence]
            if evidence and gradients.keys() >= set(head.names):
                self.gradients[head] = _matrix_of(gradients, head) + self.gradients.get(head, 0)
                self.batches[head] = self.batches.get(head, []) + evidence
        return self.examples < _MIN_EXAMPLES or self._advance(parameters)

    def before_scaled_step(self, engine: Engine) -> None:
        """Retreat from a move that overflows float16, or ``GradScaler`` would skip every step from now on."""
        parameters = engine.parameters
        if any(each.strains_float16(_matrix_of(parameters, head)) for head, each in self.searches.items()):
            gradients = (each.grad for each in parameters.values() if each.grad is not None)
            if not _are_finite(gradients, engine.layout.dtype):
                self._retreat(parameters)

    def _start(self, look: _Look, parameters: Mapping[str, Tensor], gradients: Mapping[str, Tensor]) -> None:
        """Begin a search for each head that may move."""
        may_fit = not self.is_repeat and not is_new(parameters.values())
        shapes_are_used: list[bool] = []
        for head, rows in look.heads.items():
            are_used = [False] * head.outputs
            if gradients.keys() >= set(head.names):
                are_used = matrix_of(gradients, head).any(1).tolist()
                matrix = matrix_of(parameters, head)
                self.searches[head] = Search.of(rows, matrix, look.evidence[head], head.has_bias, may_fit)
            shapes_are_used += compress(are_used, [role == Role.SHAPE for role in rows.roles])

        if shapes_are_used and not any(shapes_are_used):  # the loss ignores the predicted spread
            for search in self.searches.values():
                search.roles[search.roles == Role.LOCATION] = Role.MEAN
        self.is_over = all(search.is_found.all() for search in self.searches.values())

    def _look_at(self, engine: Engine, batch: Any) -> _Look:
        known = list(self.searches) or None
        with _batch_statistics(engine.runner, batch):
            sample = take_sample(engine, engine.runner.family, batch, (self.readings,), known, not known)

        evidence = {}
        for head in sample.rows.keys() & (known or sample.heads):
            inputs = sample.rows[head].inputs.cpu().double()
            examples = len(inputs) * sample.examples / sample.maps[head]
            evidence[head] = Evidence(inputs, information_of(sample, head).cpu().double(), examples)
        return _Look(sample.examples, sample.heads, evidence)

    def _advance(self, parameters: Mapping[str, Tensor]) -> bool:
        """Read what has been gathered, and move the heads. Returns whether the step is used up."""
        before = {head: _matrix_of(parameters, head) for head in self.gradients}
        readings = {head: self._read(head, matrix) for head, matrix in before.items()}
        peers = Peers(
            max(search.longest_move for search in self.searches.values()),
            max((self.searches[head].typical_size(each) for head, each in readings.items()), default=0),
        )
        after = {head: self.searches[head].advance(before[head], readings[head], peers) for head in before}
        self._start_reading()

        if self._is_all_found() or self.readings >= _MAX_READINGS:
            after = {head: self.searches[head].finish(after[head], readings[head]) for head in after}
            try:
                refuse_drowned_outputs(self.searches)
                refuse_large_shapes(self.searches)
            except ArgumentError:
                self._undo(parameters)
                raise
            self.is_over = True

        for head, matrix in after.items():
            set_matrix(parameters, head, matrix)
        return not self.is_over or any(not after[head].equal(before[head]) for head in after)

    def _read(self, head: LinearMap, matrix: Tensor) -> Reading:
        search, batches = self.searches[head], self.batches[head]
        if not head.has_bias:
            search.rescale_direction(batches)
        reading = Reading(matrix, self.gradients[head], search.direction, batches)
        if not any((each.roles == Role.SHAPE).any() for each in self.searches.values()):
            self.spread_lags |= search.doubt_spread(reading)
        return reading

    def _retreat(self, parameters: Mapping[str, Tensor]) -> bool:
        """Take back half of the last moves, which may have left the loss's domain. Returns whether it has.

        Otherwise the ordinary step refuses the gradient that is not finite.
        """
        moved = {head: search for head, search in self.searches.items() if search.move.any()}
        if not moved or self.readings >= _MAX_READINGS:
            return False
        for head, search in moved.items():
            search.move, search.safe_move = search.move / 2, 0.0
            set_matrix(parameters, head, _matrix_of(parameters, head) - search.move.outer(search.direction))
        self._start_reading()
        return True

    def _undo(self, parameters: Mapping[str, Tensor]) -> None:
        """Give the heads their first weights back, so that the next step begins the search anew."""
        for head, search in self.searches.items():
            set_matrix(parameters, head, search.start)
        self.searches, self.readings, self.spread_lags = {}, 0, False

    def _start_reading(self) -> None:
        self.gradients, self.batches, self.examples = {}, {}, 0
        self.readings += 1

    def _is_all_found(self) -> bool:
        """Whether all rows are found. Among many, those that hardly count, such as blank pixels, may wait."""
        searches = self.searches.values()
        are_found = torch.cat([search.is_found for search in searches])
        pulls = torch.cat([search.pull * (search.roles != Role.UNITLESS) for search in searches])
        if pulls.count_nonzero() > FEW_OUTPUTS:
            are_found |= (pulls > 0) & (pulls < _NEGLIGIBLE * pulls[pulls > 0].median())
        return bool(are_found.all())


def information_of(sample: Sample, head: LinearMap) -> Tensor:
    """The metric of each of a map's outputs, at one of the places where it is applied."""
    return sample.rows[head].outputs.square().sum(0) * (sample.examples / sample.maps[head])


def _are_finite(gradients: Iterable[Tensor], dtype: torch.dtype) -> bool:
    return all(gradient.sum(dtype=dtype).isfinite() for gradient in gradients)


def _matrix_of(tensors: Mapping[str, Tensor], head: LinearMap) -> Tensor:
    return matrix_of(tensors, head).cpu().double()


@contextmanager
def _batch_statistics(runner: ModelRunner, batch: Any) -> Iterator[None]:
    """Give batch norm the statistics that it trains with. Its running ones lag far behind at first."""
    modules = runner.model.modules()
    norms: list[Any] = [each for each in modules if each.training and hasattr(each, "running_mean")]
    statistics = []
    if norms and not runner.is_empty(batch):
        with runner.eval_context({}):
            for norm in norms:
                norm.train()
                norm.momentum = 1.0
            runner.forward_no_grad(batch)
            for norm in norms:
                statistics += [(norm, name, each.clone()) for name, each in norm.named_buffers(recurse=False)]
    with ExitStack() as stack:
        for norm, name, buffer in statistics:
            set_temporarily(stack, norm, name, buffer)
        yield

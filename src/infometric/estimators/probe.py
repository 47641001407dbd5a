"""`Exact` and `Probe`: estimators that work from a factor of the output-space matrix, and need no labels.

A *position* is one prediction, such as a token's. Its matrix over the outputs, such as a softmax's Fisher, is
``M = sum over k of s_k s_k^T``, with the factor's *columns* ``s_k`` in order of weight. Backpropagating each
column gives the exact result. A *probe* is the sum of several columns with independent random signs, which
gives an unbiased estimate of their part in a single backward pass.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import chain, starmap, zip_longest

import torch
from torch import Tensor

from infometric.core.errors import check_count
from infometric.core.numerics import accumulation_dtype
from infometric.estimators.base import Direction, Directions, Estimator, NoiseFactor, Step, require_passes
from infometric.estimators.positions import RowVectors

# A gradient g that is linear in random signs has Var(g^2) <= 2 (E g^2)^2, and hence Var(g^2) <= (2/3) E g^4.
PROBE_NOISE = 2 / 3


@dataclass(frozen=True)
class Exact(Estimator):
    """The exact matrix, without sampling.

    Each position takes as many backward passes as its output-space matrix has rank: C - 1 for C classes.

    Args:
        max_passes: Refuse a batch that needs more backward passes than this. None lifts the limit.
    """

    max_passes: int | None = 1024

    any_geometry = True

    def __post_init__(self) -> None:
        if self.max_passes is not None:
            check_count("max_passes", self.max_passes)

    def directions(self, step: Step) -> Directions:
        passes = step.exact_passes
        require_passes(f"Exact, at {step.rank:,} per position,", self.max_passes, passes)
        return Probe(max(passes, 1)).directions(step)


@dataclass(frozen=True)
class Probe(Estimator):
    """An unbiased estimate from a fixed number of backward passes, with random signs in place of labels.

    - An example is exact if the passes suffice for that.
    - Otherwise, an example with one position gets its ``passes - 1`` heaviest directions exactly, and one
      random-sign probe for all the others.
    - An example with several positions, such as a text, gets ``passes`` probes.

    An element's relative variance is at most 2 per example, however confident the model is. With sampled
    labels it has no bound. Compare Sun (arXiv 2505.13614), and the curvature propagation mode of kfac-jax.

    Args:
        passes: The number of backward passes for each batch.
    """

    passes: int = 2

    any_geometry = True

    def __post_init__(self) -> None:
        check_count("passes", self.passes)

    def directions(self, step: Step) -> Directions:
        examples = step.positions.counts > 0
        return make_directions(step, assign_passes(step, examples, columns=self.passes - 1, probes=1))


@dataclass(frozen=True)
class PassAssignment:
    """How some of a batch's B examples use their backward passes: first exact columns, then probes.

    Attributes:
        examples: A mask of those examples, ``(B,)``.
        columns: The number of passes for exact columns, taken position by position.
        probes: The number of passes for probes of the remaining columns. Probes can follow exact columns only
            in examples with one position, since several positions need independent signs in every column.
    """

    examples: Tensor
    columns: int
    probes: int

    @property
    def passes(self) -> int:
        """The number of backward passes of both kinds."""
        return self.columns + self.probes


def assign_passes(step: Step, examples: Tensor, columns: int, probes: int) -> list[PassAssignment]:
    """Give each of the ``examples`` (a mask) up to ``columns + probes`` passes, as `Probe` describes.

    The choice depends only on an example's own positions, so its batch and its padding change nothing.
    """
    positions = step.positions.counts.numpy() * examples.numpy()  # NumPy is quicker on such small arrays
    exact_passes = positions * step.rank
    is_sampled = exact_passes > columns + probes
    if not is_sampled.any():
        return [PassAssignment(examples, columns=int(exact_passes.max()), probes=0)]

    is_exact = (positions > 0) & ~is_sampled
    groups = [  # the examples, their columns and their probes
        (is_exact, int(exact_passes[~is_sampled].max(initial=0)), 0),
        (is_sampled & (positions == 1), columns, probes),
        (is_sampled & (positions > 1), 0, columns + probes),
    ]
    return [
        PassAssignment(torch.from_numpy(mask), group_columns, group_probes)
        for mask, group_columns, group_probes in groups
        if mask.any()
    ]


def make_directions(step: Step, assignments: list[PassAssignment]) -> Directions:
    """The vectors to backpropagate. The assignments have disjoint examples, so they share their passes."""

    def direction(index: int, vectors: Iterable[Iterable[RowVectors]]) -> Direction:
        vector = step.positions.assemble(chain(*vectors), keep_bfloat16=True)
        noise = _probe_noise(step, assignments, index) + step.factors.sampling_noise(assignments, index)
        return Direction(vector, noise)

    streams = [vectors_by_pass(step, assignment) for assignment in assignments]
    passes = zip_longest(*streams, fillvalue=())
    count = max(assignment.passes for assignment in assignments)
    return Directions(count, starmap(direction, enumerate(passes)))


def vectors_by_pass(step: Step, assignment: PassAssignment) -> Iterator[Iterable[RowVectors]]:
    """For each of an assignment's backward passes, the output-space vectors of its examples."""
    if assignment.columns:
        columns_per_position = min(assignment.columns, step.rank)
        for rows in step.positions.one_per_example(assignment.examples):
            for column in step.factor(rows).columns(columns_per_position):
                yield [(rows, column)]

    for _ in range(assignment.probes):
        yield (_probe(step, assignment, rows) for rows in step.positions.chunks(assignment.examples))


def _probe(step: Step, assignment: PassAssignment, rows: Tensor) -> RowVectors:
    """One probe of the columns that are not exact, scaled so that the assignment's sum is unbiased."""
    vectors = step.factor(rows).probe(assignment.columns, step.generator)
    if assignment.probes > 1:
        vectors = vectors * assignment.probes**-0.5
    return rows, vectors


def _probe_noise(step: Step, assignments: list[PassAssignment], index: int) -> NoiseFactor:
    """The `Direction.noise` of pass ``index``; a plain number if it is the same for all examples."""
    probing = [assignment for assignment in assignments if assignment.columns <= index < assignment.passes]
    if not probing:
        return 0.0
    if len(probing) == len(assignments):
        return PROBE_NOISE

    is_probed = torch.stack([assignment.examples for assignment in probing]).any(0)
    return is_probed.to(step.generator.device, accumulation_dtype(step.output.values.dtype)) * PROBE_NOISE

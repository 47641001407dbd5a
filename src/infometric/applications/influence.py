"""Influence functions: which training examples made a model's loss on a query what it is.

The queries' gradients are held, with the metric's inverse applied. The training examples' gradients stream
past them in their compact forms, and are never held.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from infometric.api import fisher
from infometric.applications.inverse import checked, inverse_grams, paired, selected_part, stored
from infometric.core.errors import ArgumentError, DataError, check_count
from infometric.core.memory import free_memory, tile_size
from infometric.engine.engine import Engine
from infometric.engine.gradients import Gradient
from infometric.engine.inner_products import dot_products
from infometric.estimators.empirical import Labels, label_scores
from infometric.estimators.probe import Probe
from infometric.geometry.families.lookup import FamilyLike, as_family
from infometric.metric.base import Metric
from infometric.metric.checks import as_nonnegative
from infometric.model.batches import copy_to
from infometric.model.runner import Forward
from infometric.run.numbering import Numbering, OrderedData
from infometric.run.ranks import Ranks
from infometric.schedules.base import StepWithGraph

_RELATIVE_DAMPING = 0.3  # the default, in units of the metric's mean eigenvalue
_MEMORY_SHARE = 0.4  # of the free memory, for the queries' gradients


@dataclass(frozen=True, repr=False)
class Influence:
    """What `influence` found. Its tensors are on the CPU, and have a row for each query.

    A positive score means that the example *helps*: with more weight on it, the query's loss would be lower.
    Leaving out one of N examples is predicted to raise that loss by ``score / N``.

    Attributes:
        scores: The scores of all the examples, in their order; with ``top``, the highest, in falling order.
        indices: The example that each of `scores` belongs to.
        harmful_scores: With ``top``, the lowest scores, in rising order. Otherwise None.
        harmful_indices: The examples that those belong to.
        examples: The number of training examples.
        metric: The metric that was used. Pass it on to save computing it again.
        damping: The damping that was used.
    """

    scores: Tensor
    indices: Tensor
    harmful_scores: Tensor | None
    harmful_indices: Tensor | None
    examples: int
    metric: Metric
    damping: float

    def stability(self, other: "Influence", top: int = 10) -> Tensor:
        """For each query, the share of its ``top`` most helpful examples that are among ``other``'s too.

        Compute ``other`` with another ``seed``, or with a metric from other data. A share near 1 means that
        the ranking survives another estimate of the metric. That leaves out the noise of training: a model
        trained with another seed may depend on other examples.
        """
        check_count("top", top)
        if (len(other.scores), other.examples) != (len(self.scores), self.examples):
            raise ArgumentError("The two results differ in their data.\nChange only the seed or the metric.")
        top = min(top, self.scores.shape[1], other.scores.shape[1])
        ours, theirs = (found.indices.gather(1, found.scores.topk(top).indices) for found in (self, other))
        return (ours[:, :, None] == theirs[:, None]).any(2).float().mean(1)

    def __repr__(self) -> str:
        return f"<Influence: {len(self.scores):,} queries, {self.examples:,} examples>"


def influence(
    model: nn.Module,
    train: Any,
    queries: Any,
    family: FamilyLike,
    *,
    metric: Metric | None = None,
    damping: float | None = None,
    top: int | None = None,
    params: str | Sequence[str] | None = None,
    forward: Forward | None = None,
    labels: Labels | None = None,
    seed: int = 0,
    batch_size: int | None = None,
    progress: bool | None = None,
    group: "dist.ProcessGroup | None" = None,
    check_fingerprints: bool = True,
) -> Influence:
    """How much each training example helps or harms each query (Koh and Liang, 2017; Grosse et al., 2023).

        score = g_query^T (G + damping Id)^-1 g_example

    Here ``g`` is the gradient of one example's negative log-likelihood, summed over its positions, and ``G``
    is the metric. The queries' gradients are held; if they do not all fit, ``train`` is read more than once.

    Args:
        model: The trained model.
        train: The training data with its labels, in any form that `fisher` takes. An example's index is its
            place in it. A ``DataLoader`` that shuffles is read in the order of its data set.
        queries: The examples to explain, likewise.
        family: What the model's output means, as for `fisher`.
        metric: A metric of this model, in any structure. By default, the EKFAC Fisher on ``train``.
        damping: The number to add to the metric's diagonal. By default, 0.3 times its mean eigenvalue.
        top: Keep only this many of each query's most helpful and most harmful examples. The memory then
            does not grow with ``train``.
        params: Names or glob patterns. By default the metric's, or else all that require a gradient.
        forward: As for `fisher`.
        labels: A function from a batch to its labels, as for `Empirical`.
        seed: The seed of the default metric.
        batch_size: How to split a whole tensor, mapping or Dataset.
        progress: Whether to show a bar. By default it appears on long runs in a terminal.
        group: A ``torch.distributed`` process group. Every rank makes the same call, with all of the data.
            They split ``train``, and each gets the whole result.
        check_fingerprints: Whether to refuse a metric that was computed for other weights.

    Example:
        >>> import torch, infometric as im
        >>> model = torch.nn.Linear(1, 1)
        >>> train = [(torch.ones(3, 1), torch.tensor([[9.0], [-9.0], [5.0]]))]
        >>> im.influence(model, train, [(torch.ones(1, 1), torch.tensor([[7.0]]))], "gaussian", top=2).indices
        tensor([[0, 2]])
    """
    if top is not None:
        check_count("top", top)
    job = _Job(model, train, family, metric, params, forward, labels, batch_size, progress, group)
    query_data = OrderedData("queries", queries, batch_size, forward is not None)
    if not query_data.replayable:
        kept = [copy_to(batch, None) for batch in query_data]
        query_data = OrderedData("queries", kept, None, forward is not None)

    with job.engine.eval_context():  # this also finds faulty queries before the long part
        query_numbering = query_data.sweep(job.engine, lambda _, step: job.check_labels(step))
    metric, damping = job.damped_metric(damping, seed, check_fingerprints)

    layout = metric.layout
    budget = _MEMORY_SHARE * free_memory(layout.device)
    at_once = max(1, int(budget // (layout.size * layout.dtype.itemsize)))
    if job.ranks:
        at_once = min(job.ranks.gather(at_once))
    if at_once < query_numbering.count and not job.train.replayable:
        raise DataError(
            f"Only {at_once:,} queries fit in memory at once, and train can be read only once.\n"
            "Give a list or a DataLoader, or fewer queries."
        )

    parts = []
    with job.engine.eval_context():
        for start in range(0, query_numbering.count, at_once):
            chosen = range(start, min(start + at_once, query_numbering.count))
            vectors = job.query_vectors(query_data, query_numbering, chosen, metric, damping)
            parts.append(job.collect(partial(job.scores, layout.unflatten(vectors)), len(chosen), top))
            del vectors

    scores = torch.cat([part.scores for part in parts])
    examples = parts[0].examples
    if top is None:
        indices = torch.arange(examples, device="cpu").expand_as(scores)
        return Influence(scores, indices, None, None, examples, metric, damping)

    indices = torch.cat([part.indices for part in parts])
    helpful = (scores[:, :top], indices[:, :top])
    harmful = (scores[:, -top:].flip(1), indices[:, -top:].flip(1))
    return Influence(*helpful, *harmful, examples, metric, damping)


def self_influence(
    model: nn.Module,
    train: Any,
    family: FamilyLike,
    *,
    metric: Metric | None = None,
    damping: float | None = None,
    params: str | Sequence[str] | None = None,
    forward: Forward | None = None,
    labels: Labels | None = None,
    seed: int = 0,
    batch_size: int | None = None,
    progress: bool | None = None,
    group: "dist.ProcessGroup | None" = None,
    check_fingerprints: bool = True,
) -> Tensor:
    """Each training example's influence on itself, ``g^T (G + damping Id)^-1 g``.

    It is high for an example that the model fits only because it has seen it: one that is rare, or has a
    wrong label. The arguments are those of `influence`, and the metric must not be implicit.

    Returns:
        The scores ``(examples,)``, on the CPU.

    Example:
        >>> import torch, infometric as im
        >>> train = [(torch.ones(3, 1), torch.tensor([[0.1], [9.0], [-0.2]]))]
        >>> im.self_influence(torch.nn.Linear(1, 1), train, "gaussian").argmax()
        tensor(1)
    """
    job = _Job(model, train, family, metric, params, forward, labels, batch_size, progress, group)
    metric, damping = job.damped_metric(damping, seed, check_fingerprints)
    blocks = stored(metric, damping)

    def score(step: StepWithGraph) -> Tensor:
        grams = inverse_grams(step.evaluation, lambda _: label_scores(step, labels), 1, blocks, [damping])
        return grams[..., 0, 0]

    with job.engine.eval_context():
        return job.collect(score, rows=1, top=None).scores[0]


@dataclass(frozen=True)
class _Collected:
    """Scores ``(rows, n)``, the indices of their examples if those are not all, and the number of all."""

    scores: Tensor
    indices: Tensor
    examples: int


class _Job:
    """A model with its training data. The arguments are those of `influence`."""

    def __init__(
        self,
        model: nn.Module,
        train: Any,
        family: FamilyLike,
        metric: Metric | None,
        params: str | Sequence[str] | None,
        forward: Forward | None,
        labels: Labels | None,
        batch_size: int | None,
        progress: bool | None,
        group: "dist.ProcessGroup | None",
    ) -> None:
        self._metric = None if metric is None else selected_part(metric, model, params)
        if self._metric is not None:
            params = list(self._metric.layout.shapes)
        self.engine = Engine(model, as_family(family), params, forward)
        self.ranks = None if group is None else Ranks(group, self.engine.layout.device)
        self.train = OrderedData("train", train, batch_size, forward is not None, self.ranks)
        self.engine.runner.batch_first = self.train.batch_first
        self._labels = labels
        self._progress = progress
        self._fisher = partial(
            fisher, model, self.train, family, params=params, forward=forward, progress=progress, group=group
        )

    def damped_metric(
        self, damping: float | None, seed: int, check_fingerprints: bool
    ) -> tuple[Metric, float]:
        """The user's metric and damping, or their defaults."""
        if damping is not None:
            damping = as_nonnegative("damping", damping)
        if self._metric is not None:
            if seed:  # or a second ranking would seem to confirm the first
                raise ArgumentError("metric is given, so seed has no effect.\nLeave one of them out.")
            metric = paired(self._metric, self.engine, check_fingerprints)
        elif self.train.replayable:
            metric = self._fisher(structure="ekfac", estimator=Probe(passes=1), error=None, seed=seed)
        else:
            raise DataError(
                "train is read for the metric and again for the scores, but can be read only once.\n"
                "Give a list or a DataLoader, or pass metric=..."
            )
        if damping is None:
            damping = _RELATIVE_DAMPING * metric.trace() / metric.layout.size
        return metric, damping

    def check_labels(self, step: StepWithGraph) -> None:
        label_scores(step, self._labels)

    def query_vectors(
        self, queries: OrderedData, numbering: Numbering, chosen: range, metric: Metric, damping: float
    ) -> Tensor:
        """``(G + damping Id)^-1 g`` for the ``chosen`` queries, ``(Q, P)``."""
        layout = metric.layout
        vectors = torch.zeros(len(chosen), layout.size, dtype=layout.dtype, device=layout.device)

        def write(rows: Tensor, examples: slice, gradients: dict[str, Gradient]) -> None:
            for example, row in enumerate(rows[examples].tolist()):
                if not 0 <= row < len(chosen):
                    continue
                for name, gradient in gradients.items():
                    alone = gradient.select(slice(example, example + 1))
                    vectors[row, layout.spans[name]] = alone.dense().flatten()

        def visit(keys: Tensor, step: StepWithGraph) -> None:
            rows = numbering(keys) - chosen.start
            if ((rows >= 0) & (rows < len(chosen))).any():
                step.evaluation.pull_back([label_scores(step, self._labels)], partial(write, rows), "module")

        queries.sweep(self.engine, visit)
        for rows in vectors.split(max(1, 4 * tile_size(layout.device) // layout.size)):
            rows.copy_(metric.solve(checked(rows).T, damping=damping).T)
        return vectors

    def scores(self, vectors: Mapping[str, Tensor], step: StepWithGraph) -> Tensor:
        """The products ``(Q, B)`` of a batch's gradients with each parameter's ``vectors (Q, *shape)``."""
        like = next(iter(vectors.values()))
        products = like.new_zeros(step.examples, len(like))

        def add(examples: slice, gradients: dict[str, Gradient]) -> None:
            for name, gradient in gradients.items():
                products[examples] += dot_products(gradient, vectors[name].reshape(len(like), -1))[0]

        step.evaluation.pull_back([label_scores(step, self._labels)], add, "module")
        return checked(products).T

    def collect(self, score: Callable[[StepWithGraph], Tensor], rows: int, top: int | None) -> _Collected:
        """Sweep the training data, and keep the scores ``(rows, B)`` of all examples, or the extreme ones."""
        empty = torch.empty(rows, 0, dtype=self.engine.layout.dtype, device="cpu")
        pieces = [(empty, empty.long())]  # scores, and their examples' keys

        def visit(keys: Tensor, step: StepWithGraph) -> None:
            pieces.append((score(step).cpu(), keys.expand(rows, -1)))
            if top is not None:
                pieces[:] = [_extremes(pieces, top)]

        numbering = self.train.sweep(self.engine, visit, self._progress)
        if self.ranks:
            pieces = [piece for of_rank in self.ranks.gather(pieces) for piece in of_rank]
        if top is not None:
            scores, keys = _extremes(pieces, top)
            return _Collected(scores, numbering(keys), numbering.count)

        scores = empty.new_zeros(rows, numbering.count)
        for piece, keys in pieces:
            scores[:, numbering(keys[0])] = piece
        return _Collected(scores, empty.long(), numbering.count)


def _extremes(pieces: Sequence[tuple[Tensor, Tensor]], top: int) -> tuple[Tensor, Tensor]:
    """The ``top`` highest and lowest scores of each row, in falling order, and their keys."""
    scores, order = torch.cat([scores for scores, _ in pieces], 1).sort(dim=1, descending=True, stable=True)
    keys = torch.cat([keys for _, keys in pieces], 1).gather(1, order)
    if scores.shape[1] <= 2 * top:
        return scores, keys
    return torch.cat([scores[:, :top], scores[:, -top:]], 1), torch.cat([keys[:, :top], keys[:, -top:]], 1)

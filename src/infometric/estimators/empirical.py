"""`Empirical`: squared gradients at the data's own labels.

The gradients are of the log-likelihood under the *family*, the kind of distribution that the model's output
describes, such as categorical for logits. A *position* is one prediction, such as a token's.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from infometric.core.errors import ArgumentError, DataError, ShapeError
from infometric.core.wording import Phrase
from infometric.estimators.base import Assessment, Direction, Directions, Estimator, Step
from infometric.estimators.tally import Tally
from infometric.geometry.families.base import Family, labels_by_position
from infometric.geometry.families.discrete import Categorical
from infometric.geometry.families.heads import Heads
from infometric.model.activations import are_probabilities
from infometric.model.roles import IGNORE_INDEX

#: A function from a batch to its labels.
Labels = Callable[[Any], Tensor | Mapping[Any, Tensor]]

# Labels on the CPU, with a row for each position (one prediction, such as a token's). For several heads, a
# mapping of those.
_RowLabels = Tensor | dict[Any, Tensor]


@dataclass(frozen=True, repr=False)
class Empirical(Estimator):
    """The "empirical Fisher": squared gradients at the data's own labels. It is a biased estimate.

    Args:
        labels: A function from a batch to its labels. By default they are a mapping's ``labels`` or a
            tuple's second item. For a causal language model they are shifted, as its loss shifts them. For
            several heads, the function returns a mapping.
    """

    labels: Labels | None = None

    def __post_init__(self) -> None:
        if not (self.labels is None or callable(self.labels)):
            raise ArgumentError(
                "labels must be a function of the batch.\nPut the labels in the batches, as (inputs, labels)."
            )

    def directions(self, step: Step) -> Directions:
        return Directions(1, iter([Direction(label_scores(step, self.labels))]))

    def assess(self, tally: Tally) -> Assessment:
        note = Phrase(
            "The empirical Fisher is a biased estimate of the Fisher, and more data does not remove the "
            "bias, so it has no error bars. Use {probe} for the Fisher itself."
        )
        return Assessment(has_error=False, notes=(note,))

    def __repr__(self) -> str:
        return "Empirical()"


def label_scores(step: Step, labels: Labels | None) -> Tensor:
    """The log-likelihood's gradient with respect to the output: zero where a position has no label."""
    positions = step.positions
    labelled = labelled_rows(step, labels, positions.chunks())
    return positions.assemble(
        (rows, step.family.score(positions.at(rows), found)) for rows, found in labelled
    )


def labelled_rows(
    step: Step, labels: Labels | None, chunks: Iterable[Tensor]
) -> Iterator[tuple[Tensor, Any]]:
    """Yield those rows of each chunk of `Positions` that have a label, with their labels."""
    table = _row_labels(step, labels)
    for rows in chunks:
        if isinstance(table, dict):
            yield rows, {head: head_labels[rows] for head, head_labels in table.items()}
            continue
        are_class_indices = step.family.event_ndim and table.ndim == 1 and not table.is_floating_point()
        if are_class_indices:
            rows = rows[table[rows].long() != IGNORE_INDEX]
        if len(rows):
            yield rows, table[rows]


def _row_labels(step: Step, find_labels: Labels | None) -> _RowLabels:
    labels = (find_labels or step.output.label_alignment.find)(step.batch)
    if labels is None:
        raise DataError("This needs labels, and the batch has none.", remedy=Phrase("{give_labels}."))
    if isinstance(labels, Mapping) and isinstance(step.family, Heads):
        return {
            head: _as_rows(step, _classes_last(labels[head], family))
            for head, family in step.family.families.items()
            if head in labels
        }
    return _as_rows(step, labels)


def _classes_last(labels: Any, family: Family) -> Any:
    """A head's labels, with the classes on the last axis if they are probabilities."""
    if isinstance(family, Categorical) and isinstance(labels, Tensor) and labels.is_floating_point():
        has_classes = labels.ndim > max(2, abs(family.dim)) and are_probabilities(labels, family.dim)
        return labels.movedim(family.dim, -1) if has_classes else labels
    return labels


def _as_rows(step: Step, batch_labels: Any) -> Tensor:
    """A batch's labels on the CPU, aligned with the output and with one row for each position."""
    examples, positions = step.positions.mask.shape
    rows = examples * positions
    labels = torch.as_tensor(batch_labels, device="cpu")
    labels = step.output.label_alignment.align(labels, step.batch, positions).detach()
    if labels.shape[:1] != (examples,) or labels.numel() % rows:
        raise ShapeError(
            f"The labels have the shape {tuple(labels.shape)}, but the output has {examples} examples of "
            f"{positions} positions.\nGive one label per position."
        )

    if labels.numel() > rows and labels.ndim > step.family.event_ndim > 0:
        labels = step.family.arrange(labels)  # probabilities, whose axes are those of the raw output
    if isinstance(step.family, Heads) and labels.numel() > rows:
        shared_ndim = next((n for n in range(1, labels.ndim) if labels.shape[:n].numel() == rows), None)
        if shared_ndim is not None:  # the heads know what the other axes are
            return labels.flatten(0, shared_ndim - 1)
    return labels_by_position(labels, rows, step.family)

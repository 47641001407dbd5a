"""What a run would score, from the model's config and tokenizer alone: the first examples, and the counts."""

from dataclasses import dataclass, field
from itertools import groupby
from typing import Any, NamedTuple

import torch

from infometric.core.errors import ArgumentError
from infometric.core.wording import Option, Phrase
from infometric.data.opening import Data
from infometric.hf.batches import ExampleCounts
from infometric.hf.loading import prepare_without_weights
from infometric.hf.options import DataOptions, ModelOptions
from infometric.model.roles import IGNORE_INDEX

_SHOWN = 3  # examples


class Piece(NamedTuple):
    """Consecutive tokens that are all scored, or of which none is."""

    text: str
    scored: bool


class ShownExample(NamedTuple):
    """An example as the model reads it."""

    row: int
    tokens: int
    scored_tokens: int
    pieces: list[Piece]


@dataclass
class Preview:
    """The first examples, and counts over all.

    Attributes:
        longest: The tokens of the longest example.
        notes: What the result's notes would say of the data.
    """

    first: list[ShownExample] = field(default_factory=list)
    examples: int = 0
    tokens: int = 0
    scored_tokens: int = 0
    longest: int = 0
    truncated: int = 0
    notes: list[str] = field(default_factory=list)


def preview_data(model_options: ModelOptions, data_options: DataOptions, data: Data) -> Preview:
    """Read all the data with the collator that a run would use."""
    if model_options.is_script or data.reader.kind in ("arrays", "images"):
        cause = Phrase("{option} applies only to texts for a Hugging Face model.", option=Option("preview"))
        raise ArgumentError(cause, remedy="Leave it out.")
    prepared, tokenizer = prepare_without_weights(model_options, data_options, data)

    preview = Preview(examples=prepared.records.count)
    counts = ExampleCounts()
    for record in prepared.records:
        ids, scored = _scored_tokens(prepared.collate([record], counts), prepared.preprocessing.head)
        preview.tokens += len(ids)
        preview.scored_tokens += sum(scored)
        preview.longest = max(preview.longest, len(ids))
        if len(preview.first) < _SHOWN:
            pieces = _pieces(ids, scored, tokenizer)
            preview.first.append(ShownExample(record.row, len(ids), sum(scored), pieces))

    preview.truncated = counts.truncated
    preview.notes = counts.notes(prepared.preprocessing.max_length)
    return preview


def _scored_tokens(batch: dict[str, torch.Tensor], head: str | None) -> tuple[list[int], list[bool]]:
    """The tokens of a batch of one example, and which are scored. A classifier's output depends on all."""
    ids = batch["input_ids"][0].tolist()
    if "labels" not in batch:
        return ids, [True] * len(ids)

    labels = batch["labels"][0].tolist()
    if head == "seq2seq":
        target = [label for label in labels if label != IGNORE_INDEX]
        return ids + target, [False] * len(ids) + [True] * len(target)
    scored = [label != IGNORE_INDEX for label in labels]
    if head == "causal-lm" and scored:
        scored[0] = False  # nothing predicts it
    return ids, scored


def _pieces(ids: list[int], scored: list[bool], tokenizer: Any) -> list[Piece]:
    def decode(tokens: list[int]) -> str:
        if tokenizer is None:
            return " ".join(map(str, tokens))
        return str(tokenizer.decode(tokens, clean_up_tokenization_spaces=False))

    pieces = []
    start = 0
    for is_scored, run in groupby(scored):
        end = start + len(list(run))
        # Decoded alone, a piece may lose the space that it starts with.
        before = ids[max(start - 1, 0) : start]
        context, text = decode(before), decode(before + ids[start:end])
        pieces.append(
            Piece(text[len(context) :] if text.startswith(context) else decode(ids[start:end]), is_scored)
        )
        start = end
    return pieces

"""Pick the examples that the Fisher is computed on, and batch them."""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch

from infometric.core.errors import DataError
from infometric.data.records import Record
from infometric.hf.batches import Collate, ExampleCounts
from infometric.hf.preprocessing import PreparedData
from infometric.model.roles import IGNORE_INDEX
from infometric.quantization.request import TOKENS_PER_BATCH

_MIN_POOL_SIZE = 4096
_TOKENS_PER_POOLED_EXAMPLE = 8


class _TokenizedExample(NamedTuple):
    record: Record
    length: int
    scored_tokens: int


class CalibrationBatches:
    """An evenly spaced sample of the examples, in batches that can be read again.

    The examples are sorted by length, which leaves little padding. It also balances the Fisher's replicates
    (the groups of examples that the bootstrap resamples): examples are dealt to them in turn, so each gets
    about the same number of tokens.

    Args:
        data: All examples that have been read.
        token_budget: About how many tokens the sample is to have, or None for all examples.
        min_examples: The sample has at least this many examples, if the data does.
        batch_size: Examples per batch, or None for batches of about `TOKENS_PER_BATCH` tokens.

    Attributes:
        examples: The number of examples in the sample.
        tokens: The number of their tokens that are scored, that is, whose prediction the Fisher covers.
        has_all_examples: Whether the sample is the whole of ``data``.
        counts: What the latest iteration has done to the examples, such as truncating them.
    """

    def __init__(
        self, data: PreparedData, token_budget: int | None, min_examples: int, batch_size: int | None
    ) -> None:
        total = data.records.count
        rows = set(_spread(total, total if token_budget is None else pool_size(token_budget)))
        pool = [_tokenize(record, data.collate) for row, record in enumerate(data.records) if row in rows]
        sample = _evenly_spaced(pool, token_budget, min_examples)

        self.examples = len(sample)
        self.tokens = sum(example.scored_tokens for example in sample)
        self.has_all_examples = len(sample) == total
        self.counts = ExampleCounts()
        if not self.tokens:
            raise DataError(f"{data.records.reader.path} has no token to predict.\nGive longer texts.")

        self._collate = data.collate
        self._batches = _batch_by_length(sample, batch_size)

    def __len__(self) -> int:
        return len(self._batches)

    def __iter__(self) -> Iterator[Any]:
        self.counts = ExampleCounts()
        for records in self._batches:
            yield self._collate(records, self.counts)


def pool_size(token_budget: int) -> int:
    """How many examples, from all over the data, are tokenized to draw the sample from."""
    return max(_MIN_POOL_SIZE, token_budget // _TOKENS_PER_POOLED_EXAMPLE)


def _tokenize(record: Record, collate: Collate) -> _TokenizedExample:
    batch = collate([record], ExampleCounts())
    attended = batch.get("attention_mask", torch.ones_like(batch["input_ids"])).bool()
    scored = batch["labels"] != IGNORE_INDEX if "labels" in batch else attended
    scored_tokens = int(scored[:, 1:].sum())  # nothing predicts the first token
    return _TokenizedExample(record, int(attended.sum()), scored_tokens)


def _evenly_spaced(
    examples: list[_TokenizedExample], token_budget: int | None, min_examples: int
) -> list[_TokenizedExample]:
    total_tokens = sum(example.length for example in examples)
    if token_budget is None or token_budget >= total_tokens:
        return examples

    count = math.ceil(token_budget / total_tokens * len(examples))
    return [examples[index] for index in _spread(len(examples), max(count, min_examples))]


def _spread(total: int, count: int) -> list[int]:
    """Evenly spaced indices below ``total``: ``count`` of them, or all if there are fewer."""
    indices: list[int] = np.linspace(0, total, min(count, total), endpoint=False, dtype=int).tolist()
    return indices


def _batch_by_length(examples: list[_TokenizedExample], batch_size: int | None) -> list[list[Record]]:
    longest_first = sorted(examples, key=lambda example: example.length, reverse=True)
    batches = []
    start = 0
    while start < len(longest_first):
        padded_length = max(longest_first[start].length, 1)
        size = batch_size or max(TOKENS_PER_BATCH // padded_length, 1)
        batches.append([example.record for example in longest_first[start : start + size]])
        start += size
    return batches

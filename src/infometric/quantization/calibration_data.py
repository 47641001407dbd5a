"""Pick the examples that the Fisher is computed on, and those that the KL is measured on, and batch them."""

import logging
import math
from bisect import bisect
from collections.abc import Iterator
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from infometric.core.errors import DataError
from infometric.core.wording import Option, Phrase
from infometric.data.records import Record, format_count
from infometric.hf.batches import Collate, ExampleCounts
from infometric.hf.preprocessing import PreparedData
from infometric.model.roles import IGNORE_INDEX
from infometric.quantization.factors import Folds
from infometric.quantization.request import TOKENS_PER_BATCH

logger = logging.getLogger(__name__)

_MIN_POOL_SIZE = 4096
_TOKENS_PER_POOLED_EXAMPLE = 8
_TOLERATED_EXCESS = 1.25  # of the budget, up to which all examples stay whole
_MIN_SHARE = 64  # scored tokens

_HELD_OUT_TOKENS = 4096
_HELD_OUT_PER_BATCH = 2048  # tokens. No graph is kept, and each batch has a large model dequantized anew.
_MIN_HELD_OUT = 8  # examples, for a standard error
_MAX_HELD_OUT_SHARE = 0.25  # of the examples


class _TokenizedExample(NamedTuple):
    record: Record
    length: int
    scored_tokens: int


class CalibrationBatches:
    """An evenly spaced sample of the examples, in batches that can be read again.

    The examples are sorted by length, which leaves little padding. It also balances the Fisher's replicates
    (the groups of examples that the bootstrap resamples): examples are dealt to them in turn, so each gets
    about the same number of tokens.

    If a causal model's sample is far over the budget, its longest examples end after an equal share of scored
    tokens. Each of those keeps all that precedes it, and no example loses its answer.

    Args:
        data: All examples that have been read.
        token_budget: About how many tokens the sample is to have, or None for all examples.
        min_examples: The sample has at least this many examples, if the data does.
        batch_size: Examples per batch, or None for batches of about `TOKENS_PER_BATCH` tokens.
        hold_out: Draws some examples, from all over the data, to keep out of the sample. None keeps none out.

    Attributes:
        held_out: The batches of those examples. There are none unless two examples have scored tokens.
        held_out_tokens: The number of their scored tokens.
        examples: The number of examples in the sample.
        tokens: The number of their tokens that are scored, that is, whose prediction the Fisher covers.
        has_all_examples: Whether the sample and the held-out examples are the whole of ``data``.
        counts: What the latest iteration has done to the examples, such as truncating them.
    """

    def __init__(
        self,
        data: PreparedData,
        token_budget: int | None,
        min_examples: int,
        batch_size: int | None,
        hold_out: np.random.Generator | None = None,
    ) -> None:
        total = data.records.count
        rows = set(_spread(total, total if token_budget is None else pool_size(token_budget)))
        pool = [_tokenize(record, data.collate) for row, record in enumerate(data.records) if row in rows]
        held_out_rows = set() if hold_out is None else _rows_to_hold_out(pool, hold_out)
        held_out = [pool[row] for row in sorted(held_out_rows)]
        held_out_share = _equal_share([example.scored_tokens for example in held_out], _HELD_OUT_TOKENS)
        held_out = [_tokenize(example.record, data.collate, held_out_share) for example in held_out]
        self.held_out_tokens = sum(example.scored_tokens for example in held_out)
        self.held_out = _collated(held_out, data.collate, batch_size, held_out_share, _HELD_OUT_PER_BATCH)

        pool = [example for row, example in enumerate(pool) if row not in held_out_rows]
        sample = _evenly_spaced(pool, token_budget, min_examples)

        self._share = None
        if token_budget is not None and data.preprocessing.head == "causal-lm":
            self._share = _equal_share([example.scored_tokens for example in sample], token_budget)
        if self._share is not None:
            _log_share(sample, self._share)
            sample = [_tokenize(example.record, data.collate, self._share) for example in sample]

        self.examples = len(sample)
        self.tokens = sum(example.scored_tokens for example in sample)
        self.has_all_examples = len(sample) + len(held_out_rows) == total
        self.counts = ExampleCounts()
        if not self.tokens:
            raise DataError(f"{data.records.reader.path} has no token to predict.\nGive longer texts.")

        self._collate = data.collate
        self._sample = sample
        self._batch_size = batch_size
        self._batches = _batch_by_length(sample, batch_size)

    def __len__(self) -> int:
        return len(self._batches)

    def __iter__(self) -> Iterator[Any]:
        self.counts = ExampleCounts()
        for records in self._batches:
            yield _end_after(self._collate(records, self.counts), self._share)

    def folds(self) -> Folds:
        """The same examples in other batches, with every fourth set apart."""
        training = [example for index, example in enumerate(self._sample) if index % 4 != 1]
        validation = self._sample[1::4]
        return Folds(
            *(
                _collated(fold, self._collate, self._batch_size, self._share)
                for fold in (training, validation)
            )
        )


def pool_size(token_budget: int) -> int:
    """How many examples, from all over the data, are tokenized to draw the sample from."""
    return max(_MIN_POOL_SIZE, token_budget // _TOKENS_PER_POOLED_EXAMPLE)


def _rows_to_hold_out(pool: list[_TokenizedExample], rng: np.random.Generator) -> set[int]:
    """One example from each of some equal stretches of the pool. Even spacing could follow a pattern."""
    rows = [row for row, example in enumerate(pool) if example.scored_tokens]
    if len(rows) < 2:
        return set()
    wanted = math.ceil(_HELD_OUT_TOKENS * len(rows) / sum(pool[row].scored_tokens for row in rows))
    count = min(max(wanted, _MIN_HELD_OUT), max(1, int(_MAX_HELD_OUT_SHARE * len(rows))))
    borders = [*_spread(len(rows), count), len(rows)]
    return {rows[rng.integers(start, stop)] for start, stop in pairwise(borders)}


def _collated(
    examples: list[_TokenizedExample],
    collate: Collate,
    batch_size: int | None,
    share: int | None,
    batch_tokens: int = TOKENS_PER_BATCH,
) -> list[Any]:
    batches = _batch_by_length(examples, batch_size, batch_tokens)
    return [_end_after(collate(records, ExampleCounts()), share) for records in batches]


def _tokenize(record: Record, collate: Collate, share: int | None = None) -> _TokenizedExample:
    batch = _end_after(collate([record], ExampleCounts()), share)
    return _TokenizedExample(record, int(_attended(batch).sum()), int(_scored(batch).sum()))


def _attended(batch: dict[str, Tensor]) -> Tensor:
    return batch.get("attention_mask", torch.ones_like(batch["input_ids"])).bool()


def _scored(batch: dict[str, Tensor]) -> Tensor:
    scored = batch["labels"] != IGNORE_INDEX if "labels" in batch else _attended(batch).clone()
    scored[:, :1] = False  # nothing predicts the first token
    return scored


def _equal_share(scored_tokens: list[int], token_budget: int) -> int | None:
    """The most scored tokens that an example may have, for all to fit the budget. None if all stay whole."""
    if sum(scored_tokens) <= _TOLERATED_EXCESS * token_budget:
        return None
    shares = range(1, max(scored_tokens))
    share = bisect(shares, token_budget, key=lambda share: sum(min(count, share) for count in scored_tokens))
    share = max(share, _MIN_SHARE)
    return share if share in shares else None


def _end_after(batch: dict[str, Tensor], share: int | None) -> dict[str, Tensor]:
    """Change a batch in place, so that no example goes on beyond ``share`` scored tokens."""
    if share is None:
        return batch
    scored = _scored(batch)
    is_over = scored.cumsum(1) - scored.long() >= share
    length = int((_attended(batch) & ~is_over).nonzero()[:, 1].max()) + 1
    for key, values in batch.items():
        if values.shape == is_over.shape:
            batch[key] = values.masked_fill(is_over, IGNORE_INDEX if key == "labels" else 0)[:, :length]
    return batch


def _log_share(sample: list[_TokenizedExample], share: int) -> None:
    logger.info(
        Phrase(
            "To keep to {option}, only the first {share} scored tokens are used of {examples}.",
            option=Option("tokens"),
            share=f"{share:,}",
            examples=format_count(sum(example.scored_tokens > share for example in sample), "long example"),
        )
    )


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


def _batch_by_length(
    examples: list[_TokenizedExample], batch_size: int | None, batch_tokens: int = TOKENS_PER_BATCH
) -> list[list[Record]]:
    longest_first = sorted(examples, key=lambda example: example.length, reverse=True)
    batches = []
    start = 0
    while start < len(longest_first):
        padded_length = max(longest_first[start].length, 1)
        size = batch_size or max(batch_tokens // padded_length, 1)
        batches.append([example.record for example in longest_first[start : start + size]])
        start += size
    return batches

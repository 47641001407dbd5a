"""Batches of plain texts or pairs of texts, which the tokenizer truncates and pads."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from infometric.core.random import keyed_generator
from infometric.data.chats import Chat
from infometric.data.records import Record
from infometric.hf.batches import ExampleCounts
from infometric.hf.labels import LabelReader
from infometric.hf.options import LANGUAGE_MODEL_HEADS
from infometric.model.roles import IGNORE_INDEX


@dataclass(frozen=True)
class TextCollator:
    """Tokenizes, truncates and pads to ``(examples, tokens)``. For a masked language model it also masks.

    Attributes:
        head: The model's task, one of `options.HEADS`.
        read_labels: Reads a classifier's labels, if they are wanted.
        mask_rate: The share of a text's tokens that a masked language model is to predict.
        seed: The seed of the masking.
    """

    tokenizer: Any
    head: str
    max_length: int
    read_labels: LabelReader | None
    mask_rate: float
    seed: int

    def __call__(self, records: Sequence[Record], counts: ExampleCounts) -> dict[str, Tensor]:
        # One list of texts, or two for pairs, as a tokenizer takes them.
        columns = [list(column) for column in zip(*(record.value for record in records), strict=True)]
        untruncated = self.tokenizer(*columns, verbose=False)["input_ids"]
        counts.truncated += sum(len(ids) > self.max_length for ids in untruncated)

        batch = dict(
            self.tokenizer(*columns, **_padding_options(self.max_length), return_special_tokens_mask=True)
        )
        attended = batch["attention_mask"].bool()
        special = batch.pop("special_tokens_mask").bool()

        if self.head == "causal-lm":
            batch.pop("token_type_ids", None)  # GPT-2 would add their embeddings to those of the tokens
            counts.single_token += int((attended.sum(1) < 2).sum())

        if self.head == "masked-lm" and self.mask_rate > 0:
            masked = self._choose_masked(batch["input_ids"], attended & ~special)
            batch["labels"] = batch["input_ids"].where(masked, IGNORE_INDEX)
            batch["input_ids"] = batch["input_ids"].masked_fill(masked, self.tokenizer.mask_token_id)
        elif self.head in LANGUAGE_MODEL_HEADS:
            batch["labels"] = batch["input_ids"].where(attended, IGNORE_INDEX)
        elif self.read_labels is not None:
            batch["labels"] = self.read_labels(records)
        return batch

    def _choose_masked(self, input_ids: Tensor, maskable: Tensor) -> Tensor:
        """Choose at random the share `mask_rate` of each text's maskable tokens, and at least one."""
        masked = torch.zeros_like(maskable)
        for row in range(len(input_ids)):
            positions = maskable[row].nonzero()[:, 0]
            count = max(1, round(self.mask_rate * len(positions)))
            # Seeded with the text's tokens, so that the choice does not depend on the batching.
            generator = keyed_generator(input_ids.device, self.seed, *input_ids[row, positions].tolist())
            order = torch.randperm(len(positions), generator=generator, device=input_ids.device)
            masked[row, positions[order[:count]]] = True
        return masked


@dataclass(frozen=True)
class Seq2SeqCollator:
    """Tokenizes a source for the encoder, and a target as the decoder's labels.

    A record is a pair of texts, or a chat whose last message is the target.
    """

    tokenizer: Any
    max_length: int

    def __call__(self, records: Sequence[Record], counts: ExampleCounts) -> dict[str, Tensor]:
        pairs = [_source_and_target(record.value) for record in records]
        sources = [source for source, _ in pairs]
        targets = [target for _, target in pairs]

        untruncated = self.tokenizer(sources, text_target=targets, verbose=False)
        for source_ids, target_ids in zip(untruncated["input_ids"], untruncated["labels"], strict=True):
            if max(len(source_ids), len(target_ids)) > self.max_length:
                counts.truncated += 1

        source = self.tokenizer(sources, **_padding_options(self.max_length))
        target = self.tokenizer(text_target=targets, **_padding_options(self.max_length))
        return {
            "input_ids": source["input_ids"],
            "attention_mask": source["attention_mask"],
            "labels": target["input_ids"].where(target["attention_mask"].bool(), IGNORE_INDEX),
        }


def text_length(tokenizer: Any, record: Record) -> int:
    """The number of tokens of a text, or of a pair."""
    return len(tokenizer(*record.value, verbose=False)["input_ids"])


def seq2seq_length(tokenizer: Any, record: Record) -> int:
    """The number of tokens of a source or of its target, whichever has more."""
    source, target = _source_and_target(record.value)
    encoded = tokenizer(source, text_target=target, verbose=False)
    return max(len(encoded["input_ids"]), len(encoded["labels"]))


def _padding_options(max_length: int) -> dict[str, Any]:
    """A tokenizer's arguments for tensors that are padded to the longest text, of at most ``max_length``."""
    return {
        "truncation": True,
        "max_length": max_length,
        "padding": True,
        "return_tensors": "pt",
        "return_attention_mask": True,
    }


def _source_and_target(example: Chat | tuple[str, ...]) -> tuple[str, ...]:
    if not isinstance(example, Chat):
        return example
    *earlier, last = (message["content"] for message in example.messages)
    return "\n".join(earlier), last

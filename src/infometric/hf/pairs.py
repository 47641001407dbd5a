"""Heads that read two texts: a source with its target, or a question with its context."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from infometric.data.chats import Chat
from infometric.data.records import Record
from infometric.hf.collators import TRUNCATED
from infometric.model.roles import IGNORED


@dataclass(frozen=True)
class TargetCollator:
    """The encoder reads the first text, or all before a chat's last message. The decoder gives the rest."""

    tokenizer: Any
    max_length: int

    def __call__(self, records: Sequence[Record], counts: Counter[str]) -> dict[str, Tensor]:
        sources, targets = map(list, zip(*(_pair(record.value) for record in records), strict=True))
        whole = self.tokenizer(sources, text_target=targets, verbose=False)
        lengths = map(max, map(len, whole["input_ids"]), map(len, whole["labels"]))
        counts[TRUNCATED] += sum(length > self.max_length for length in lengths)
        options = {"truncation": True, "max_length": self.max_length, "padding": True, "return_tensors": "pt"}
        source = self.tokenizer(sources, return_attention_mask=True, **options)
        target = self.tokenizer(text_target=targets, return_attention_mask=True, **options)
        labels = target["input_ids"].where(target["attention_mask"].bool(), IGNORED)
        return {
            "input_ids": source["input_ids"],
            "attention_mask": source["attention_mask"],
            "labels": labels,
        }


def _pair(value: Chat | tuple[str, ...]) -> tuple[str, ...]:
    if not isinstance(value, Chat):
        return value
    *before, last = (message["content"] for message in value.messages)
    return "\n".join(before), last


def answer_spans(model: nn.Module, batch: Mapping[str, Tensor]) -> tuple[Tensor, Tensor]:
    """Logits ``(examples, 2, tokens)`` of where the answer starts and ends, and a mask that counts both.

    Padding cannot be chosen, so that an example's result does not depend on its batch.
    """
    output = model(**batch)
    logits = torch.stack([output.start_logits, output.end_logits], 1)
    if "attention_mask" in batch:
        logits = logits.masked_fill(batch["attention_mask"][:, None] == 0, -torch.inf)
    return logits, torch.ones_like(logits[..., 0], dtype=torch.bool)

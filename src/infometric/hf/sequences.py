"""Token ids, from the file or from a chat: checked, packed into windows, and padded into batches."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import compress, islice

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from infometric.core.errors import DataError
from infometric.data.records import Kind, Reader, Record, broken, counted
from infometric.hf.collators import TRUNCATED, UNANSWERED, Labeller
from infometric.model.roles import IGNORED

Ids = dict[str, list[int]]  # input_ids, and perhaps labels and token_type_ids


@dataclass(frozen=True)
class SavedIds:
    """Takes the padding off ids that were saved, and turns a trainer's masks into labels."""

    head: str
    vocabulary: int
    all_tokens: bool

    def __call__(self, saved: Ids) -> Ids:
        ids, labels = saved["input_ids"], saved.get("labels")
        predicts = self.head.endswith("-lm") or self.head == "seq2seq"
        for token in ids + [own for own in labels or () if predicts and own != IGNORED]:
            if not 0 <= token < self.vocabulary:
                cause = f"the token id {token} is not among the model's {self.vocabulary:,}."
                raise DataError(f"{cause} Use the model's own tokenizer.")
        found: Ids = {key: saved[key] for key in ("input_ids", "token_type_ids") if key in saved}
        if self.head == "causal-lm":
            found.pop("token_type_ids", None)  # GPT-2 would add them to the tokens
        if self.head.endswith("-lm") or (self.head == "token-classification" and labels):
            labels = ids if self.all_tokens or not labels else labels
            if len(labels) != len(ids):
                raise DataError(f"there are {len(ids):,} token ids, but {len(labels):,} labels.")
            for key in {"completion_mask", "assistant_masks"} & saved.keys() if not self.all_tokens else ():
                labels = [own if kept else IGNORED for own, kept in zip(labels, saved[key], strict=True)]
            found["labels"] = labels
        if attended := saved.get("attention_mask"):
            if not any(attended):
                raise DataError("its attention mask hides every token. Remove the row.")
            found = {key: list(compress(values, attended)) for key, values in found.items()}
        if self.head == "seq2seq":
            if not labels:
                raise DataError("a sequence-to-sequence model needs the target's ids in 'labels'.")
            found["labels"] = labels
        return found


class Encoded:
    """A reader's records as token ids."""

    kind: Kind = "token ids"

    def __init__(self, reader: Reader, encode: Callable[..., Ids]) -> None:
        self._reader, self._encode = reader, encode
        self.path, self.remarks = reader.path, reader.remarks

    def __iter__(self) -> Iterator[Record]:
        for record in self._reader:
            try:
                yield Record(record.row, self._encode(record.value), record.label)
            except DataError as error:
                raise broken(self.path, record.row, str(error)) from error

    def contents(self, limit: int | None) -> Iterator[tuple[int, bytes]]:
        return ((1, repr(record.value).encode()) for record in islice(self, limit))


class Windows(Encoded):
    """All records' ids in a row, cut into windows of ``length`` that each begin with ``start``."""

    def __init__(self, reader: Reader, encode: Callable[..., Ids], length: int, start: list[int]) -> None:
        super().__init__(reader, encode)
        self._length, self._start = length, start

    def __iter__(self) -> Iterator[Record]:
        ids: list[int] = []
        labels: list[int] = []
        step, windows = self._length - len(self._start), 0
        self.remarks["windows"] = f"Each is a window of {self._length:,} tokens."
        for record in super().__iter__():
            ids += record.value["input_ids"]
            labels += record.value.get("labels", record.value["input_ids"])
            used = len(ids) - len(ids) % step
            for first in range(0, used, step):
                window = {"input_ids": ids[first : first + step], "labels": labels[first : first + step]}
                windows += 1
                yield Record(record.row, {key: self._start + values for key, values in window.items()})
            del ids[:used], labels[:used]
        if not windows:
            cause = f"its {counted(len(ids), 'token')} fill no window of {self._length:,}."
            raise broken(self.path, None, f"{cause} Give more text, or a smaller --max-length.")
        if ids:
            self.remarks["rest"] = f"Left out for filling no window: the last {counted(len(ids), 'token')}."


@dataclass(frozen=True)
class IdsCollator:
    """Truncates, and pads on the right."""

    head: str
    max_length: int
    padding: int
    labeller: Labeller | None

    def __call__(self, records: Sequence[Record], counts: Counter[str]) -> dict[str, Tensor]:
        rows = [{"attention_mask": [1] * len(own.value["input_ids"]), **own.value} for own in records]
        counts[TRUNCATED] += sum(max(map(len, row.values())) > self.max_length for row in rows)
        if self.head == "causal-lm":
            counts[UNANSWERED] += sum(not self.scores(record) for record in records)
            rows = [{"labels": row["input_ids"], **row} for row in rows]
        fills, batch = {"input_ids": self.padding, "labels": IGNORED}, {}
        for key in (key for key in rows[0] if all(key in row for row in rows)):
            cut = [torch.tensor(row[key][: self.max_length], dtype=torch.long, device="cpu") for row in rows]
            batch[key] = pad_sequence(cut, batch_first=True, padding_value=fills.get(key, 0))
        if self.labeller is not None and self.head == "text-classification":
            batch["labels"] = self.labeller(records)
        return batch

    def scores(self, record: Record) -> bool:
        """Whether a causal language model has anything to predict in it."""
        labels = record.value.get("labels", record.value["input_ids"])
        return any(own != IGNORED for own in labels[1 : self.max_length])

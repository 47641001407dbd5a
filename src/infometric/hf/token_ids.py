"""Examples as lists of token ids: cleaning saved ones, packing into windows, and padding into batches.

A token is scored if the model's prediction of it counts towards the result. Others have the label -100.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import compress, islice
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from infometric.core.errors import DataError
from infometric.core.wording import Option, Phrase
from infometric.data.records import Reader, Record, RecordKind, data_error, format_count
from infometric.hf.batches import ExampleCounts
from infometric.hf.labels import LabelReader
from infometric.hf.lengths import Lengths
from infometric.hf.options import LANGUAGE_MODEL_HEADS
from infometric.model.roles import ANSWER_KEYS, IGNORE_INDEX

#: One example without padding: ``input_ids``, and perhaps ``labels`` and ``token_type_ids``.
TokenIds = dict[str, list[int]]
#: Turns a record's value into token ids.
Encode = Callable[[Any], TokenIds]


@dataclass(frozen=True)
class SavedIdsEncoder:
    """Checks token ids that the data holds, removes their padding, and turns a trainer's masks into labels.

    Attributes:
        head: The model's task, one of `options.HEADS`.
        all_tokens: Whether to score every token, whatever the saved labels and masks say.
    """

    head: str
    vocabulary_size: int
    all_tokens: bool

    def __call__(self, saved: TokenIds) -> TokenIds:
        labels = saved.get("labels")
        self._check_in_vocabulary(saved["input_ids"])
        if labels and self.head in (*LANGUAGE_MODEL_HEADS, "seq2seq"):
            self._check_in_vocabulary([label for label in labels if label != IGNORE_INDEX])

        example = {"input_ids": saved["input_ids"]}
        # GPT-2 would add the embeddings of token types to those of the tokens.
        if "token_type_ids" in saved and self.head != "causal-lm":
            example["token_type_ids"] = saved["token_type_ids"]
        if self.head in LANGUAGE_MODEL_HEADS or (self.head == "token-classification" and labels):
            example["labels"] = self._token_labels(saved)

        if attention_mask := saved.get("attention_mask"):
            if not any(attention_mask):
                raise DataError("its attention mask hides every token. Remove the row.")
            example = {key: list(compress(values, attention_mask)) for key, values in example.items()}

        if self.head == "seq2seq":  # these labels are the target, which the attention mask is not about
            if not labels:
                raise DataError("a sequence-to-sequence model needs the target's ids in 'labels'.")
            example["labels"] = labels
        return example

    def _check_in_vocabulary(self, tokens: list[int]) -> None:
        for token in tokens:
            if not 0 <= token < self.vocabulary_size:
                cause = f"the token id {token} is not among the model's {self.vocabulary_size:,}."
                raise DataError(f"{cause} Use the model's own tokenizer.")

    def _token_labels(self, saved: TokenIds) -> list[int]:
        """A label for each token, which is `IGNORE_INDEX` where the token is not scored."""
        input_ids = saved["input_ids"]
        if self.all_tokens:
            return input_ids

        labels = saved.get("labels") or input_ids
        if len(labels) != len(input_ids):
            raise DataError(f"there are {len(input_ids):,} token ids, but {len(labels):,} labels.")
        for key in ANSWER_KEYS:  # a trainer's masks of the answer's tokens
            if key in saved:
                labels = ignore_unscored(labels, saved[key])
        return labels


def ignore_unscored(labels: Sequence[int], scored: Sequence[int]) -> list[int]:
    """The labels, with `IGNORE_INDEX` wherever the mask ``scored`` is false."""
    return [label if is_scored else IGNORE_INDEX for label, is_scored in zip(labels, scored, strict=True)]


class EncodedReader:
    """A `Reader` that gives another reader's records as token ids. Checking them adds them to ``lengths``."""

    kind: RecordKind = "token ids"

    def __init__(self, reader: Reader, encode: Encode, lengths: Lengths | None = None) -> None:
        self._reader = reader
        self._lengths = lengths
        self._encode = encode
        self.path = reader.path
        self.remarks = reader.remarks

    def __iter__(self) -> Iterator[Record]:
        for record in self._reader:
            try:
                yield Record(record.row, self._encode(record.value), record.label, record.skipped)
            except DataError as error:
                raise data_error(self.path, record.row, error.phrase) from error

    def check_and_serialize(self, limit: int | None) -> Iterator[tuple[int, bytes]]:
        for record in islice(self, limit):
            if self._lengths is not None:
                self._lengths.add(record.row, max(map(len, record.value.values())))
            yield 1, repr(record.value).encode()  # one more record, and its bytes to hash


class PackedReader(EncodedReader):
    """A `Reader` that concatenates the records' token ids, and cuts them into windows of ``length``.

    Every window begins with ``prefix``, which counts towards its length. A last, incomplete one is dropped.
    """

    def __init__(self, reader: Reader, encode: Encode, length: int, prefix: list[int]) -> None:
        super().__init__(reader, encode)
        self._length = length
        self._prefix = prefix

    def __iter__(self) -> Iterator[Record]:
        self.remarks["windows"] = f"Each is a window of {self._length:,} tokens."
        stride = self._length - len(self._prefix)
        pending_ids: list[int] = []
        pending_labels: list[int] = []
        windows = 0

        for record in super().__iter__():
            pending_ids += record.value["input_ids"]
            pending_labels += labels_of(record.value)
            used = len(pending_ids) - len(pending_ids) % stride
            for start in range(0, used, stride):
                window = {
                    "input_ids": self._prefix + pending_ids[start : start + stride],
                    "labels": self._prefix + pending_labels[start : start + stride],
                }
                windows += 1
                yield Record(record.row, window)
            del pending_ids[:used]
            del pending_labels[:used]

        leftover = format_count(len(pending_ids), "token")
        if not windows:
            cause = Phrase(
                "its {tokens} fill no window of {length}. Give more text, or a smaller {option}.",
                tokens=leftover,
                length=f"{self._length:,}",
                option=Option("max_length"),
            )
            raise data_error(self.path, None, cause)
        if pending_ids:
            self.remarks["rest"] = f"Left out for filling no window: the last {leftover}."


@dataclass(frozen=True)
class TokenIdsCollator:
    """Truncates token ids, and pads them on the right to ``(examples, tokens)``.

    Attributes:
        read_labels: Reads a classifier's labels, if they are wanted.
    """

    head: str
    max_length: int
    pad_token_id: int
    read_labels: LabelReader | None

    def __call__(self, records: Sequence[Record], counts: ExampleCounts) -> dict[str, Tensor]:
        examples = []
        for record in records:
            example = {"attention_mask": [1] * len(record.value["input_ids"]), **record.value}
            if any(len(values) > self.max_length for values in example.values()):
                counts.truncated += 1
            if self.head == "causal-lm":
                example = {"labels": example["input_ids"], **example}
                if not self.has_scored_token(record):
                    counts.unanswered += 1
            examples.append(example)

        batch = {}
        for key in examples[0]:
            if all(key in example for example in examples):
                batch[key] = self._pad(key, [example[key] for example in examples])
        if self.read_labels is not None and self.head == "text-classification":
            batch["labels"] = self.read_labels(records)
        return batch

    def has_scored_token(self, record: Record) -> bool:
        """Whether a causal language model has a token to predict in a record, after truncation."""
        # Nothing precedes the first token, so it is never predicted.
        return any(label != IGNORE_INDEX for label in labels_of(record.value)[1 : self.max_length])

    def _pad(self, key: str, rows: list[list[int]]) -> Tensor:
        padding = {"input_ids": self.pad_token_id, "labels": IGNORE_INDEX}.get(key, 0)
        truncated = [torch.tensor(row[: self.max_length], dtype=torch.long, device="cpu") for row in rows]
        return pad_sequence(truncated, batch_first=True, padding_value=padding)


def labels_of(example: TokenIds) -> list[int]:
    """A language model's labels for an example. Without any, every token is its own label."""
    return example.get("labels", example["input_ids"])

"""Group records into batches, and count the examples that were truncated or add nothing to the result.

A record's row is its place in the user's data, counted from 1, such as its line in a file.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import islice
from typing import Any

import torch

from infometric.core.errors import ErrorLocation, InfometricError, NonFiniteError, TooLargeError
from infometric.core.wording import Option, Phrase
from infometric.data.opening import Data
from infometric.data.records import Record, format_count


@dataclass
class ExampleCounts:
    """How many examples did not reach the result in full. Collators add to these counts.

    Attributes:
        truncated: Examples that were longer than the maximum length.
        single_token: Texts of one token, in which a causal language model has nothing to predict.
        unanswered: Chats or token ids with no token to predict within the maximum length, such as a chat
            that is cut off before its answer.
    """

    truncated: int = 0
    single_token: int = 0
    unanswered: int = 0

    def __add__(self, other: "ExampleCounts") -> "ExampleCounts":
        return ExampleCounts(
            self.truncated + other.truncated,
            self.single_token + other.single_token,
            self.unanswered + other.unanswered,
        )

    def notes(self, max_length: int | None) -> list[str]:
        """A sentence on each count that is not zero, for the result's notes."""
        notes: list[str] = []
        if self.truncated:
            notes.append(
                Phrase(
                    "{texts} truncated to {length} tokens; {option} sets that.",
                    texts=format_count(self.truncated, "text"),
                    length=max_length,
                    option=Option("max_length"),
                )
            )
        if self.single_token:
            texts = format_count(self.single_token, "text")
            notes.append(f"{texts} of one token counted as zero: nothing is predicted.")
        if self.unanswered:
            examples = format_count(self.unanswered, "example")
            cause = f"no answer lies within {max_length} tokens" if self.truncated else "there is no answer"
            notes.append(f"{examples} counted as zero: {cause}.")
        return notes


#: Turns records into a batch, and adds to the counts in its second argument.
Collate = Callable[[Sequence[Record], ExampleCounts], Any]


class Batches:
    """One process's share of the batches. Each iteration reads and collates the records again.

    The ``ranks`` processes take the batches in turn: this one gets number ``rank``, ``rank + ranks``, ...

    Attributes:
        counts: The counts of the current or latest iteration.
    """

    def __init__(self, data: Data, collate: Collate, batch_size: int, rank: int = 0, ranks: int = 1) -> None:
        self._data = data
        self._collate = collate
        self._batch_size = batch_size
        self._rank = rank
        self._ranks = ranks
        self._current_rows: tuple[int, int] | None = None  # of the first and last record of the batch in use
        self.counts = ExampleCounts()

    def __len__(self) -> int:
        first_example = self._rank * self._batch_size
        return len(range(first_example, self._data.count, self._ranks * self._batch_size))

    def __iter__(self) -> Iterator[Any]:
        self.counts = ExampleCounts()
        for records in islice(self._record_groups(), self._rank, None, self._ranks):
            self._current_rows = (records[0].row, records[-1].row)
            yield self._collate(records, self.counts)
            self._current_rows = None

    @contextmanager
    def locating_errors(self) -> Iterator[None]:
        """If the batch in use may have caused an error, add a note to it such as "data.csv, rows 9 to 16"."""
        self._current_rows = None
        try:
            yield
        except Exception as error:
            if self._current_rows and _is_out_of_memory(error):
                raise self._memory_error() from error
            # Our other errors are about the model or the arguments, or name their row already.
            caused_by_batch = isinstance(error, NonFiniteError) or not isinstance(error, InfometricError)
            if self._current_rows and caused_by_batch:
                first, last = self._current_rows
                rows = f"row {first}" if first == last else f"rows {first} to {last}"
                error.add_note(ErrorLocation(f"{self._data.reader.path}, {rows}"))
            raise

    def _memory_error(self) -> TooLargeError:
        remedy = Phrase(
            "Use a smaller {batch_size}, cut long texts with {max_length}, or select fewer with {params}.",
            batch_size=Option("batch_size"),
            max_length=Option("max_length"),
        )
        return TooLargeError(f"The memory ran out on a batch of {self._data.reader.path}.", remedy=remedy)

    def _record_groups(self) -> Iterator[list[Record]]:
        records = iter(self._data)
        while group := list(islice(records, self._batch_size)):
            yield group


def _is_out_of_memory(error: Exception) -> bool:
    """The CPU's allocator raises a plain ``RuntimeError``."""
    return isinstance(error, torch.OutOfMemoryError | MemoryError) or "can't allocate memory" in str(error)

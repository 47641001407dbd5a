"""How many tokens an example may have. Nothing is cut unless the user gives a length."""

import logging
from dataclasses import dataclass, field, replace

from infometric.core.errors import ArgumentError
from infometric.core.wording import Option, Phrase
from infometric.data.opening import Data
from infometric.data.records import data_error
from infometric.hf.options import DataOptions
from infometric.run.checkpoint.options import Checkpoint, sweep_path
from infometric.run.checkpoint.storage import read_record

logger = logging.getLogger(__name__)

WINDOW_LENGTH = 512  # the default, when the examples are packed
MAX_LENGTH_SETTING = "max length"  # its key in the settings of results and checkpoints

_EARLIER_DEFAULT = 512  # the length that earlier releases cut to, unless the model's limit was lower
_NO_LIMIT = 10**9  # a tokenizer that knows no limit gives a larger number


@dataclass
class Lengths:
    """The bounds that a model sets on an example's tokens, and a tally of the examples against them.

    Attributes:
        least: The fewest tokens that make an example.
        most: The model's limit.
        window: The default length of a window.
        may_pack: Whether the model can read windows.
    """

    least: int
    most: float
    window: int
    may_pack: bool
    _longest: int = field(default=0, init=False)
    _too_long: int = field(default=0, init=False)
    _first_too_long: tuple[int, int] = field(default=(0, 0), init=False)  # its row, and its length

    def check(self, max_length: int) -> int:
        """Return the user's length, which must lie within the bounds."""
        if self.least <= max_length <= self.most:
            return int(max_length)
        cause = Phrase(
            "{option} is {length}, and this model takes {bound} tokens.",
            option=Option("max_length"),
            length=f"{max_length:,}",
            bound=f"at least {self.least}" if max_length < self.least else f"at most {self.most:,}",
        )
        raise ArgumentError(cause, remedy="Use that.")

    def add(self, row: int, length: int) -> None:
        """Count an example."""
        self._longest = max(self._longest, length)
        if length > self.most:
            self._first_too_long = self._first_too_long if self._too_long else (row, length)
            self._too_long += 1

    def for_all(self, data: Data) -> int:
        """A length that cuts none of the examples: the model's limit, or if it has none, the longest's.

        Raises:
            DataError: An example is beyond the limit.
        """
        if self.most >= _NO_LIMIT:
            return max(self.least, self._longest)
        if not self._too_long:
            return int(self.most)

        row, length = self._first_too_long
        share = f"; {self._too_long:,} of the {data.count:,} examples are too long"
        split = Phrase("Read it in windows with {pack}", pack=Option("pack", True))
        message = Phrase(
            "it has {length} tokens, and the model takes {limit}{share}. {split}, or cut it with {cut}.",
            split=split if self.may_pack else "Split it",
            length=f"{length:,}",
            limit=f"{self.most:,}",
            share=share if self._too_long > 1 else "",
            cut=Option("max_length", int(self.most)),
        )
        raise data_error(data.reader.path, row, message)


def with_length_of(checkpoint: Checkpoint, options: DataOptions) -> DataOptions:
    """The options with which to resume: a run that was begun with its texts cut goes on cutting them.

    Earlier releases cut texts without being asked, so the command that began the run may have no length.
    """
    path = sweep_path(checkpoint, sweep=1, rank=0)
    if options.max_length is not None or options.pack or not path.exists():
        return options

    record = read_record(path)
    length = str(record.get("settings", record["identity"]).get(MAX_LENGTH_SETTING))
    if not length.isdigit() or int(length) > _EARLIER_DEFAULT:
        return options
    logger.info(f"As when the run was begun, texts have at most {length} tokens.")
    return replace(options, max_length=int(length))

"""MODEL and DATA, loaded and ready for a function of the library."""

import os
import sys
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import redirect_stdout
from itertools import islice
from typing import Any, TypeVar

import torch

from infometric.cli.messages import say
from infometric.cli.options import Inputs
from infometric.cli.scripts import load_script, names_script
from infometric.cli.vocabulary import flag
from infometric.core.errors import ArgumentError, ErrorLocation, InfometricError, NonFiniteError
from infometric.data.opening import Data
from infometric.data.records import counted
from infometric.hf.collators import TRUNCATED, UNANSWERED, UNSCORED
from infometric.hf.placing import place
from infometric.hf.reading import load_pretrained
from infometric.hf.subject import Subject, float_type

T = TypeVar("T")


def choose_device(name: str) -> torch.device:
    """The device of this process. Under torchrun, each takes the GPU of its local rank."""
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    if name == "cuda":
        name = f"cuda:{os.environ.get('LOCAL_RANK', 0)}"
    available = ["cpu", *(f"cuda:{index}" for index in range(torch.cuda.device_count()))]
    available += ["mps"] * torch.backends.mps.is_available()
    if name not in available:
        raise ArgumentError(f"There is no device {name!r} here.\nUse --device with {', '.join(available)}.")
    if name.startswith("cuda"):
        torch.cuda.set_device(name)
    return torch.device(name)


class Workload:
    """A model on its device, and one rank's share of its batches, made anew each time they are read.

    Attributes:
        settings: How the model and the data were read, for the report.
        counts: What has been done to the records of the latest reading.
    """

    def __init__(
        self, inputs: Inputs, data: Data, device: torch.device, shard: tuple[int, int] = (0, 1)
    ) -> None:
        self._inputs = inputs
        self._rank, self._ranks = shard
        self._rows: tuple[int, int] | None = None  # of the batch in hand, for messages
        self.counts = Counter[str]()
        self.subject = _load(inputs, data)
        self.data, model = self.subject.data, self.subject.model
        default = "the adapter's" if hasattr(model, "peft_config") else "all"
        self.settings = {
            "model": inputs.model,
            **({"base model": inputs.base_model} if inputs.base_model else {}),
            "data": str(inputs.data),
            **self.subject.settings,
            "parameters": ", ".join(inputs.params) or default,
            "batch size": str(inputs.batch_size),
            "dtype": str(float_type(model)).removeprefix("torch."),
            "device": place(self.subject, inputs, device, self._ranks, self),
        }
        self._rows = None

    def __len__(self) -> int:
        size = self._inputs.batch_size
        return len(range(self._rank * size, self.data.count, self._ranks * size))

    def __iter__(self) -> Iterator[Any]:
        self.counts.clear()
        records = iter(self.data)
        groups = iter(lambda: list(islice(records, self._inputs.batch_size)), [])
        for group in islice(groups, self._rank, None, self._ranks):
            self._rows = group[0].row, group[-1].row
            yield self.subject.collate(group, self.counts)
            self._rows = None

    def run(self, function: Callable[..., T], **options: Any) -> T:
        """Call ``function(model, data, family, ...)``. An error on one batch names its rows."""
        subject, params = self.subject, self._inputs.params or None
        options |= {"forward": subject.forward} if subject.forward else {}
        try:
            with redirect_stdout(sys.stderr):
                return function(subject.model, self, subject.family, params=params, progress=True, **options)
        except Exception as error:
            if self._rows and (isinstance(error, NonFiniteError) or not isinstance(error, InfometricError)):
                first, last = self._rows
                rows = f"row {first}" if first == last else f"rows {first} to {last}"
                error.add_note(ErrorLocation(f"{self._inputs.data}, {rows}"))
            raise

    def notes(self) -> Iterator[str]:
        """What was done to the texts."""
        if count := self.counts[TRUNCATED]:
            length = self.settings["max length"]
            yield f"{counted(count, 'text')} truncated to {length} tokens; --max-length sets that."
        if count := self.counts[UNSCORED]:
            yield f"{counted(count, 'text')} of one token counted as zero: nothing is predicted."
        if count := self.counts[UNANSWERED]:
            length = self.settings["max length"]
            yield f"{counted(count, 'example')} counted as zero: no answer lies within {length} tokens."


def _load(inputs: Inputs, data: Data) -> Subject:
    say(f"Loading {inputs.model} ...")
    script = names_script(inputs.model)
    for option in ("max_length", "pack", "all_tokens"):
        if getattr(inputs, option) and (script or data.reader.kind in ("arrays", "images")):
            raise ArgumentError(
                f"{flag(option)} applies only to texts for a Hugging Face model.\nLeave it out."
            )
    if inputs.base_model and script:
        raise ArgumentError("--base-model applies only to a PEFT adapter.\nLeave it out.")
    with redirect_stdout(sys.stderr):  # a model's own prints would spoil --json
        return load_script(inputs, data) if script else load_pretrained(inputs, data)

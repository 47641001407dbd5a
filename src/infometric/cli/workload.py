"""MODEL and DATA, loaded and ready for a function of the library."""

import os
import sys
from collections import Counter
from collections.abc import Callable
from contextlib import redirect_stdout
from dataclasses import fields
from typing import Any, TypeVar

import torch

from infometric.cli.data.records import counted
from infometric.cli.data.source import Data
from infometric.cli.messages import Place, say
from infometric.cli.models.collators import TRUNCATED, UNSCORED
from infometric.cli.models.loading import Loading, load_subject
from infometric.cli.models.subject import Batches, float_type
from infometric.cli.options import Inputs
from infometric.core.errors import ArgumentError, InfometricError, NonFiniteError
from infometric.schedules.adaptive import Adaptive

T = TypeVar("T")


def choose_device(name: str) -> torch.device:
    """The device of this process. Under torchrun, each takes the GPU of its local rank."""
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    if name == "cuda":
        name = f"cuda:{os.environ.get('LOCAL_RANK', 0)}"
    available = ["cpu", *(f"cuda:{index}" for index in range(torch.cuda.device_count()))]
    if name not in available:
        raise ArgumentError(f"There is no device {name!r} here.\nUse --device with {', '.join(available)}.")
    if name != "cpu":
        torch.cuda.set_device(name)
    return torch.device(name)


class Workload:
    """A model on its device, with one rank's batches.

    Attributes:
        subject: The model.
        batches: Its batches.
        settings: How both were read, for the report.
    """

    def __init__(
        self,
        inputs: Inputs,
        data: Data,
        device: torch.device,
        shard: tuple[int, int] = (0, 1),
        labelled: bool = False,
    ) -> None:
        say(f"Loading {inputs.model} ...")
        options: dict[str, Any] = vars(inputs) | {"labelled": labelled}
        loading = Loading(**{field.name: options[field.name] for field in fields(Loading)})
        with redirect_stdout(sys.stderr):  # a model's own prints would spoil --json
            self.subject = load_subject(inputs.model, data.reader, loading)
        model = self.subject.model.to(device)
        self.batches = Batches(data, self.subject.collate, inputs.batch_size, *shard)
        self.settings = {
            "model": inputs.model,
            "data": str(inputs.data),
            **self.subject.settings,
            "parameters": ", ".join(inputs.params) or "all",
            "batch size": str(inputs.batch_size),
            "dtype": str(float_type(model)).removeprefix("torch."),
            "device": device.type if shard[1] == 1 else f"{device.type}, {shard[1]} ranks",
        }
        self._inputs = inputs

    def run(self, function: Callable[..., T], **options: Any) -> T:
        """Call ``function(model, data, family, ...)``. An error on one batch names its rows."""
        subject, params = self.subject, self._inputs.params or None
        try:
            with redirect_stdout(sys.stderr):
                return function(
                    subject.model, self.batches, subject.family, params=params, progress=True, **options
                )
        except Exception as error:
            if self.batches.rows and (
                isinstance(error, NonFiniteError) or not isinstance(error, InfometricError)
            ):
                first, last = self.batches.rows
                rows = f"row {first}" if first == last else f"rows {first} to {last}"
                if isinstance(error, NonFiniteError) and isinstance(options.get("estimator"), Adaptive):
                    rows = f"row {last} or before"  # it works on batches that it has held back
                error.add_note(Place(f"{self._inputs.data}, {rows}"))
            raise

    def notes(self, counts: Counter[str]) -> list[str]:
        """What was done to the texts."""
        notes = []
        if counts[TRUNCATED]:
            texts, length = counted(counts[TRUNCATED], "text"), self.settings["max length"]
            notes.append(f"{texts} truncated to {length} tokens; --max-length sets that.")
        if counts[UNSCORED]:
            notes.append(
                f"{counted(counts[UNSCORED], 'text')} of one token counted as zero: nothing is predicted."
            )
        return notes

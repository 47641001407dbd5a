"""One rank's progress through a sweep, which is one pass over the data.

The batches that a checkpoint covers are verified and skipped, and the sums are saved as the rest are run. One
or two of the covered batches are run again, and compared with their *sketch*: a summary of their results.
"""

import time
from collections.abc import Callable, Generator, Iterable, Iterator
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path
from typing import Any

from infometric.core.tensor_files import open_tensors
from infometric.core.wording import Option, Phrase
from infometric.engine.engine import Evaluation
from infometric.run.checkpoint import format1
from infometric.run.checkpoint.example_values import ExampleValues, ValueChecksums, changed_values
from infometric.run.checkpoint.options import Checkpoint, CheckpointError, another_run_error, warn
from infometric.run.checkpoint.signals import DeferredSignals
from infometric.run.checkpoint.sketch import BatchSketch, changed_results, take_sketch
from infometric.run.checkpoint.storage import write_checkpoint
from infometric.run.checkpoint.user_code import preserve_random_states
from infometric.run.identity import digest
from infometric.run.loop import Loop
from infometric.run.state import SweepState
from infometric.schedules.base import StepWithGraph


@dataclass(frozen=True)
class Progress:
    """How far a sweep has come.

    Attributes:
        batches: The number of batches so far.
        data: A digest of those batches.
        example_values: Checksums of what the user's functions, such as example weights, gave for them.
    """

    batches: int = 0
    data: str = ""
    example_values: ValueChecksums = field(default_factory=dict)


@dataclass
class Cursor:
    """Reads and writes the checkpoint file of one rank and sweep. The loop calls `pending` and `observe`.

    Attributes:
        checkpoint: The user's options.
        path: The file.
        header: The entries of the file's record that identify the run: its identity and settings.
        saved: The record to resume from, whose header has been found to match; None to start afresh.
        state: What is saved and restored.
        loop: Runs the batches that are repeated.
        estimator: The run's estimator.
        held_batches: Returns how many of the latest batches the schedule has not yet added to the sums.
    """

    checkpoint: Checkpoint
    path: Path
    header: dict[str, Any]
    saved: dict[str, Any] | None
    state: SweepState
    loop: Loop
    estimator: object
    held_batches: Callable[[], int]

    def __post_init__(self) -> None:
        self._example_values = ExampleValues(self.loop.engine, self.loop.geometry, self.estimator)
        # The first entry is what the sums cover. One more follows for each batch that is held back.
        self._progress = [Progress()]
        self._sketches: list[BatchSketch] = []
        self._sketch_due = True
        self._last_save_failed = False

    def pending(self, batches: Iterable[Any]) -> Generator[tuple[Any, bool], None, None]:
        """Yield each batch, and whether to run it. The caller must run it before asking for the next."""
        stream = iter(batches)
        if self.saved:
            for batch in self._resume(self.saved, stream):
                yield batch, False
            if self.saved["finished"]:
                return

        with DeferredSignals() as signals:
            due = time.monotonic() + self.checkpoint.every
            for batch in stream:
                yield batch, True
                self._advance(batch)
                if signals.pending or time.monotonic() >= due:
                    self._save(finished=False)
                    due = time.monotonic() + self.checkpoint.every
                    signals.deliver()
            self._save(finished=not self.held_batches())

    def observe(self, step: StepWithGraph) -> None:
        """Sketch the first batch in which a position counts, and the first such batch after each save.

        To sketch at the time of saving would take another forward pass, and after SIGTERM there may be no
        time for that, or no other ranks left to send their shards of the weights.
        """
        if self._sketch_due and step.positions.counts.any():
            self._sketches.append(take_sketch(step, self._progress[-1].batches, self.estimator))
            self._sketch_due = False

    def _resume(self, saved: dict[str, Any], stream: Iterator[Any]) -> Iterator[Any]:
        """Yield the batches that are in the saved sums, verify them, and load the sums."""
        is_format1 = saved["format"] == 1
        self._sketches = [] if is_format1 else list(saved["sketches"])
        sketches = {sketch["number"]: sketch for sketch in self._sketches}

        format1_digest = ""
        for number, batch in enumerate(islice(stream, saved["batches"])):
            if number in sketches:
                self._verify_sketch(sketches[number], batch)
            if is_format1:
                format1_digest = format1.digest(format1_digest, batch)
            self._advance(batch)
            yield batch

        # The sums are loaded last, since a schedule may stop reading data once they are precise enough.
        self.state.restore(saved)
        with open_tensors(self.path) as sums:
            self.state.accumulator.load_state_dict(sums)

        progress = self._progress[-1]
        data_digest = format1_digest if is_format1 else progress.data
        has_more_data = saved["finished"] and any(True for _ in stream)
        if data_digest != saved["data"] or has_more_data:
            raise self._other_data_error()
        if not is_format1:
            self._refuse_unless_ignored(changed_values(saved["example values"], progress.example_values))

    def _verify_sketch(self, sketch: BatchSketch, batch: Any) -> None:
        if digest(batch) != sketch["data"]:
            raise self._other_data_error()
        engine = self.loop.engine
        with preserve_random_states(engine.layout.device):
            step = self.loop.step(Evaluation(engine, batch), sketch["number"])
            changed = changed_results(sketch, step, self.estimator)
        self._refuse_unless_ignored(changed)

    def _refuse_unless_ignored(self, changed: list[str]) -> None:
        ignore = self.checkpoint.ignore
        ignored = [ignore] if isinstance(ignore, str) else ignore
        if refused := [name for name in changed if name not in ignored]:
            advice = Phrase(
                "The weights and data are the same, so some code or a value that it reads has changed. If "
                "only the rounding has, as with other hardware or kernels, go back to the old ones, or "
                "accept that with the checkpoint's option {option}.",
                option=Option("ignore", changed),
            )
            raise another_run_error(self.checkpoint, refused, advice)
        if changed:
            warn(
                f"The run resumes from {self.checkpoint.folder} as it was told to, although these differ: "
                f"{'; '.join(changed)}. The result mixes both runs."
            )

    def _other_data_error(self) -> CheckpointError:
        return another_run_error(self.checkpoint, ["data, or the order or size of its batches"])

    def _advance(self, batch: Any) -> None:
        previous = self._progress[-1]
        progress = Progress(
            batches=previous.batches + 1,
            data=digest(previous.data, batch),
            example_values=self._example_values.add(previous.example_values, batch, previous.batches),
        )
        self._progress.append(progress)
        del self._progress[: -1 - self.held_batches()]

    def _save(self, finished: bool) -> None:
        progress = self._progress[0]
        covered = [sketch for sketch in self._sketches if sketch["number"] < progress.batches]
        held = self._sketches[len(covered) :]
        del covered[1:-1]  # keep the first and the latest
        self._sketches = covered + held
        self._sketch_due = True

        record = {
            **self.header,
            **self.state.record(),
            "batches": progress.batches,
            "data": progress.data,
            "example values": progress.example_values,
            "sketches": covered,
            "finished": finished,
        }
        try:
            write_checkpoint(self.path, record, self.state.accumulator.state_dict())
            self._last_save_failed = False
        except OSError as error:  # the sums are sound, so the run goes on
            if not self._last_save_failed:
                cause = getattr(error.__cause__ or error, "strerror", None) or error
                warn(
                    f"No checkpoint could be written to {self.path.parent} ({cause}). The run goes on, but "
                    "if it stops, the work since the last checkpoint is lost."
                )
            self._last_save_failed = True

"""Save a run's sums now and then, and take them up again.

Each sweep of each rank has a file of its own, so ranks need not agree on when to save. The file names
the run, and holds a digest of the batches that it covers. Resuming reads those batches again, without
running the model, and compares.
"""

import json
import os
import signal
import tempfile
import threading
import time
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import KW_ONLY, dataclass, field
from itertools import islice
from numbers import Real
from pathlib import Path
from typing import Any, Self

from torch import Tensor

from infometric.core.errors import ArgumentError, InfometricError
from infometric.core.files import FileError, PathLike, read_tensors, write_tensors
from infometric.run.identity import GIVENS, VERSION, Identity, differences, digest
from infometric.run.state import State

_FORMAT = 1
_SAVED = "sweep*-rank*.safetensors"
_LEFT_BY_A_KILL = ".*.partial"


class CheckpointError(InfometricError):
    """A checkpoint belongs to another run, is damaged, or cannot be written."""


@dataclass(frozen=True)
class Checkpoint:
    """Where and how often a run saves its sums. The same call again goes on from there.

    A run also saves at the end of the batch in which it gets Ctrl-C or SIGTERM. The data must come in the
    same order each time. A checkpoint from another model, other data or other settings is refused.

    Args:
        folder: A folder for this run alone, made if need be.
        every: Seconds between saves.
        keep: Whether to leave the files when the run has finished.
        settings: Whatever else must be the same on resuming, by name.
    """

    folder: PathLike
    _: KW_ONLY
    every: float = 300.0
    keep: bool = False
    settings: Mapping[str, str] = field(default_factory=dict)

    def __post_init__(self) -> None:
        if not isinstance(self.folder, str | os.PathLike):
            raise ArgumentError(
                f"checkpoint must be a folder's path or an im.Checkpoint, not {self.folder!r}."
            )
        if not (isinstance(self.every, Real) and self.every >= 0):
            raise ArgumentError(f"every must be a number of seconds, zero or more, not {self.every!r}.")

    def exists(self) -> bool:
        """Whether there is anything to resume from."""
        return any(Path(self.folder).glob(_SAVED))

    def clear(self) -> None:
        """Delete the checkpoint's files, and the folder if that leaves it empty."""
        for path in [*Path(self.folder).glob(_SAVED), *Path(self.folder).glob(_LEFT_BY_A_KILL)]:
            path.unlink(missing_ok=True)
        with suppress(OSError):
            os.rmdir(self.folder)


@contextmanager
def journal(checkpoint: Checkpoint | PathLike | None) -> Iterator["Journal | None"]:
    """The `Journal` for the sweeps that build one result. Later ones, for a product, are not saved."""
    if checkpoint is None:
        yield None
        return
    opened = Journal(checkpoint if isinstance(checkpoint, Checkpoint) else Checkpoint(checkpoint))
    try:
        yield opened
        if not opened.checkpoint.keep:
            opened.checkpoint.clear()
    finally:
        opened.active = False
        with suppress(OSError):
            os.rmdir(opened.checkpoint.folder)  # if nothing was saved


@dataclass
class Journal:
    """A checkpoint in use. It numbers the sweeps, and is ``active`` until the result is built."""

    checkpoint: Checkpoint
    active: bool = True
    sweeps: int = 0

    def begin(self, state: State, identity: Identity, rank: int, held: Callable[[], int]) -> "Bookmark":
        """Start the next sweep, from where it was left if it was."""
        self.sweeps += 1
        path = Path(self.checkpoint.folder, f"sweep{self.sweeps}-rank{rank}.safetensors")
        return Bookmark(path, state, {**identity, **self.checkpoint.settings}, self.checkpoint.every, held)


class Bookmark:
    """One rank's place in one sweep. ``held`` says how many of the latest batches are in no sum yet."""

    def __init__(
        self, path: Path, state: State, identity: Identity, every: float, held: Callable[[], int]
    ) -> None:
        self._path, self._state, self._identity, self._every = path, state, identity, every
        self._held, self._batches = held, 0
        self._digests = [""]  # of the batches in the sums, and then with each one that is held back
        with self._writing():
            tempfile.TemporaryFile(dir=path.parent).close()

    def pending(self, batches: Iterable[Any]) -> Generator[tuple[Any, bool], None, None]:
        """Each batch, with whether it is still to do. That must be done before the next is asked for."""
        stream, finished = iter(batches), False
        if saved := self._load():
            record, tensors = saved
            for batch in islice(stream, record["batches"]):
                self._pass(batch)
                yield batch, False
            self._state.restore(record)
            self._state.accumulator.load_state_dict(tensors)  # only now: a source may end by what they say
            del saved, tensors
            finished = record["finished"]
            if self._digests[0] != record["data"] or (finished and any(True for _ in stream)):
                raise self._foreign(["data, or the order or size of its batches"])
        with _HeldSignal() as signalled:
            due = time.monotonic() + self._every
            for batch in stream:
                yield batch, True
                self._pass(batch)
                if signalled.number or time.monotonic() >= due:
                    self._save(finished=False)
                    due = time.monotonic() + self._every
                    signalled.release()
            if not finished:
                self._save(finished=not self._held())

    def _pass(self, batch: Any) -> None:
        self._batches += 1
        self._digests = [*self._digests, digest(self._digests[-1], batch)][-1 - self._held() :]

    def _save(self, finished: bool) -> None:
        record = self._state.record() | {"format": _FORMAT, "identity": self._identity, "finished": finished}
        record |= {"batches": self._batches - self._held(), "data": self._digests[0]}
        with self._writing():
            write_tensors(
                self._path, self._state.accumulator.state_dict(), {"checkpoint": json.dumps(record)}
            )

    def _load(self) -> tuple[dict[str, Any], dict[str, Tensor]] | None:
        if not self._path.exists():
            return None
        try:
            tensors, metadata = read_tensors(self._path)
            record = json.loads(metadata["checkpoint"])
        except (FileError, KeyError, ValueError) as error:
            raise CheckpointError(
                f"{self._path} is damaged, or is not a checkpoint.\nDelete it to do that part again."
            ) from error
        if record.get("format", 1) > _FORMAT:
            raise CheckpointError(
                f"{self._path} is from a later release.\nUpgrade infometric to resume from it."
            )
        changed = [name for name in differences(record["identity"], self._identity) if name != VERSION]
        if changed == [GIVENS]:  # another machine may pick other eigenvectors: do this sweep again
            return None
        if changed:
            raise self._foreign(changed)
        return record, tensors

    def _foreign(self, changed: list[str]) -> CheckpointError:
        return CheckpointError(
            f"The checkpoint in {self._path.parent} is from another run. What differs: {'; '.join(changed)}."
            "\nResume with what that run had, or delete the folder to start again."
        )

    @contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            self._path.parent.mkdir(parents=True, exist_ok=True)
            yield
        except OSError as error:
            cause = error.strerror or error.__cause__
            raise CheckpointError(
                f"No checkpoint can be written to {self._path.parent} ({cause}).\n"
                "Make room there, or choose another folder."
            ) from error


class _HeldSignal:
    """Holds back one Ctrl-C or SIGTERM, as the sums are of no use in mid-batch. A second gets through."""

    def __init__(self) -> None:
        self.number: int | None = None
        self._handlers: dict[int, Any] = {}

    def __enter__(self) -> Self:
        if threading.current_thread() is threading.main_thread():
            for number in (signal.SIGINT, signal.SIGTERM):
                if signal.getsignal(number) not in (None, signal.SIG_IGN):
                    self._handlers[number] = signal.signal(number, self._hold)
        return self

    def __exit__(self, *_: object) -> None:
        self._restore()
        self.release()

    def release(self) -> None:
        """Let the signal that is held, if any, take its course."""
        number, self.number = self.number, None
        if number:
            signal.raise_signal(number)

    def _hold(self, number: int, _frame: object) -> None:
        self.number = number
        self._restore()

    def _restore(self) -> None:
        while self._handlers:
            signal.signal(*self._handlers.popitem())

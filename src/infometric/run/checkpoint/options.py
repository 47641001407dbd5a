"""The public `Checkpoint`, which says where and how often to save, and the errors of checkpointing."""

import os
import re
import warnings
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import KW_ONLY, dataclass, field
from numbers import Real
from pathlib import Path

from infometric.core.errors import ArgumentError, InfometricError
from infometric.core.file_kinds import safetensors_header
from infometric.core.files import PathLike, clear_leftovers
from infometric.core.wording import Phrase, printable

_SWEEP_FILE = re.compile(r"sweep\d+-rank\d+\.safetensors")


class CheckpointError(InfometricError):
    """A checkpoint belongs to another run, is damaged, or cannot be written."""


@dataclass(frozen=True)
class Checkpoint:
    """Where and how often a run saves its progress. Repeat the same call to resume.

    A run also saves at the end of the batch in which it gets Ctrl-C or SIGTERM. The data must come in the
    same order each time. A checkpoint from other weights, data or settings is refused. To detect code that
    behaves differently, a resumed run repeats one or two batches, and stops if their results have changed.

    Args:
        folder: A folder for this run alone, made if need be.
        every: Seconds between saves.
        keep: Whether to leave the files when the run has finished.
        settings: Whatever else must be the same on resuming, by name.
        ignore: Results that may differ on resuming, with a warning, as when other hardware rounds very
            differently. Give their exact names from the error, such as ``["outputs", "gradients"]``.
            Any other name or pattern has no effect, and weights, data and settings must always match.
    """

    folder: PathLike
    _: KW_ONLY
    every: float = 300.0
    keep: bool = False
    settings: Mapping[str, str] = field(default_factory=dict)
    ignore: str | Sequence[str] = ()

    def __post_init__(self) -> None:
        if not isinstance(self.folder, str | os.PathLike):
            raise ArgumentError(
                f"checkpoint must be a folder's path or an im.Checkpoint, not {self.folder!r}."
            )
        if not (isinstance(self.every, Real) and self.every >= 0):
            raise ArgumentError(f"every must be a number of seconds, zero or more, not {self.every!r}.")

    def exists(self) -> bool:
        """Whether there is anything to resume from."""
        return bool(_sweep_files(self.folder))

    def clear(self) -> None:
        """Delete the checkpoint's files, and the folder if that leaves it empty."""
        remove_files(self, keep_folder=False)


def sweep_path(checkpoint: Checkpoint, sweep: int, rank: int) -> Path:
    """The file of one rank's part of a sweep, which is one pass over the data. Sweeps are numbered from 1."""
    return Path(checkpoint.folder, f"sweep{sweep}-rank{rank}.safetensors")


def is_users_folder(folder: PathLike) -> bool:
    """Whether a checkpoint's folder was there before any run, and so is to stay even if it ends up empty."""
    return os.path.isdir(folder) and not _sweep_files(folder) and not any(Path(folder).glob(".infometric-*"))


def remove_files(checkpoint: Checkpoint, *, keep_folder: bool) -> None:
    """Delete what runs have written in a checkpoint's folder. A name alone does not show that."""
    folder = Path(checkpoint.folder)
    for path in _sweep_files(folder):
        with suppress(FileNotFoundError):  # as another rank may be quicker
            if b'"checkpoint":"{' in safetensors_header(path) or path.stat().st_size == 0:
                path.unlink()
    clear_leftovers(folder)
    if not keep_folder:
        with suppress(OSError):
            folder.rmdir()


def discard(checkpoint: Checkpoint, *, keep_folder: bool) -> None:
    """Clear the checkpoint of a finished run. A failure only warns, since the result matters more."""
    try:
        remove_files(checkpoint, keep_folder=keep_folder)
    except OSError as error:
        warn(f"The checkpoint in {checkpoint.folder} could not be removed ({error.strerror}).")


def another_run_error(checkpoint: Checkpoint, changed: Iterable[str], advice: str = "") -> CheckpointError:
    """The error for a checkpoint whose run differs from this one in what ``changed`` names."""
    remedy = Phrase("Resume with what that run had, or {restart} to start again.")
    return CheckpointError(
        f"The checkpoint in {checkpoint.folder} is from another run. What differs: {'; '.join(changed)}.",
        remedy=Phrase("{remedy} {advice}", remedy=remedy, advice=advice) if advice else remedy,
    )


def warn(message: str) -> None:
    """Warn of a problem with a checkpoint that does not stop the run."""
    warnings.warn(printable(message), RuntimeWarning, stacklevel=2)


def _sweep_files(folder: PathLike) -> list[Path]:
    return [path for path in Path(folder).glob("sweep*") if _SWEEP_FILE.fullmatch(path.name)]

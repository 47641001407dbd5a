"""A checkpoint in use: lock its folder, number the sweeps, and refuse the files of another run.

A *sweep* is one pass over the data. The weights and options are compared here. The data and the behaviour of
the user's code are compared by each sweep's `Cursor`.
"""

import os
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

from infometric.core.files import FileError, PathLike, lock_output
from infometric.run.checkpoint import format1
from infometric.run.checkpoint.cursor import Cursor
from infometric.run.checkpoint.options import (
    Checkpoint,
    CheckpointError,
    another_run_error,
    discard,
    is_users_folder,
    sweep_path,
    warn,
)
from infometric.run.checkpoint.storage import read_record
from infometric.run.checkpoint.user_code import user_code_in
from infometric.run.identity import FIXED_TENSORS, Identity, differences
from infometric.run.loop import Loop
from infometric.run.state import SweepState


class CheckpointManager:
    """Gives each sweep of a run its `Cursor`.

    Args:
        checkpoint: The user's options.
        structure: The form of the result, such as ``"diagonal"``.
        family: The output distribution as the user gave it. Only files of format 1 need it.
        distance: Likewise the distance between outputs; None for the Fisher.

    Attributes:
        active: Whether the result is still being built. Later sweeps, for products with it, are not saved.
        keep_folder: Whether the folder is the user's, and not one that a run has made.
    """

    def __init__(self, checkpoint: Checkpoint, structure: str, family: object, distance: object) -> None:
        self.active = True
        self.keep_folder = is_users_folder(checkpoint.folder)
        self._checkpoint = checkpoint
        self._structure = structure
        self._migration = format1.Migration(structure, family, distance, checkpoint.settings)
        self._sweep = 0
        self._lock = ExitStack()

    def start_sweep(
        self,
        loop: Loop,
        state: SweepState,
        identity: Identity,
        estimator: object,
        rank: int,
        held_batches: Callable[[], int],
    ) -> Cursor:
        """The cursor of the next sweep, which resumes from its file if there is one."""
        self._sweep += 1
        path = sweep_path(self._checkpoint, self._sweep, rank)
        if self._sweep == 1:
            self._acquire_lock(path)

        # A repr would hold the names in the user's code, so `sketch` compares what that code does instead.
        has_user_code = bool(list(user_code_in(loop.geometry)))
        family = "defined by the user" if has_user_code else repr(loop.geometry)
        identity = identity | {"structure": self._structure, "family or distance": family}
        settings = dict(self._checkpoint.settings)
        settings.pop(format1.SCRIPT_DIGEST, None)
        header = {"identity": identity, "settings": settings}

        saved = read_record(path) if path.exists() else None
        if saved and not self._can_resume(saved, header, loop, state):
            saved = None
        return Cursor(self._checkpoint, path, header, saved, state, loop, estimator, held_batches)

    def close(self) -> None:
        """Stop saving, and release the folder."""
        self.active = False
        self._lock.close()
        if not self.keep_folder:
            with suppress(OSError):
                os.rmdir(self._checkpoint.folder)  # if nothing was saved

    def _can_resume(
        self, saved: dict[str, Any], header: dict[str, Any], loop: Loop, state: SweepState
    ) -> bool:
        """Whether the saved sums are of use. Those of another run are refused with an error."""
        if saved["format"] == 1:
            changed = self._migration.differences(
                saved["identity"], header["identity"], loop.engine, state.accumulator, self._sweep
            )
        else:
            changed = differences(saved["identity"], header["identity"])
            changed += differences(saved["settings"], header["settings"])

        if refused := [name for name in changed if name != FIXED_TENSORS]:
            raise another_run_error(self._checkpoint, refused)
        if saved["format"] == 1 and self._sweep == 1:
            warn(self._migration.caveat(self._checkpoint.folder))
        # The fixed tensors, such as eigenvectors, may differ on another machine. The sweep is then redone.
        return FIXED_TENSORS not in changed

    def _acquire_lock(self, path: Path) -> None:
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            tempfile.TemporaryFile(dir=path.parent).close()  # to fail now, and not at the first save
            self._lock.enter_context(lock_output(path))
        except FileError as error:
            raise CheckpointError(
                f"Another run is using the checkpoint in {path.parent}.\n"
                "Wait until it has ended, or choose another folder."
            ) from error
        except OSError as error:
            raise CheckpointError(
                f"No checkpoint can be written to {path.parent} ({error.strerror}).\n"
                "Make room there, or choose another folder."
            ) from error


@contextmanager
def open_checkpoint(
    checkpoint: Checkpoint | PathLike | None, structure: str, family: object, distance: object
) -> Iterator[CheckpointManager | None]:
    """The manager for the sweeps that build one result. If they succeed, the files go, unless kept."""
    if checkpoint is None:
        yield None
        return
    if not isinstance(checkpoint, Checkpoint):
        checkpoint = Checkpoint(checkpoint)

    manager = CheckpointManager(checkpoint, structure, family, distance)
    try:
        yield manager
        if not checkpoint.keep:
            discard(checkpoint, keep_folder=manager.keep_folder)
    finally:
        manager.close()

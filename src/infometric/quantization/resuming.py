"""Keep the results of finished steps on the disk, so that a run which is killed can go on where it was."""

import logging
import os
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path

from torch import Tensor

from infometric.core.errors import InfometricError
from infometric.core.files import FileError, clear_leftovers, explaining_write_errors, real_path
from infometric.core.tensor_files import open_tensors, write_tensors
from infometric.run.identity import digest

logger = logging.getLogger(__name__)

_MAX_STEM = 240  # bytes; with its suffix, a name may have 255
_STEP_FILE = re.compile(r"step-[0-9a-f]{16}\.safetensors")


class SavedSteps:
    """A folder with a file for each finished step.

    A file is named by a digest of all that the step depends on. So a run with other weights, data or options
    never finds it, while one for another size still finds the Fisher.

    Args:
        folder: It is made when it is needed.
        identity: What all steps depend on.
    """

    def __init__(self, folder: Path, *identity: object) -> None:
        self.folder = folder
        self._identity = digest(identity)

    def path(self, step: object) -> Path:
        """Where the result of a step goes. ``step`` holds whatever else it depends on."""
        return self.folder / f"step-{digest(self._identity, step)}.safetensors"

    def has(self, step: object) -> bool:
        """Whether a step's result is there, and whole."""
        try:
            with open_tensors(self.path(step)) as file:
                file.verify()
        except (FileError, ValueError, KeyError):
            return False
        return True

    def new_file(self, step: object) -> Path:
        """The `path`, in a folder that exists."""
        with explaining_write_errors(self.folder):
            self.folder.mkdir(exist_ok=True)
        return self.path(step)

    def save(self, step: object, tensors: Mapping[str, Tensor]) -> None:
        write_tensors(self.new_file(step), tensors, {})

    def load(self, step: object) -> dict[str, Tensor]:
        with open_tensors(self.path(step)) as file:
            return dict(file)


@contextmanager
def folder_for_steps(output: Path) -> Iterator[Path]:
    """The folder of an output's `SavedSteps`, which is cleared once the run has succeeded.

    A run that is refused removes the folder if it has made it, but never an earlier run's. Any other failure,
    such as a full disk, keeps it.
    """
    target = real_path(output)
    stem = os.fsencode(target.name)[:_MAX_STEM].decode(errors="ignore")
    folder = target.with_name(f"{stem}.checkpoint")
    is_new = not os.path.lexists(folder)
    if not is_new and not folder.is_dir():
        raise FileError(
            f"{folder} is needed as a folder for the finished steps, and is something else.\n"
            "Move it away, or give the output another name."
        )

    try:
        yield folder
    except BaseException as error:
        is_refusal = isinstance(error, InfometricError) and not isinstance(error, FileError)
        if is_new and is_refusal:
            _clear(folder)
        elif any(folder.glob("step-*")):
            logger.info(f"The finished steps are kept in {folder}. The same run will resume after them.")
        raise
    _clear(folder)


def _clear(folder: Path) -> None:
    """Remove the steps' files, and the folder if nothing else is in it."""
    with suppress(OSError):
        clear_leftovers(folder)
        for file in folder.iterdir():
            if _STEP_FILE.fullmatch(file.name):
                file.unlink()
        folder.rmdir()

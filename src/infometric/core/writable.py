"""Check an output's path before any long work is done for it."""

import os
import tempfile
from collections.abc import Iterable
from pathlib import Path

from infometric.core.errors import ArgumentError


def check_writable(path: Path, others: Iterable[Path] = (), *, folder: bool = False) -> None:
    """Refuse an output that cannot be written, or that would replace another file of the same job.

    Args:
        path: The output.
        others: The job's inputs and its other outputs.
        folder: Whether the output is a folder, which must be new or empty.
    """
    target = path.resolve()
    if any(other.resolve() == target for other in others):
        raise ArgumentError(f"{path} is named twice, and would be overwritten.\nChoose another name.")

    try:
        if target.exists():
            _check_replaceable(path, target, folder)
        tempfile.TemporaryFile(dir=target.parent).close()
    except OSError as error:
        cause = error.strerror if os.path.isdir(target.parent) else f"There is no folder {path.parent}"
        raise ArgumentError(f"{path} cannot be written: {cause}.\nChoose another place.") from error


def _check_replaceable(path: Path, target: Path, folder: bool) -> None:
    if folder and (not target.is_dir() or any(target.iterdir())):
        raise ArgumentError(f"{path} exists already.\nName a new or empty folder.")
    if not folder and not target.is_file():
        raise ArgumentError(f"{path} is a folder or a device.\nName a file.")
    if not os.access(target, os.W_OK):
        raise ArgumentError(f"{path} is write-protected.\nChoose another name.")

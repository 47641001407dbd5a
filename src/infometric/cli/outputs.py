"""Check the files that a command is to write, before it does any work."""

import os
import tempfile
from collections.abc import Iterable
from pathlib import Path

from infometric.core.errors import ArgumentError


def check_writable(path: Path, others: Iterable[Path | None] = (), *, folder: bool = False) -> None:
    """Refuse an output that cannot be written, or that would replace another file of the command."""
    target = path.resolve()
    for other in others:
        if other is not None and other.resolve() == target:
            raise ArgumentError(f"{path} is named twice, and would be overwritten.\nChoose another name.")
    try:
        if folder and target.exists() and not (target.is_dir() and not any(target.iterdir())):
            raise ArgumentError(f"{path} exists already.\nName a new or empty folder.")
        if not folder and target.exists() and not target.is_file():
            raise ArgumentError(f"{path} is a folder or a device.\nName a file.")
        if target.exists() and not os.access(target, os.W_OK):
            raise ArgumentError(f"{path} is write-protected.\nChoose another name.")
        tempfile.TemporaryFile(dir=target.parent).close()
    except OSError as error:
        cause = error.strerror if os.path.isdir(target.parent) else f"There is no folder {path.parent}"
        raise ArgumentError(f"{path} cannot be written: {cause}.\nChoose another place.") from error

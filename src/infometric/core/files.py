"""Atomic writing of files and folders, and locks that keep two runs from writing the same one."""

import os
import secrets
import shutil
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from infometric.core.errors import ArgumentError, InfometricError

PathLike = str | os.PathLike[str]


class FileError(InfometricError, OSError):
    """A file cannot be read or written, or does not hold what was expected."""


def as_path(path: PathLike) -> Path:
    """Convert an argument to a ``Path``, with a clear error if it is neither that nor a string."""
    if not isinstance(path, str | os.PathLike):
        raise ArgumentError(f"The path is a {type(path).__name__}.\nGive a file's name, as a str or a Path.")
    return Path(path)


@contextmanager
def atomic_write(path: PathLike, *, folder: bool = False) -> Iterator[Path]:
    """Yield a temporary file or folder to write, which then replaces ``path`` atomically.

    A reader, or a restart after a crash, sees either the old file or the complete new one. Temporary files
    that a killed writer left behind are removed.
    """
    target = Path(os.path.realpath(as_path(path)))  # write through a link, rather than replace it
    if not folder and target.exists() and not target.is_file():
        raise FileError(f"{path} is not a regular file.\nGive the name of the file itself.")

    partial = _hidden_sibling(target, f"{secrets.token_hex(8)}.partial")
    try:
        target.parent.stat()  # fails if the folder is missing, which the lock would otherwise create
        _clear_leftovers(target)
        with _locked(partial.with_suffix(".lock")), ExitStack() as undo:
            undo.callback(_remove, partial)
            if folder:
                partial.mkdir()
            else:
                partial.touch()
            mode = target.stat().st_mode if target.exists() else partial.stat().st_mode

            yield partial

            _flush_to_disk(partial)
            partial.chmod(mode)
            if folder and target.exists():
                target.rmdir()  # Windows replaces no folder, not even an empty one
            partial.replace(target)
    except OSError as error:
        raise FileError(
            f"{path} could not be written: {error.strerror or error}.\n"
            "Check that its folder exists, can be written to and has room. An older file there is unchanged."
        ) from error


@contextmanager
def lock_output(path: PathLike) -> Iterator[None]:
    """Lock ``path`` against other runs while its contents are being computed."""
    lock_path = _hidden_sibling(Path(os.path.realpath(path)), "lock")
    with ExitStack() as stack:
        try:
            stack.enter_context(_locked(lock_path))
        except Timeout:
            raise FileError(
                f"Another run is writing {path}.\nWait until it has ended, or choose another name."
            ) from None
        yield


def _flush_to_disk(path: Path) -> None:
    """Flush a file, or all the files in a folder."""
    for written in filter(Path.is_file, [path, *path.rglob("*")]):
        with written.open("r+b") as file:
            os.fsync(file.fileno())


def _hidden_sibling(target: Path, suffix: str) -> Path:
    """A hidden file next to ``target``. Its name is a hash, as the target's may be too long to extend."""
    name_hash = zlib.crc32(os.fsencode(target.name))
    return target.parent / f".infometric-{name_hash:08x}.{suffix}"


@contextmanager
def _locked(path: Path) -> Iterator[bool]:
    """Hold a lock that ends with the process at the latest. Yields False if the file system has no locks."""
    lock = FileLock(path, timeout=0)
    try:
        lock.acquire()
    except Timeout:  # an OSError too, but it means that another process holds the lock
        raise
    except (OSError, NotImplementedError):
        pass

    try:
        yield lock.is_locked
    finally:
        _remove(path)  # before the release, or this could delete the next holder's lock
        lock.release()


def _clear_leftovers(target: Path) -> None:
    """Remove the temporary files of writers that were killed, which are those whose lock is free."""
    for partial in target.parent.glob(_hidden_sibling(target, "*.partial").name):
        with suppress(Timeout), _locked(partial.with_suffix(".lock")) as abandoned:
            if abandoned:
                _remove(partial)


def _remove(path: Path) -> None:
    with suppress(OSError):
        if path.is_dir():
            shutil.rmtree(path)
        else:
            os.unlink(path)

"""Atomic writing of files and folders, and locks that keep two runs from writing the same one.

Whatever is temporary lies hidden beside its target, and has a lock for as long as its writer lives. That is
how a later run tells what a killed one has left behind.
"""

import errno
import os
import platform
import re
import secrets
import shutil
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from infometric.core.errors import ArgumentError, InfometricError

PathLike = str | os.PathLike[str]

_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
_NEARLY_FULL = 2**20  # free bytes
_RUST_ERRNO = re.compile(r"\(os error (\d+)\)")  # as safetensors and tokenizers report it

_LOCK_SECONDS = 0.2  # to wait for a lock, which another run may hold for a moment to see if it is abandoned
_TEMPORARY_NAME = re.compile(r"\.infometric-[0-9a-f]{8}\.[0-9a-f]{16}\.partial")
_LOCK_NAME = re.compile(r"\.infometric-[0-9a-f]{8}(\.[0-9a-f]{16})?\.lock")


class FileError(InfometricError, OSError):
    """A file cannot be read or written, or does not hold what was expected."""


def as_path(path: PathLike) -> Path:
    """Convert an argument to a ``Path``, with a clear error if it is neither that nor a string."""
    if not isinstance(path, str | os.PathLike):
        raise ArgumentError(f"The path is a {type(path).__name__}.\nGive a file's name, as a str or a Path.")
    return Path(path)


def real_path(path: PathLike) -> Path:
    """The absolute path, with links followed. Outputs are written through a link, and do not replace it."""
    return Path(os.path.realpath(as_path(path)))


@contextmanager
def atomic_write(path: PathLike, *, folder: bool = False) -> Iterator[Path]:
    """Yield a temporary file or folder to write, which then replaces ``path`` atomically.

    A reader, or a restart after a crash, sees either the old file or the complete new one.
    """
    with staging(path, folder=folder) as temporary:
        yield temporary
        move_into_place(temporary, path)


@contextmanager
def staging(path: PathLike, *, folder: bool = False) -> Iterator[Path]:
    """Yield a temporary file or folder for the contents of ``path``, and explain a failure to write it."""
    target = real_path(path)
    if _TEMPORARY_NAME.fullmatch(target.name):  # the caller is staging it already
        yield target
        return
    if not folder and target.exists() and not target.is_file():
        raise FileError(f"{path} is not a regular file.\nGive the name of the file itself.")

    with temporary_beside(path, folder=folder) as temporary, explaining_write_errors(path):
        yield temporary


def move_into_place(temporary: Path, path: PathLike) -> None:
    """Replace a file, or an empty folder, by a temporary one. The permissions stay as they were."""
    target = real_path(path)
    if target == temporary:
        return
    _flush_to_disk(temporary)
    if target.exists():
        shutil.copymode(target, temporary)
    if target.is_dir() and temporary.is_dir():
        target.rmdir()  # Windows replaces no folder, not even an empty one
    temporary.replace(target)


@contextmanager
def temporary_beside(path: PathLike, *, folder: bool = False) -> Iterator[Path]:
    """Yield a hidden, empty file or folder beside ``path``, and remove it afterwards."""
    target = real_path(path)
    temporary = _hidden_sibling(target, f"{_hash(platform.node())}{secrets.token_hex(4)}.partial")
    with ExitStack() as undo:
        with explaining_write_errors(path):
            target.parent.stat()  # fails if the folder is missing, which the lock would otherwise create
            _remove_abandoned(target.parent, _hidden_sibling(target, "*.partial").name)
            undo.enter_context(_locked(temporary.with_suffix(".lock")))
            undo.callback(_remove, temporary)
            if folder:
                temporary.mkdir()
            else:
                temporary.touch()
        yield temporary


@contextmanager
def explaining_write_errors(path: PathLike) -> Iterator[None]:
    """Turn a failure to write ``path``, or its temporary files, into a `FileError` that says why."""
    try:
        yield
    except Exception as error:
        target = real_path(path)
        # Some writers, such as NumPy and llama.cpp, do not say that the disk is the cause.
        if cause := lack_of_room(error) or _nearly_full(target.parent, error):
            remedy = "Make room there, or choose another place."
        elif _is_failure_to_write(target, error):
            cause = getattr(error, "strerror", None) or str(error)
            remedy = "Check that its folder exists, can be written to and has room."
        else:
            raise
        raise FileError(
            f"{path} could not be written: {cause}.\n{remedy} An older file there is unchanged."
        ) from error


def lack_of_room(error: BaseException | None) -> str | None:
    """The system's words for it, if an error or one of its causes is a full disk, quota or size limit."""
    while error is not None:
        number = getattr(error, "errno", None)
        if match := _RUST_ERRNO.search(str(error)):
            number = int(match[1])
        if number in _NO_ROOM:
            return os.strerror(number)
        error = error.__cause__
    return None


@contextmanager
def lock_output(path: PathLike) -> Iterator[None]:
    """Lock ``path`` against other runs while its contents are being computed."""
    with ExitStack() as stack:
        try:
            stack.enter_context(_locked(_hidden_sibling(real_path(path), "lock")))
        except Timeout:
            raise FileError(
                f"Another run is writing {path}.\nWait until it has ended, or choose another name."
            ) from None
        yield


def clear_leftovers(folder: Path) -> None:
    """Remove what killed runs have left in a folder, whichever file they were writing.

    Another machine's temporary files stay, as a network file system may not show that they are locked.
    """
    _remove_abandoned(folder, f".infometric-*.{_hash(platform.node())}*.partial")
    for lock in folder.glob(".infometric-*.lock"):
        if _LOCK_NAME.fullmatch(lock.name) and not lock.with_suffix(".partial").exists():
            with suppress(Timeout), _locked(lock, seconds=0):
                pass  # the release removes it


def _nearly_full(folder: Path, error: Exception) -> str | None:
    """The system's words for a full disk, if that may be behind an error that gives no cause of its own."""
    if isinstance(error, FileError | ArgumentError) or getattr(error, "errno", None):
        return None
    with suppress(OSError):
        if shutil.disk_usage(folder).free < _NEARLY_FULL:
            return os.strerror(errno.ENOSPC)
    return None


def _is_failure_to_write(target: Path, error: Exception) -> bool:
    """Whether an error comes from the system, and is not about another file, such as an input."""
    if not isinstance(error, OSError) or isinstance(error, InfometricError):
        return False
    if not isinstance(error.filename, str) or ".infometric-" in error.filename:
        return True
    file = real_path(error.filename)
    return file == target.parent or file.is_relative_to(target)


def _flush_to_disk(path: Path) -> None:
    """Flush a file, or all the files in a folder."""
    for written in filter(Path.is_file, [path, *path.rglob("*")]):
        with written.open("r+b") as file:
            os.fsync(file.fileno())


def _hidden_sibling(target: Path, suffix: str) -> Path:
    """A hidden file next to ``target``. Its name is a hash, as the target's may be too long to extend."""
    return target.parent / f".infometric-{_hash(target.name)}.{suffix}"


def _hash(name: str) -> str:
    return f"{zlib.crc32(os.fsencode(name)):08x}"


@contextmanager
def _locked(path: Path, seconds: float = _LOCK_SECONDS) -> Iterator[bool]:
    """Hold a lock that ends with the process at the latest. Yields False if the file system has no locks."""
    lock = FileLock(path, timeout=seconds)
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


def _remove_abandoned(folder: Path, pattern: str) -> None:
    """Remove the temporary files of writers that were killed, which are those whose lock is free."""
    for temporary in folder.glob(pattern):
        if not _TEMPORARY_NAME.fullmatch(temporary.name):
            continue
        with suppress(Timeout), _locked(temporary.with_suffix(".lock"), seconds=0) as abandoned:
            if abandoned:
                _remove(temporary)


def _remove(path: Path) -> None:
    with suppress(OSError):
        if path.is_dir():
            shutil.rmtree(path)
        else:
            os.unlink(path)

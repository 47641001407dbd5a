"""See whether the user's script reads a file that an output is about to replace."""

import os
import sys
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import Any

_LONG_AGO = 10**9  # nanoseconds after 1970

_watchers: list[set[str]] = []


@contextmanager
def watching_reads(files: Iterable[Path | None], *, natively: bool) -> Iterator[list[Path]]:
    """Yield a list which, once the context has ended, holds those of ``files`` that were read in it.

    Python reports the files that it opens. Native code, such as that of safetensors, shows only in a file's
    access time, and most file systems update that only if it is old. So, with ``natively``, it is set back
    first. Any process's reading then counts, which suits only a short step.
    """
    watched = [file for file in files if file and file.is_file()]
    if not watched:
        yield []
        return

    backdated = [file for file in watched if natively and _set_access_time(file, _LONG_AGO)]
    _install_hook()
    opened: set[str] = set()
    read: list[Path] = []

    _watchers.append(opened)
    try:
        yield read
    finally:
        _watchers.pop()
        for file in filter(Path.is_file, watched):
            was_accessed = file in backdated and file.stat().st_atime_ns != _LONG_AGO
            if was_accessed or any(os.path.exists(name) and file.samefile(name) for name in opened):
                read.append(file)
            if file in backdated:
                _set_access_time(file, time.time_ns())


def _set_access_time(file: Path, nanoseconds: int) -> bool:
    """Whether it could be set, and has been kept."""
    with suppress(OSError):
        os.utime(file, ns=(nanoseconds, file.stat().st_mtime_ns))
        return file.stat().st_atime_ns == nanoseconds
    return False


@cache  # as a hook cannot be removed
def _install_hook() -> None:
    def record(event: str, arguments: tuple[Any, ...]) -> None:
        if _watchers and event == "open" and not isinstance(arguments[0], int):
            _watchers[-1].add(os.fsdecode(arguments[0]))

    sys.addaudithook(record)

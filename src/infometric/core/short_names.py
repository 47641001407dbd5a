"""Names of files as results and reports record them. These are shared, so they hold no absolute path."""

import os
import re
from pathlib import PurePath

_HUB_SNAPSHOT = re.compile(r"(?:models|datasets)--([^/]+)/snapshots/[^/]+$")


def short_name(name: str | os.PathLike[str]) -> str:
    """A name as it was given, or only its last part if it leads out of the working folder.

    >>> short_name("runs/a"), short_name("/home/ada/texts.txt"), short_name("../../ada/net.py:build")
    ('runs/a', 'texts.txt', 'net.py:build')
    >>> short_name("/cache/models--Qwen--Qwen3-8B/snapshots/b968826")
    'Qwen/Qwen3-8B'
    """
    path = PurePath(name)
    if not path.anchor and ".." not in path.parts:
        return os.fspath(name)
    if snapshot := _HUB_SNAPSHOT.search(path.as_posix()):
        return snapshot[1].replace("--", "/")
    return path.name or "."

"""A reader of a folder of images, with its subfolders, in the order of their names."""

import os
import re
from collections import Counter
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

import numpy as np

from infometric.data.pixels import DARK, open_image
from infometric.data.records import Kind, Record, broken, counted

_MAX_VISITS = 100  # to one folder: links that fork again and again give exponentially many ways there
_READABLE = re.compile(r"\.(avif|bmp|gif|jfif|jpe?g|pgm|png|ppm|tiff?|webp)", re.IGNORECASE)
_UNREADABLE = {".heic", ".heif"}
_CLUTTER = {"__macosx", "thumbs.db", "desktop.ini"}


class Images:
    """The paths of a folder's images. An image's label is the name of the folder that it is in."""

    kind: Kind = "images"

    def __init__(self, path: Path) -> None:
        self.path, self._files = path, sorted(_walk(path), key=lambda file: file.split(os.sep))
        self.remarks: dict[str, str] = {}

    def __iter__(self) -> Iterator[Record]:
        images = others = 0
        for file in map(Path, self._files):
            if file.suffix.lower() in _UNREADABLE:
                raise broken(file, None, "HEIF images cannot be read. Convert them to JPEG or PNG.")
            if _READABLE.fullmatch(file.suffix):
                images += 1
                yield Record(images, file, file.parent.name)
            else:
                others += 1
                self.remarks["others"] = f"Left out for not being images: {counted(others, 'file')}."

    def contents(self, limit: int | None) -> Iterator[tuple[int, bytes]]:
        dark = 0
        for record in islice(self, limit):
            if np.max(open_image(record.value, quickly=True).getextrema()) <= DARK:
                dark += 1
                self.remarks["dark"] = (
                    f"Nearly black as read: {counted(dark, 'image')}, such as {record.value}."
                )
            yield 1, record.value.read_bytes()


def _walk(root: Path) -> Iterator[str]:
    """The files that are not hidden. A linked folder is followed, unless it leads back up."""

    def refuse(error: OSError) -> None:
        raise broken(Path(error.filename), None, f"cannot be read ({error.strerror}).") from error

    visits = Counter[Path]()
    for top, folders, files in os.walk(root, onerror=refuse, followlinks=True):
        visits[real := Path(top).resolve()] += 1
        if visits[real] > _MAX_VISITS:
            raise broken(root, None, f"links lead to {real} in over {_MAX_VISITS} ways. Remove them.")
        above = {own.resolve() for own in (Path(top), *Path(top).parents) if own.is_relative_to(root)}
        folders[:] = [name for name in folders if _shown(name) and Path(top, name).resolve() not in above]
        yield from (os.path.join(top, name) for name in files if _shown(name))


def _shown(name: str) -> bool:
    return not name.startswith(".") and name.lower() not in _CLUTTER

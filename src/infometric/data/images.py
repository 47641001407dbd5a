"""Read a folder of images, with its subfolders, in the order of their names."""

import os
import re
from collections import Counter
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

import numpy as np

from infometric.data.pixels import NEARLY_BLACK, open_image
from infometric.data.records import Record, RecordKind, data_error, format_count

_MAX_VISITS = 100  # to one folder: links that fork again and again give exponentially many paths to it
_IMAGE_SUFFIX = re.compile(r"\.(avif|bmp|gif|jfif|jpe?g|pgm|png|ppm|tiff?|webp)", re.IGNORECASE)
_HEIF_SUFFIXES = {".heic", ".heif"}
_SYSTEM_FILES = {"__macosx", "thumbs.db", "desktop.ini"}


class ImageFolderReader:
    """Yields the path of each image in a folder. Its label is the name of the folder that it is in."""

    kind: RecordKind = "images"

    def __init__(self, path: Path) -> None:
        self.path = path
        self.remarks: dict[str, str] = {}
        self._files = sorted(_walk(path), key=lambda file: file.split(os.sep))

    def __iter__(self) -> Iterator[Record]:
        image_count = 0
        other_count = 0
        for file in map(Path, self._files):
            if file.suffix.lower() in _HEIF_SUFFIXES:
                raise data_error(file, None, "HEIF images cannot be read. Convert them to JPEG or PNG.")

            if _IMAGE_SUFFIX.fullmatch(file.suffix):
                image_count += 1
                yield Record(image_count, file, label=file.parent.name)
            else:
                other_count += 1
                self.remarks["others"] = (
                    f"Left out for not being images: {format_count(other_count, 'file')}."
                )

    def check_and_serialize(self, limit: int | None) -> Iterator[tuple[int, bytes]]:
        dark_count = 0
        for record in islice(self, limit):
            file = record.value

            # A nearly black image has often been read on a wrong scale, such as 12 bits saved in 16.
            brightest = np.max(open_image(file, draft=True).getextrema())
            if brightest <= NEARLY_BLACK:
                dark_count += 1
                images = format_count(dark_count, "image")
                self.remarks["dark"] = f"Nearly black as read: {images}, such as number {record.row}."
            yield 1, file.read_bytes()


def _walk(root: Path) -> Iterator[str]:
    """Yield the visible files below a folder. A link to a folder is followed, unless it leads back up."""
    visits = Counter[Path]()
    for folder, subfolders, files in os.walk(root, onerror=_raise_unreadable, followlinks=True):
        real_folder = Path(folder).resolve()
        visits[real_folder] += 1
        if visits[real_folder] > _MAX_VISITS:
            raise data_error(
                root, None, f"links lead to {real_folder} in over {_MAX_VISITS} ways. Remove them."
            )

        # os.walk enters only the subfolders that are left in its list.
        lineage = [Path(folder), *Path(folder).parents]
        ancestors = {ancestor.resolve() for ancestor in lineage if ancestor.is_relative_to(root)}
        visible = filter(_is_visible, subfolders)
        subfolders[:] = [name for name in visible if Path(folder, name).resolve() not in ancestors]

        for name in filter(_is_visible, files):
            yield os.path.join(folder, name)


def _raise_unreadable(error: OSError) -> None:
    raise data_error(Path(error.filename), None, f"cannot be read ({error.strerror}).") from error


def _is_visible(name: str) -> bool:
    return not name.startswith(".") and name.lower() not in _SYSTEM_FILES

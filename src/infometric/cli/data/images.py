"""A reader of a folder of images, with its subfolders, in the order of their names."""

import os
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from infometric.cli.data.records import Kind, Record, broken, counted
from infometric.core.extras import require

if TYPE_CHECKING:
    from PIL.Image import Image

MAX_PIXELS = 80_000_000  # of one image

SUFFIXES = {
    ".avif",
    ".bmp",
    ".gif",
    ".jfif",
    ".jpeg",
    ".jpg",
    ".pgm",
    ".png",
    ".ppm",
    ".tif",
    ".tiff",
    ".webp",
}
_UNREADABLE = {".heic", ".heif"}
_CLUTTER = {"__macosx", "thumbs.db", "desktop.ini"}


class Images:
    """The paths of a folder's images. An image's label is the name of the folder that it is in."""

    kind: Kind = "images"

    def __init__(self, path: Path) -> None:
        self.path = path
        self.remarks: dict[str, str] = {}

    def __iter__(self) -> Iterator[Record]:
        images = others = 0
        for file in self._files(self.path, ()):
            if file.suffix.lower() in _UNREADABLE:
                raise broken(file, None, "HEIF images cannot be read. Convert them to JPEG or PNG.")
            if file.suffix.lower() in SUFFIXES:
                images += 1
                yield Record(images, file, file.parent.name)
            else:
                others += 1
                self.remarks["others"] = f"Left out for not being images: {counted(others, 'file')}."

    def _files(self, folder: Path, above: tuple[Path, ...]) -> Iterator[Path]:
        if (real := folder.resolve()) in above:  # a link back up
            return
        try:
            names = sorted(os.listdir(folder))
        except OSError as error:
            raise broken(folder, None, f"cannot be read ({error.strerror}).") from error
        for name in names:
            if not name.startswith(".") and name.lower() not in _CLUTTER:
                yield from self._files(path, (*above, real)) if (path := folder / name).is_dir() else [path]


def open_image(path: Path, quickly: bool = False) -> "Image":
    """An image in 8-bit RGB, turned upright. ``quickly`` may shrink it, and is for checking the file."""
    pillow, operations = (require(f"PIL.{name}", "hf", "Reading images") for name in ("Image", "ImageOps"))
    too_large = broken(
        path, None, f"the image has more than the limit of {MAX_PIXELS:,} pixels. Scale it down."
    )
    try:
        with warnings.catch_warnings(action="ignore"), pillow.open(path) as file:
            if file.width * file.height > MAX_PIXELS:
                raise pillow.DecompressionBombError
            if quickly:
                file.draft(None, (1, 1))
            image = operations.exif_transpose(file)
            if image.mode.startswith("I"):  # 16 bits, which convert() would clip to white
                image = pillow.fromarray((np.asarray(image) / 257).round().clip(0, 255).astype(np.uint8))
            converted: Image = image.convert("RGB")
    except pillow.DecompressionBombError as error:
        raise too_large from error
    except (OSError, SyntaxError, ValueError) as error:
        raise broken(path, None, f"cannot be read as an image ({error}). Replace or remove it.") from error
    return converted

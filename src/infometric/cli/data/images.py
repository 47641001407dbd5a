"""A reader of a folder of images, with its subfolders, in the order of their names."""

import os
import re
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


def _walk(root: Path) -> Iterator[str]:
    """The files that are not hidden. A linked folder is followed, unless it leads back up."""

    def refuse(error: OSError) -> None:
        raise broken(Path(error.filename), None, f"cannot be read ({error.strerror}).") from error

    for top, folders, files in os.walk(root, onerror=refuse, followlinks=True):
        above = {own.resolve() for own in (Path(top), *Path(top).parents) if own.is_relative_to(root)}
        folders[:] = [name for name in folders if _shown(name) and Path(top, name).resolve() not in above]
        yield from (os.path.join(top, name) for name in files if _shown(name))


def _shown(name: str) -> bool:
    return not name.startswith(".") and name.lower() not in _CLUTTER


def open_image(path: Path, quickly: bool = False) -> "Image":
    """An image in 8-bit RGB, turned upright. ``quickly`` may shrink it, and is for checking the file."""
    pillow, operations = (require(f"PIL.{name}", "hf", "Reading images") for name in ("Image", "ImageOps"))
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
        cause = f"the image has more than the limit of {MAX_PIXELS:,} pixels."
        raise broken(path, None, f"{cause} Scale it down.") from error
    except (OSError, SyntaxError, ValueError) as error:
        raise broken(path, None, f"cannot be read as an image ({error}). Replace or remove it.") from error
    return converted

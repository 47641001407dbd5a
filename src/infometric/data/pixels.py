"""An image of any depth, with or without transparency, as the 8-bit RGB that models expect."""

import warnings
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from infometric.core.errors import DataError
from infometric.core.extras import require
from infometric.data.records import Origin, broken

if TYPE_CHECKING:
    from PIL.Image import Image

MAX_PIXELS = 80_000_000  # of one image
DARK = 16  # of 255: an image with nothing brighter is nearly black

_BITS_PER_SAMPLE = 258  # a tag of TIFF


def open_image(path: Path, quickly: bool = False) -> "Image":
    """An image in 8-bit RGB, turned upright. ``quickly`` may shrink it, and is for checking the file."""
    pillow = _pillow("Image")
    try:
        with warnings.catch_warnings(action="ignore"), pillow.open(path) as file:
            if file.width * file.height > MAX_PIXELS:
                raise pillow.DecompressionBombError
            if quickly:
                file.draft(None, (1, 1))
            image = _pillow("ImageOps").exif_transpose(file)
            if image.mode.startswith(("I", "F")):  # which convert() would clip
                values = np.asarray(image)
                hidden = image.info.get("transparency")
                image = pillow.fromarray(_bytes(values, _white_of(path, file, values)))
                if hidden is not None:
                    image.putalpha(pillow.fromarray(values != hidden))
            return _opaque(image)
    except pillow.DecompressionBombError as error:
        cause = f"the image has more than the limit of {MAX_PIXELS:,} pixels."
        raise broken(path, None, f"{cause} Scale it down.") from error
    except DataError:
        raise
    except (OSError, SyntaxError, ValueError) as error:
        raise broken(path, None, f"cannot be read as an image ({error}). Replace or remove it.") from error


def array_image(values: NDArray[Any], white: float) -> "Image":
    """An image from ``(height, width)``, or that with one to four channels last or first."""
    if values.ndim == 3 and values.shape[2] > 4:
        values = np.moveaxis(values, 0, 2)
    grey = values.ndim == 3 and values.shape[2] == 1
    return _opaque(_pillow("Image").fromarray(_bytes(values[..., 0] if grey else values, white)))


def white_in(path: Origin, values: NDArray[Any]) -> float:
    """The value of white among pixels whose type does not tell it: 1, 255 or 65,535."""
    least, most = float(values.min()), float(values.max())
    floats = values.dtype.kind == "f"
    # Each white, and what the brightest pixel must reach for it.
    scales = {1: 0, 255: DARK, 65535: 256 * DARK} if floats else {255: 0, 65535: 256}
    for white, brightest in scales.items():
        slack = floats * white / 510  # what rounds away
        if least >= -slack and brightest <= most <= white + slack:
            return white
    cause = f"its pixels go from {least:.6g} to {most:.6g}, so it is unclear what is black and white."
    raise broken(path, None, f"{cause} Save 8-bit images, or floats from 0 to 1.")


def _white_of(path: Path, file: Any, values: NDArray[Any]) -> float:
    bits = file.tag_v2.get(_BITS_PER_SAMPLE, [16])[0] if file.format == "TIFF" else 16
    if file.mode == "F" or bits > 16:
        return white_in(path, values)
    if values.min() < 0 or 0 < values.max() < 2 ** (bits - 8):
        cause = (
            f"its {bits}-bit pixels go from {values.min()} to {values.max()}, which would be read as black."
        )
        raise broken(path, None, f"{cause} Save it with 8 bits, or use the whole range from 0 up.")
    return float(2**bits - 1)


def _bytes(values: NDArray[Any], white: float) -> NDArray[np.uint8]:
    scaled = np.multiply(values, 255 / white, dtype=np.float32)
    rounded: NDArray[np.uint8] = np.rint(scaled, out=scaled).clip(0, 255, out=scaled).astype(np.uint8)
    return rounded


def _opaque(image: "Image") -> "Image":
    """Laid over white, as a viewer shows it; over black if that would leave nothing to see."""
    if not image.has_transparency_data:
        return image.convert("RGB")
    image = image.convert("RGBA")
    for colour in ("white", "black"):
        page: Image = _pillow("Image").new("RGB", image.size, colour)
        page.paste(image, mask=image)
        if np.min(page.getextrema()) < 255 or not image.getchannel("A").getbbox():
            break
    return page


def _pillow(module: str) -> Any:
    return require(f"PIL.{module}", "hf", "Reading images")

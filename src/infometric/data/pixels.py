"""Convert an image of any bit depth, with or without transparency, to the 8-bit RGB that models expect."""

import warnings
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from infometric.core.errors import DataError
from infometric.core.extras import require
from infometric.data.records import Origin, data_error

if TYPE_CHECKING:
    from PIL.Image import Image

MAX_PIXELS = 80_000_000  # in one image
NEARLY_BLACK = 16  # out of 255: an image with no brighter pixel is nearly black

# {a value of white: the least brightest pixel that suggests it}. A brightest float of 200 suggests 255.
# One of 5 falls in a gap, on purpose: the pixels may be standardized, or just dark.
_FLOAT_WHITE_LEVELS = {1: 0, 255: NEARLY_BLACK, 65535: 256 * NEARLY_BLACK}
_INTEGER_WHITE_LEVELS = {255: 0, 65535: 256}

_TIFF_BITS_PER_SAMPLE = 258  # the number of that tag


def open_image(path: Path, draft: bool = False) -> "Image":
    """Load an image as 8-bit RGB, turned upright by its EXIF orientation.

    With ``draft``, it may be decoded at a lower resolution, which is enough to check the file.
    """
    pillow = _import_pillow("Image")
    try:
        with warnings.catch_warnings(action="ignore"), pillow.open(path) as file:
            if file.width * file.height > MAX_PIXELS:
                raise pillow.DecompressionBombError
            if draft:
                file.draft(None, (1, 1))

            image = _import_pillow("ImageOps").exif_transpose(file)
            if image.mode.startswith(("I", "F")):  # over 8 bits, which convert() would clip and not scale
                image = _reduce_bit_depth(path, file, image)
            return _to_opaque_rgb(image)
    except pillow.DecompressionBombError as error:
        cause = f"the image has more than the limit of {MAX_PIXELS:,} pixels."
        raise data_error(path, None, f"{cause} Scale it down.") from error
    except DataError:
        raise
    except (OSError, SyntaxError, ValueError) as error:
        raise data_error(
            path, None, f"cannot be read as an image ({error}). Replace or remove it."
        ) from error


def image_from_array(values: NDArray[Any], white: float) -> "Image":
    """Convert pixels from 0 to ``white`` to an 8-bit RGB image.

    The array is ``(height, width)``, or has a first or last axis of one to four channels as well.
    """
    if values.ndim == 3 and values.shape[2] > 4:  # the channels are first
        values = np.moveaxis(values, 0, 2)
    if values.ndim == 3 and values.shape[2] == 1:
        values = values[..., 0]
    return _to_opaque_rgb(_import_pillow("Image").fromarray(_to_uint8(values, white)))


def infer_white_level(path: Origin, values: NDArray[Any]) -> float:
    """Infer the white level, 1, 255 or 65,535, from the range of pixels whose type does not tell it."""
    darkest = float(values.min())
    brightest = float(values.max())
    is_float = values.dtype.kind == "f"

    white_levels = _FLOAT_WHITE_LEVELS if is_float else _INTEGER_WHITE_LEVELS
    for white, min_brightest in white_levels.items():
        tolerance = white / (2 * 255) if is_float else 0  # half an 8-bit step, which rounding removes
        if darkest >= -tolerance and min_brightest <= brightest <= white + tolerance:
            return white

    cause = f"its pixels go from {darkest:.6g} to {brightest:.6g}, so it is unclear what is black and white."
    raise data_error(path, None, f"{cause} Save 8-bit images, or floats from 0 to 1.")


def _reduce_bit_depth(path: Path, file: Any, image: "Image") -> "Image":
    """Scale a greyscale image of more than 8 bits to 8. Its transparent value becomes an alpha channel."""
    pillow = _import_pillow("Image")
    values = np.asarray(image)
    reduced: Image = pillow.fromarray(_to_uint8(values, _white_level_of_file(path, file, values)))

    transparent_value = image.info.get("transparency")
    if transparent_value is not None:
        reduced.putalpha(pillow.fromarray(values != transparent_value))
    return reduced


def _white_level_of_file(path: Path, file: Any, values: NDArray[Any]) -> float:
    """The white level by the file's bit depth. For floats and over 16 bits, the pixels decide."""
    bits = 16
    if file.format == "TIFF":
        bits = file.tag_v2.get(_TIFF_BITS_PER_SAMPLE, [16])[0]
    if file.mode == "F" or bits > 16:
        return infer_white_level(path, values)

    darkest = values.min()
    brightest = values.max()
    one_step_in_8_bits = 2 ** (bits - 8)
    if darkest < 0 or 0 < brightest < one_step_in_8_bits:
        cause = f"its {bits}-bit pixels go from {darkest} to {brightest}, which would be read as black."
        raise data_error(path, None, f"{cause} Save it with 8 bits, or use the whole range from 0 up.")
    return float(2**bits - 1)


def _to_uint8(values: NDArray[Any], white: float) -> NDArray[np.uint8]:
    scaled = np.multiply(values, 255 / white, dtype=np.float32)
    np.rint(scaled, out=scaled)
    scaled.clip(0, 255, out=scaled)
    rounded: NDArray[np.uint8] = scaled.astype(np.uint8)
    return rounded


def _to_opaque_rgb(image: "Image") -> "Image":
    """Lay an image over white, as a viewer shows it, or over black if all that it shows is white."""
    if not image.has_transparency_data:
        return image.convert("RGB")

    image = image.convert("RGBA")
    on_white = _paste_on(image, "white")
    is_all_white = np.min(on_white.getextrema()) == 255
    if is_all_white and image.getchannel("A").getbbox():  # no box means that it is wholly transparent
        return _paste_on(image, "black")
    return on_white


def _paste_on(image: "Image", colour: str) -> "Image":
    background: Image = _import_pillow("Image").new("RGB", image.size, colour)
    background.paste(image, mask=image)
    return background


def _import_pillow(module: str) -> Any:
    return require(f"PIL.{module}", extra="hf", purpose="Reading images")

"""What every decoder on the host shares: its result, its refusals, and the way to 8-bit RGB."""

from dataclasses import dataclass

import numpy as np
from PIL import Image

from ssdserve.errors import DetectError, ErrorCode

# Large images are converted a strip at a time, so that only the result is ever whole.
_STRIP_PIXELS = 1 << 21


@dataclass(frozen=True, slots=True, eq=False)
class HostImage:
    pixels: np.ndarray  # uint8 [height, width, 3] as stored, contiguous, perhaps read-only
    orientation: int  # EXIF's 1 to 8, still to be applied
    partial: bool


def truncated(format_name: str, *, usable: bool) -> DetectError:
    advice = "; allow_partial detects in what there is" if usable else ", and none of it is usable"
    return DetectError(
        ErrorCode.TRUNCATED_IMAGE, f"the {format_name} is truncated (cut short){advice}"
    )


def corrupt(format_name: str, cause: object) -> DetectError:
    return DetectError(ErrorCode.CORRUPT_IMAGE, f"the {format_name} is corrupt: {cause}")


def rgb_pixels(image: Image.Image) -> np.ndarray:
    """Alpha is dropped, and deep samples are scaled where Pillow's `convert` would clip them."""
    width, height = image.size
    white = _white_level(image)
    if width * height <= _STRIP_PIXELS:
        return _rgb_strip(image, white)
    pixels = np.empty((height, width, 3), np.uint8)
    rows = max(1, _STRIP_PIXELS // width)
    for top in range(0, height, rows):
        strip = image.crop((0, top, width, min(top + rows, height)))
        pixels[top : top + rows] = _rgb_strip(strip, white)
    return pixels


def _white_level(image: Image.Image) -> float | None:
    if image.mode.startswith("I;16"):
        return 65535
    if image.mode not in ("I", "F"):
        return None
    # 32-bit samples state no range, so take the smallest customary one that holds them.
    brightest = float(np.max(image.getextrema()))
    return next((white for white in (1, 255, 65535) if brightest <= white), brightest)


def _rgb_strip(strip: Image.Image, white: float | None) -> np.ndarray:
    if white is None:
        return np.asarray(strip if strip.mode == "RGB" else strip.convert("RGB"))
    with np.errstate(invalid="ignore", over="ignore"):
        levels = np.nan_to_num(np.asarray(strip, np.float32) * (255 / white))
    return np.repeat(levels.clip(0, 255).round().astype(np.uint8)[..., None], 3, axis=2)

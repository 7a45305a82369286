"""Plain PNG and WebP files through imagecodecs, which gives Pillow's pixels a third sooner."""

from io import BytesIO
from typing import cast

import numpy as np
from PIL import Image
from PIL.ImageFile import ImageFile

from ssdserve.calls.pillow_pixels import rgb_pixels
from ssdserve.preprocess.pillow.sniff import Format

PNG_BITS_AT = 24
_WEBP_FLAGS_AT, _ANIMATED = 20, 0x02


def plain_pixels(image: ImageFile, data: bytes, kind: Format) -> np.ndarray | None:
    """For an opened still image of 8-bit colour. None leaves it to Pillow, whose verdict on a
    damaged file stands."""
    if image.mode not in ("RGB", "RGBA") or "transparency" in image.info:
        return None
    try:
        if kind is Format.PNG and data[PNG_BITS_AT] == 8:
            from imagecodecs import spng_decode

            samples = spng_decode(cast(BytesIO, image.fp).getvalue())  # without its metadata
        elif kind is Format.WEBP and not _is_animated(data):
            from imagecodecs import webp_decode

            samples = webp_decode(data)
        else:
            return None
    except (ImportError, RuntimeError, ValueError):
        return None
    if samples.shape != (image.height, image.width, len(image.mode)):
        return None
    return samples if image.mode == "RGB" else rgb_pixels(Image.fromarray(samples))


def _is_animated(webp: bytes) -> bool:
    return webp[12:16] == b"VP8X" and bool(webp[_WEBP_FLAGS_AT] & _ANIMATED)

"""Plain PNG and WebP files through imagecodecs, which gives Pillow's pixels a third sooner."""

from importlib import import_module
from io import BytesIO
from struct import unpack_from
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
    if kind is Format.PNG and data[PNG_BITS_AT] == 8:
        samples = _decoded("spng_decode", cast(BytesIO, image.fp).getvalue())  # without metadata
    elif kind is Format.WEBP and not _is_animated(data):
        samples = _decoded("webp_decode", data)
    else:
        return None
    if samples is None or samples.shape != (image.height, image.width, len(image.mode)):
        return None
    return samples if image.mode == "RGB" else rgb_pixels(Image.fromarray(samples))


def bare_webp_pixels(webp: bytes) -> np.ndarray | None:
    """The same for a file of one lossy frame and nothing else, without opening it in Pillow, which
    would add a fourteenth to the time."""
    riff_bytes, name, frame_bytes = unpack_from("<I4x4sI", webp, 4)
    bare = name == b"VP8 " and len(webp) == 8 + riff_bytes == 20 + frame_bytes + frame_bytes % 2
    return _decoded("webp_decode", webp) if bare else None


def _decoded(function: str, data: bytes) -> np.ndarray | None:
    try:
        return getattr(import_module("imagecodecs"), function)(data)
    except (ImportError, RuntimeError, ValueError):
        return None


def _is_animated(webp: bytes) -> bool:
    return webp[12:16] == b"VP8X" and bool(webp[_WEBP_FLAGS_AT] & _ANIMATED)

"""A caller's Pillow image, read where it lies. Pillow keeps RGB in four bytes a pixel, and packs it
into three on one thread, which takes several times as long as all the rest of a detection."""

import sys
from typing import Any

from ssdserve.inputs import RawPixels

RGBX: Any = "rgbx"  # a format of pixels that no caller can name


def padded_pixels(source: Any, max_bytes: int) -> RawPixels | None:
    """None unless it is a loaded RGB image whose pixels need no change."""
    pillow = sys.modules.get("PIL.Image")
    if not (pillow and isinstance(source, pillow.Image)) or getattr(source, "tile", None):
        return None
    # Before version 13, Pillow exports rows that PILLOW_ALIGNMENT has padded as if they were not.
    if 4 * source.width * source.height > max_bytes or pillow.core.get_alignment() != 1:
        return None
    import nanoarrow

    from ssdserve.calls.pillow_pixels import is_upright_rgb, naming_damage

    with naming_damage():
        source.load()  # a WebP or a HEIF has no tiles even before it is loaded
    if not is_upright_rgb(source):
        return None
    try:
        data = memoryview(nanoarrow.c_array(source).child(0).view().buffer(1))
    except ValueError:  # it lies in several blocks of memory
        return None
    return RawPixels(data, source.width, source.height, RGBX) if data else None

"""Any file to RGB on the host, or an error that names the cause. Thread-safe."""

import numpy as np

from ssdserve.errors import DetectError, ErrorCode
from ssdserve.limits import Limits
from ssdserve.preprocess.descriptors import Layout
from ssdserve.preprocess.pillow.formats import decode_format, size_of
from ssdserve.preprocess.pillow.image import HostImage
from ssdserve.preprocess.pillow.jpeg import decode_jpeg
from ssdserve.preprocess.pillow.jpeg_outline import outline_of
from ssdserve.preprocess.pillow.sniff import Format, format_of

__all__ = ["HostImage", "decode_on_host", "probe", "raw_to_rgb"]

_NV12_STRIP_ROWS = 64  # keeps the 32-bit intermediates small


def probe(data: bytes, limits: Limits) -> tuple[int, int]:
    """The width and height of `decode_on_host`'s pixels, without decoding them."""
    kind = format_of(data)
    if kind is not Format.JPEG:
        return size_of(data, kind, limits)
    frame = outline_of(data, limits).frame
    return frame.width, frame.height


def decode_on_host(data: bytes, limits: Limits, allow_partial: bool) -> HostImage:
    kind = format_of(data)
    try:
        if kind is Format.JPEG:
            return decode_jpeg(data, limits, allow_partial)
        return decode_format(data, kind, limits, allow_partial)
    except MemoryError as error:
        raise DetectError(
            ErrorCode.OUT_OF_MEMORY, f"out of host memory while decoding the {kind}"
        ) from error


def raw_to_rgb(data: bytes | memoryview, width: int, height: int, layout: Layout) -> np.ndarray:
    """uint8 [height, width, 3], contiguous; for RGB, a view of `data`."""
    samples = np.frombuffer(data, np.uint8)
    if layout == Layout.NV12:
        return _nv12_to_rgb(samples, width, height)
    if layout == Layout.GREY:
        return np.stack([samples.reshape(height, width)] * 3, axis=2)
    pixels = samples.reshape(height, width, -1)
    if layout == Layout.RGB:
        return pixels
    channels = (2, 1, 0) if layout == Layout.BGR else (0, 1, 2)
    return np.stack([pixels[..., channel] for channel in channels], axis=2)


def _nv12_to_rgb(samples: np.ndarray, width: int, height: int) -> np.ndarray:
    """BT.601 limited range in 20-bit fixed point, which is OpenCV's result to the last bit."""
    luma = samples[: width * height].reshape(height // 2, 2, width)
    chroma = samples[width * height :].reshape(height // 2, 1, width // 2, 2)
    pixels = np.empty((height // 2, 2, width, 3), np.uint8)
    for top in range(0, height // 2, _NV12_STRIP_ROWS):
        rows = slice(top, top + _NV12_STRIP_ROWS)
        y = (np.maximum(luma[rows], 16).astype(np.int32) - 16) * 1220542 + (1 << 19)
        u, v = np.moveaxis(chroma[rows].astype(np.int32) - 128, -1, 0)
        for channel, tint in enumerate((1673527 * v, -852492 * v - 409993 * u, 2116026 * u)):
            pixels[rows, ..., channel] = ((y + tint.repeat(2, axis=-1)) >> 20).clip(0, 255)
    return pixels.reshape(height, width, 3)

"""A caller's image with a result drawn on it."""

import io

import numpy as np
from PIL import Image

from ssdserve.calls.pillow_pixels import upright_pixels
from ssdserve.calls.sources import Source, content_of, unwrap
from ssdserve.drawing.boxes import draw_boxes
from ssdserve.errors import DetectError, ErrorCode, invalid
from ssdserve.inputs import RawPixels
from ssdserve.results import Result

_RAW_MODES = {"rgb": ("RGB", "RGB"), "bgr": ("RGB", "BGR"), "grey": ("L", "L")}
# BT.601 limited range: each of red, green and blue from Y, U, V and 1.
_FROM_YUV = (1.164, 0, 1.596, -222.9, 1.164, -0.391, -0.813, 135.5, 1.164, 2.018, 0, -276.9)


def drawn(image: Source, result: Result) -> Image.Image:
    detections = result.detections  # a failed image's error comes before any other
    content = content_of(unwrap(image, 0)[0], lasting=True)
    picture = _from_raw(content) if isinstance(content, RawPixels) else _from_file(content)
    if picture.size != (result.width, result.height):
        raise invalid(
            f"the image is {picture.width}×{picture.height}, and this result is for one of "
            f"{result.width}×{result.height}"
        )
    draw_boxes(picture, detections)
    return picture


def _from_file(data: bytes | memoryview) -> Image.Image:
    try:
        return Image.fromarray(upright_pixels(Image.open(io.BytesIO(data))))
    except (OSError, ValueError, SyntaxError) as error:
        message = f"Pillow cannot give this image's pixels: {error}"
        raise DetectError(ErrorCode.CORRUPT_IMAGE, message) from error


def _from_raw(raw: RawPixels) -> Image.Image:
    size = raw.width, raw.height
    if raw.format in _RAW_MODES:
        mode, order = _RAW_MODES[raw.format]
        return Image.frombytes(mode, size, raw.data, "raw", order).convert("RGB")
    planes = np.frombuffer(raw.data, np.uint8).reshape(-1, raw.width)
    chroma = planes[raw.height :].reshape(raw.height // 2, -1, 2).repeat(2, 0).repeat(2, 1)
    return Image.fromarray(np.dstack([planes[: raw.height], chroma])).convert("RGB", _FROM_YUV)

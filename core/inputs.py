"""What a caller sends."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Generic, Literal

from typing_extensions import TypeVar

from ssdserve.errors import DetectError, ErrorCode
from ssdserve.options import Options

if TYPE_CHECKING:
    import numpy as np

PixelFormat = Literal["rgb", "bgr", "grey", "nv12"]


@dataclass(frozen=True, slots=True)
class RawPixels:
    """A decoded frame: rows from the top, 8 bits a sample, no padding."""

    data: bytes | memoryview  # or a uint8 array
    width: int
    height: int
    format: PixelFormat = "rgb"

    @staticmethod
    def from_array(array: "np.ndarray", format: PixelFormat) -> "RawPixels":
        """A copy of a uint8 array, laid out as OpenCV and PyAV lay out that format."""
        if format not in _SHAPES:
            raise DetectError(
                ErrorCode.INVALID_ARGUMENT,
                f"pixel format {format!r} is not one of {', '.join(_SHAPES)}",
            )
        if array.dtype != "uint8" or not _fits(array.shape, format):
            raise DetectError(
                ErrorCode.INVALID_ARGUMENT,
                f"an array of {array.dtype} shaped {array.shape} is not {format}, "
                f"which is uint8 shaped {_SHAPES[format]}",
            )
        rows, width = array.shape[:2]
        height = rows // 3 * 2 if format == "nv12" else rows
        return RawPixels(array.tobytes(), width, height, format)


_SHAPES = {
    "rgb": "(height, width, 3)",
    "bgr": "(height, width, 3)",
    "grey": "(height, width)",
    "nv12": "(height * 3 / 2, width)",
}


def _fits(shape: tuple[int, ...], format: PixelFormat) -> bool:
    if format in ("rgb", "bgr"):
        return shape[2:] == (3,)
    return len(shape) >= 2 and shape[2:] in ((), (1,)) and (format == "grey" or shape[0] % 3 == 0)


# A caller may wrap any source; once read, an image holds what can be sent.
Content = TypeVar("Content", covariant=True, default=bytes | RawPixels)


@dataclass(frozen=True, slots=True)
class Image(Generic[Content]):
    """One image with an id, and options that override the request's."""

    content: Content
    id: str = ""
    options: Options | None = None

"""What a caller sends."""

from dataclasses import dataclass
from typing import Literal

from ssdserve.options import Options

PixelFormat = Literal["rgb", "bgr", "grey", "nv12"]


@dataclass(frozen=True, slots=True)
class RawPixels:
    """A decoded frame: rows from the top, 8 bits a sample, no padding."""

    data: bytes
    width: int
    height: int
    format: PixelFormat = "rgb"


@dataclass(frozen=True, slots=True)
class Image:
    """One image with an id, and options that override the request's."""

    content: bytes | RawPixels
    id: str = ""
    options: Options | None = None

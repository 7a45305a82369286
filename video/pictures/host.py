"""Frames that were decoded on the CPU, converted by FFmpeg's swscale."""

from typing import Any

import av
import numpy as np
from av.video.reformatter import ColorRange, Colorspace, Interpolation, VideoReformatter

from ssdserve.inputs import RawPixels
from ssdserve.video.pictures.display import Display

_ACCURATE = Interpolation.ACCURATE_RND | Interpolation.FULL_CHR_H_INT
_EXACT = Interpolation.POINT | _ACCURATE
_STRETCH = Interpolation.BICUBIC | _ACCURATE  # bilinear blurs small objects, and loses some


class HostConverter:
    """For one source. With `compact` it gives NV12, which is half the size of RGB."""

    def __init__(self, compact: bool) -> None:
        self._compact = compact
        self._reformatter = VideoReformatter()

    def __call__(self, frame: av.VideoFrame, display: Display) -> RawPixels:
        width, height, turn = display.stretched(frame.width), frame.height, display.turn
        how: dict[str, Any] = {"width": width, "threads": 1}
        how["interpolation"] = "POINT" if width == frame.width else _STRETCH
        if not self._compact or width % 2 or height % 2:
            rgb = self._reformatter.reformat(frame, format="rgb24", **how)
            return RawPixels.from_array(turn.of(rgb.to_ndarray()), "rgb")
        # A server reads NV12 as BT.601 of limited range, so any other colours are converted.
        how |= {"dst_colorspace": Colorspace.ITU601, "dst_color_range": ColorRange.MPEG}
        rows = self._reformatter.reformat(frame, format="nv12", **how).to_ndarray()
        luma, chroma = turn.of(rows[:height]), turn.of(rows[height:].view(np.uint16))
        data = b"".join(np.ascontiguousarray(plane).data for plane in (luma, chroma))
        return RawPixels(data, luma.shape[1], luma.shape[0], "nv12")


def rgb_array(picture: Any) -> np.ndarray:
    """A copy on the host of a JPEG's bytes, of RawPixels, or of a CuPy array of RGB."""
    if isinstance(picture, bytes):
        from ssdserve.limits import Limits
        from ssdserve.preprocess.pillow.decode import decode_on_host

        return np.array(decode_on_host(picture, Limits(), allow_partial=True).pixels)
    if not isinstance(picture, RawPixels):
        with picture.device:
            return picture.get()
    samples = np.frombuffer(picture.data, np.uint8)
    if picture.format == "rgb":
        return samples.reshape(picture.height, picture.width, 3).copy()
    frame = av.VideoFrame.from_ndarray(samples.reshape(-1, picture.width), "nv12")
    return frame.to_ndarray(format="rgb24", interpolation=_EXACT, threads=1)

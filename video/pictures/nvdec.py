"""Frames that FFmpeg decodes with NVDEC, turned into upright RGB without leaving the GPU."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ssdserve.gpu.kernels import DeviceArray, Program
from ssdserve.gpu.structs import CStruct
from ssdserve.video.pictures.display import Display

_FRAME = CStruct(
    "YuvFrame",
    planes="3u8",  # the addresses of Y, U and V
    rgb="u8",
    width="u4",  # of the upright picture
    pixels="u4",
    turned_x="3i4",  # where upright (x, y) is before the turn: [0] + [1] x + [2] y
    turned_y="3i4",
    stored_per_pixel="f4",  # along a row; 1 where pixels are square
    last_column="i4",
    luma_pitch="i4",
    chroma_pitch="i4",
    sample_bytes="i4",
    chroma_bytes="i4",  # from one U sample to the next
    chroma_shift="2i4",  # 1 where x or y is subsampled
    chroma_rows="2i4",  # the first and the last that hold the picture
    black="f4",
    luma_gain="f4",
    red_per_v="f4",
    green_per_u="f4",
    green_per_v="f4",
    blue_per_u="f4",
)
_MOST_FRAMES = 4096 // _FRAME.size  # of a launch, since they travel as its arguments
_FRAMES = CStruct("YuvFrames", frames=(_FRAME, _MOST_FRAMES))
_THREADS, _RUN = 256, 4
_PROGRAM = Program(Path(__file__).with_name("to_rgb.cu"), [_FRAME, _FRAMES], {"THREADS": _THREADS})

# Red's and blue's shares of luma, by the matrix's code in H.273. Like FFmpeg's own conversion,
# this takes a stream that names none (2) for BT.601.
_BT601 = 0.299, 0.114
_MATRICES = {
    1: (0.2126, 0.0722),
    2: _BT601,
    4: (0.30, 0.11),
    5: _BT601,
    6: _BT601,
    7: (0.212, 0.087),
    9: (0.2627, 0.0593),
}
# Bytes a sample, whose top byte is last; whether U and V share a plane; x's and y's shifts.
_LAYOUTS = {
    "nv12": (1, True, 1, 1),
    "nv16": (1, True, 1, 0),
    "yuv444p": (1, False, 0, 0),
    **dict.fromkeys(["p010le", "p012le", "p016le"], (2, True, 1, 1)),
    **dict.fromkeys(["p210le", "p212le", "p216le"], (2, True, 1, 0)),
    **dict.fromkeys(["yuv444p10msble", "yuv444p12msble", "yuv444p16le"], (2, False, 0, 0)),
}
_FULL_RANGE = 2


def accelerator(gpu: int) -> Any:
    """For `av.open`. It makes `gpu` this thread's card."""
    import cupy
    from av.codec.hwaccel import HWAccel

    cupy.cuda.runtime.setDevice(gpu)
    # FFmpeg refuses to join the primary context by name once CuPy has opened it with other flags.
    options: dict[str, object] = {"primary_ctx": "0", "current_ctx": "1"}
    return HWAccel("cuda", gpu, options=options, is_hw_owned=True)


@contextmanager
def default_stream(gpu: int | None) -> Iterator[None]:
    """A `Detector` waits for the current stream, and `to_rgb` writes on this one."""
    if gpu is None:
        yield
        return
    import cupy

    with cupy.cuda.Device(gpu), cupy.cuda.Stream.null:
        yield


class NvdecFrame(NamedTuple):
    """A decoded frame in device memory, and what `to_rgb` needs to know of it."""

    frame: Any  # PyAV's, which owns the memory
    planes: tuple[int, int, int]
    shape: tuple[int, int, int]  # of its RGB
    fields: tuple[float, ...]  # the rest of its YuvFrame

    @staticmethod
    def of(frame: Any, size: tuple[int, int], display: Display) -> "NvdecFrame | None":
        """`size` is the decoder's, since FFmpeg rounds a frame's own up to even numbers. Gives None
        for a frame in host memory, or of a kind that the kernel does not read."""
        layout = frame.sw_format
        if layout is None or (name := layout.name) not in _LAYOUTS:
            return None
        if frame.colorspace not in _MATRICES:
            return None
        planes, (sample_bytes, interleaved, _, _) = frame.planes, _LAYOUTS[name]
        y, u = planes[0].buffer_ptr, planes[1].buffer_ptr
        v = u + sample_bytes if interleaved else planes[2].buffer_ptr
        pitches, colours = (planes[0].line_size, planes[1].line_size), frame.colorspace
        padded = frame.width, frame.height
        form = _form(name, padded, size, pitches, colours, frame.color_range, display)
        return NvdecFrame(frame, (y, u, v), *form)


def to_rgb(frames: Sequence[NvdecFrame]) -> list[DeviceArray]:
    """For each, uint8 [height, width, 3] on the current card. The kernel runs on the default
    stream, as FFmpeg's own copies do, so the frames may go back to their decoders at once."""
    import cupy

    arrays = [cupy.empty(frame.shape, np.uint8) for frame in frames]
    records = [
        _FRAME.flat.pack(*frame.planes, rgb.data.ptr, *frame.fields)
        for frame, rgb in zip(frames, arrays, strict=True)
    ]
    for first in range(0, len(frames), _MOST_FRAMES):
        part = slice(first, first + _MOST_FRAMES)
        pixels = max(rgb.size for rgb in arrays[part]) // 3
        grid = -(-pixels // (_THREADS * _RUN)), len(records[part])
        batch = b"".join(records[part]).ljust(_FRAMES.size, b"\0")
        _PROGRAM.launch("to_rgb", grid, _THREADS, batch, stream=cupy.cuda.Stream.null)
    return arrays


@lru_cache(256)
def _form(
    layout: str,
    padded: tuple[int, int],
    size: tuple[int, int],
    pitches: tuple[int, int],
    matrix: int,
    color_range: int,
    display: Display,
) -> tuple[tuple[int, int, int], tuple[float, ...]]:
    if not all(0 <= whole - side <= 1 for whole, side in zip(padded, size, strict=True)):
        size = padded  # the decoder is ahead, at a frame of another size
    (stored_width, height), turn = size, display.turn
    width = display.stretched(stored_width)
    x0, dx = (width - 1, -1) if turn.mirror_x else (0, 1)
    y0, dy = (height - 1, -1) if turn.mirror_y else (0, 1)
    turned = (x0, 0, dx, y0, dy, 0) if turn.transpose else (x0, dx, 0, y0, 0, dy)
    shape = (width, height, 3) if turn.transpose else (height, width, 3)

    sample_bytes, interleaved, shift_x, shift_y = _LAYOUTS[layout]
    # NVDEC pads an odd height by a row, and FFmpeg takes that row for the first one of chroma.
    chroma_rows = padded[1] - height, max((height >> shift_y) - 1, 0)

    black, luma_gain, gain = (0, 1, 1) if color_range == _FULL_RANGE else (16, 255 / 219, 255 / 224)
    red, blue = _MATRICES[matrix]
    green, red_per_v, blue_per_u = 1 - red - blue, 2 * (1 - red) * gain, 2 * (1 - blue) * gain
    return shape, (
        *(shape[1], width * height, *turned, stored_width / width, stored_width - 1, *pitches),
        *(sample_bytes, sample_bytes * (1 + interleaved), shift_x, shift_y, *chroma_rows),
        *(black, luma_gain, red_per_v, -blue_per_u * blue / green, -red_per_v * red / green),
        blue_per_u,
    )

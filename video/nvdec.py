"""Frames that FFmpeg decodes with NVDEC, turned into upright RGB without leaving the GPU."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np

from ssdserve.gpu.kernels import DeviceArray, Program
from ssdserve.gpu.structs import CStruct
from ssdserve.video.turn import Turn

_CONVERSION = CStruct(
    "Conversion",
    width="u4",  # of the upright picture
    pixels="u4",
    stored_x="3i4",  # of upright (x, y): [0] + [1] x + [2] y
    stored_y="3i4",
    luma_pitch="i4",
    chroma_pitch="i4",
    sample_bytes="i4",
    chroma_bytes="i4",  # from one blue difference to the next
    chroma_shift="2i4",  # 1 where x or y is subsampled
    black="f4",
    luma_gain="f4",
    red_per_v="f4",
    green_per_u="f4",
    green_per_v="f4",
    blue_per_u="f4",
)
_THREADS, _RUN = 256, 4
_PROGRAM = Program(Path(__file__).with_name("to_rgb.cu"), [_CONVERSION], {"THREADS": _THREADS})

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
    """A `Detector` waits for the current stream, and the frames were made on this one."""
    if gpu is None:
        yield
        return
    import cupy

    with cupy.cuda.Device(gpu), cupy.cuda.Stream.null:
        yield


def can_convert(frame: Any) -> bool:
    layout = frame.sw_format  # None for a frame in host memory
    return layout is not None and layout.name in _LAYOUTS and frame.colorspace in _MATRICES


def to_rgb(frame: Any, turn: Turn) -> DeviceArray:
    """uint8 [height, width, 3]. It runs on the default stream, as FFmpeg's own copies do, so
    `frame` may go back to its decoder at once."""
    import cupy

    planes, layout = frame.planes, frame.sw_format.name
    size, pitches = (frame.width, frame.height), (planes[0].line_size, planes[1].line_size)
    conversion = _conversion(layout, size, pitches, frame.colorspace, frame.color_range, turn)
    width, height = size[::-1] if turn.transpose else size
    rgb = cupy.empty((height, width, 3), np.uint8)
    sample_bytes, interleaved = _LAYOUTS[layout][:2]
    y, u = planes[0].buffer_ptr, planes[1].buffer_ptr
    v = u + sample_bytes if interleaved else planes[2].buffer_ptr
    blocks = -(-width * height // (_THREADS * _RUN))
    stream = cupy.cuda.Stream.null
    _PROGRAM.launch("to_rgb", blocks, _THREADS, y, u, v, rgb, conversion, stream=stream)
    return rgb


@lru_cache(256)
def _conversion(
    layout: str,
    size: tuple[int, int],
    pitches: tuple[int, int],
    matrix: int,
    color_range: int,
    turn: Turn,
) -> bytes:
    width, height = size
    x0, dx = (width - 1, -1) if turn.mirror_x else (0, 1)
    y0, dy = (height - 1, -1) if turn.mirror_y else (0, 1)
    stored = ((x0, 0, dx), (y0, dy, 0)) if turn.transpose else ((x0, dx, 0), (y0, 0, dy))
    sample_bytes, interleaved, *shifts = _LAYOUTS[layout]
    black, luma_gain, gain = (0, 1, 1) if color_range == _FULL_RANGE else (16, 255 / 219, 255 / 224)
    red, blue = _MATRICES[matrix]
    green, red_per_v, blue_per_u = 1 - red - blue, 2 * (1 - red) * gain, 2 * (1 - blue) * gain
    return _CONVERSION.pack(
        *(height if turn.transpose else width, width * height, *stored),
        *(*pitches, sample_bytes, sample_bytes * (1 + interleaved), shifts),
        *(black, luma_gain, red_per_v, -blue_per_u * blue / green, -red_per_v * red / green),
        blue_per_u,
    )

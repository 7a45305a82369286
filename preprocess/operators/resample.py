"""Launches resample.cu, which serves resize, blur and all but the plainest network inputs."""

from collections.abc import Sequence
from functools import cache
from pathlib import Path

import cupy
import numpy as np

from ssdserve.gpu.kernels import DeviceArray, Program, Stream
from ssdserve.gpu.structs import CStruct
from ssdserve.preprocess.operators.filters import STEPS, TABLES, Gaussian, table_of, window_length
from ssdserve.schema.model_spec import ResizeSpec

# One image stretched into a rectangle of a canvas. Pairs are (y, x).
RESAMPLING = CStruct(
    "Resampling",
    source="i8",
    source_stride="2i8",  # bytes; a flip is a negative stride, a transposition swaps them
    canvas="i8",
    canvas_pitch="i8",
    windows="2u8",  # scratch, which weigh_windows fills
    source_size="2i4",
    canvas_size="2i4",
    target_origin="2i4",
    target_size="2i4",
    window_length="2i4",
    blur_sigma="2f4",
    blur_radius="2i4",
    table="i4",
    reach="i4",
    antialias="i4",
    half_pixel="i4",
)

# What the canvases of a batch have in common.
OUTPUT = CStruct(
    "Output",
    pixel_stride="i8",
    channel_stride="i8",
    channels="i4",
    item_bytes="i4",  # 1 is uint8, 2 float16, 4 float32
    four_halves="i4",  # RGB and a zero may be stored as one aligned 8-byte word
    scale="4f4",
    bias="4f4",
    fill="4f4",  # the levels outside the target rectangle
)

_THREADS = 64
_PROGRAM = Program(
    Path(__file__).with_suffix(".cu"), [RESAMPLING, OUTPUT], {"THREADS": _THREADS, "STEPS": STEPS}
)


def plan_windows(
    jobs: np.ndarray, methods: Sequence[ResizeSpec], blurs: Sequence[tuple[Gaussian, Gaussian]]
) -> int:
    """Fill in the filters (one for all jobs, or one each) and lay the windows out from address 0.

    Returns the bytes of scratch needed; the caller adds its address to `jobs["windows"]`.
    """
    tables = [table_of(method.filter, method.antialias) for method in methods]
    jobs["table"] = [table.start for table in tables]
    jobs["reach"] = [table.reach for table in tables]
    jobs["antialias"] = [method.antialias for method in methods]
    jobs["half_pixel"] = [method.centres == "half_pixel" for method in methods]
    jobs["blur_sigma"] = [(y.sigma, x.sigma) for y, x in blurs]
    jobs["blur_radius"] = [(y.radius, x.radius) for y, x in blurs]
    targets = jobs["target_size"]
    jobs["window_length"] = lengths = window_length(
        jobs["source_size"],
        targets,
        jobs["reach"][:, None],
        jobs["antialias"][:, None],
        jobs["blur_radius"],
    )
    sizes = 4 * (lengths + 1) * targets
    ends = sizes.cumsum()
    jobs["windows"] = ends.reshape(-1, 2) - sizes
    return int(ends[-1])


def resample(
    jobs: np.ndarray, address: int, source_type: type, output: bytes, stream: Stream
) -> None:
    """`address` is that of `jobs` on the device; `output` is a packed `OUTPUT`."""
    grid = (-(-int(jobs["target_size"].max()) // _THREADS), len(jobs), 2)
    tables = device_tables(cupy.cuda.runtime.getDevice())
    _PROGRAM.launch("weigh_windows", grid, _THREADS, address, tables, stream=stream)
    heights, widths = jobs["canvas_size"].T
    blocks = int((heights * -(-widths // _THREADS)).max())
    name = "resample_bytes" if source_type == np.uint8 else "resample_floats"
    _PROGRAM.launch(name, (blocks, len(jobs)), _THREADS, address, output, stream=stream)


@cache
def device_tables(device: int) -> DeviceArray:
    """The filter tables on the current device, whose number is `device`.

    They bypass CuPy's allocator, which a caller may have pointed at managed memory, and are in
    place on return, since any stream may read them next.
    """
    memory = cupy.cuda.MemoryPointer(cupy.cuda.Memory(TABLES.nbytes), 0)
    tables = cupy.ndarray(TABLES.shape, TABLES.dtype, memory)
    stream = cupy.cuda.Stream(non_blocking=True)
    tables.set(TABLES, stream)
    stream.synchronize()
    return tables

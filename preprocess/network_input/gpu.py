"""Decoded pictures to the network's input, on the GPU: orient, crop, blur, resize, normalise."""

from functools import lru_cache
from pathlib import Path

import numpy as np

from ssdserve.gpu.kernels import DeviceArray, Program, Stream
from ssdserve.gpu.structs import CStruct
from ssdserve.gpu.workspace import Workspace
from ssdserve.preprocess.descriptors import LAYOUT_CONSTANTS, PICTURE, VIEW
from ssdserve.preprocess.network_input.rgb import to_rgb
from ssdserve.preprocess.network_input.views import blur_of, normalisation, reads_planes
from ssdserve.preprocess.operators.resample import OUTPUT, RESAMPLING, plan_windows, resample
from ssdserve.schema.model_spec import InputSpec

_SAMPLING = CStruct(
    "Sampling",
    input_stride="i8",
    row_stride="i8",
    width="i4",
    height="i4",
    half_pixel="i4",
    nearest="i4",
)
_WARPS = 4
_BAND_ROWS = 20
# Descriptors travel as kernel arguments, which is quicker than a copy. This many fit in 4 KiB.
_LAUNCH_VIEWS = 32
_OPAQUE_PICTURE = np.dtype((np.void, PICTURE.size))  # NumPy copies a struct field by field
_PROGRAM = Program(
    Path(__file__).with_name("sample.cu"),
    [PICTURE, VIEW, OUTPUT, _SAMPLING],
    {**LAYOUT_CONSTANTS, "WARPS": _WARPS, "BAND_ROWS": _BAND_ROWS, "LAUNCH_VIEWS": _LAUNCH_VIEWS},
)


def write_inputs(
    spec: InputSpec,
    pictures: np.ndarray,
    views: np.ndarray,
    out: DeviceArray,
    workspace: Workspace,
    stream: Stream,
    slots: np.ndarray | None = None,
) -> None:
    """Enqueue writing view i to `out[i]`, or to `out[slots[i]]`.

    Each is uint8, float16 or float32 [H, W, 3] of any strides. With `slots`, targets may overhang.
    Where `out` is the first three channels of four, the fourth may be set to 0.
    """
    shape, strides, address = out.shape, out.strides, out.data.ptr
    if len(views) > shape[0] or shape[1:] != (spec.height, spec.width, 3):
        wanted = (len(views), spec.height, spec.width, 3)
        raise ValueError(f"inputs of shape {wanted} do not fit an array of shape {shape}")
    if not len(views):
        return
    sampling, output = _describe(spec, strides, out.itemsize, address % 8)
    most_pixels = 0  # of a target, where that can be more than the input's
    if slots is not None:
        most_pixels = int((views["target_width"].astype(np.int64) * views["target_height"]).max())
    slots = np.arange(len(views), dtype=np.int32) if slots is None else slots.astype(np.int32)
    if reads_planes(spec, most_pixels):
        side = max(spec.width, spec.height)  # since a view may be transposed
        for first in range(0, len(views), _LAUNCH_VIEWS):
            some = views[first : first + _LAUNCH_VIEWS]
            theirs = pictures.view(_OPAQUE_PICTURE).take(some["picture"])
            grid = (-(-side // 32), -(-side // _BAND_ROWS), len(some))
            arguments = (
                _padded(theirs),
                _padded(some),
                _padded(slots[first : first + _LAUNCH_VIEWS]),
                address,
                sampling,
                output,
            )
            _PROGRAM.launch("sample_inputs", grid, (32, _WARPS), *arguments, stream=stream)
        return
    # Wider filters read each pixel several times, so converting it once pays.
    used, index = np.unique(views["picture"], return_inverse=True)
    jobs = _jobs(to_rgb(pictures[used], workspace, stream)[index], views, out)
    jobs["canvas"] = address + slots.astype(np.int64) * strides[0]
    scratch = workspace.take(plan_windows(jobs, [spec.resize], [blur_of(spec)]))
    jobs["windows"] += scratch
    resample(jobs, workspace.upload(jobs, stream), np.uint8, output, stream)


def _padded(records: np.ndarray) -> bytes:
    return records.tobytes().ljust(_LAUNCH_VIEWS * records.itemsize, b"\0")


@lru_cache(maxsize=64)
def _describe(
    spec: InputSpec, strides: tuple[int, ...], item_bytes: int, misalignment: int
) -> tuple[bytes, bytes]:
    half_pixel, nearest = spec.resize.centres == "half_pixel", spec.resize.filter == "nearest"
    sampling = (*strides[:2], spec.width, spec.height, half_pixel, nearest)
    aligned = not (misalignment or strides[0] % 8 or strides[1] % 8)
    four_halves = aligned and item_bytes == 2 and strides[2:] == (8, 2)
    scale, bias = normalisation(spec)
    output = (*strides[2:], 3, item_bytes, four_halves, (*scale, 0), (*bias, 0))
    fill = (*spec.resize.fill, 0)
    return _SAMPLING.pack(*sampling), OUTPUT.pack(*output, fill)


def _jobs(pictures: np.ndarray, views: np.ndarray, out: DeviceArray) -> np.ndarray:
    """`pictures[i]` is the RGB picture of `views[i]`."""

    def pairs(y: str, x: str) -> np.ndarray:
        return np.stack([views[y], views[x]], axis=1)

    strides = np.full((len(views), 2), 3, np.int64)
    strides[:, 0] = pictures["pitch"][:, 0]
    corner = pictures["plane"][:, 0].astype(np.int64) + (pairs("y", "x") * strides).sum(axis=1)
    sizes = pairs("height", "width")
    turned = views["transpose"][:, None] != 0
    strides = np.where(turned, strides[:, ::-1], strides)
    sizes = np.where(turned, sizes[:, ::-1], sizes)
    flipped = pairs("flip_y", "flip_x") != 0

    jobs = np.zeros(len(views), RESAMPLING.dtype)
    jobs["source"] = corner + (flipped * (sizes - 1) * strides).sum(axis=1)
    jobs["source_stride"] = np.where(flipped, -strides, strides)
    jobs["source_size"] = sizes
    jobs["canvas_pitch"] = out.strides[1]
    jobs["canvas_size"] = out.shape[1:3]
    jobs["target_origin"] = pairs("target_y", "target_x")
    jobs["target_size"] = pairs("target_height", "target_width")
    return jobs

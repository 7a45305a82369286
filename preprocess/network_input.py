"""Decoded pictures to the network's input, on the GPU: orient, crop, blur, resize, normalise."""

from functools import lru_cache
from pathlib import Path

import numpy as np

from ssdserve.kernels import DeviceArray, Program, Stream
from ssdserve.preprocess.descriptors import LAYOUT_CONSTANTS, PICTURE, VIEW
from ssdserve.preprocess.host_input import blur_of, normalisation, reads_planes
from ssdserve.preprocess.operators.resample import OUTPUT, RESAMPLING, plan_windows, resample
from ssdserve.preprocess.rgb import to_rgb
from ssdserve.specs import InputSpec
from ssdserve.structs import CStruct
from ssdserve.workspace import Workspace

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
_TILE_ROWS = 16
# Descriptors travel as kernel arguments, which is quicker than a copy. This many fit in 4 KiB.
_LAUNCH_VIEWS = 32
_PICTURES = np.dtype((np.void, _LAUNCH_VIEWS * PICTURE.size))
_VIEWS = np.dtype((np.void, _LAUNCH_VIEWS * VIEW.size))
_PROGRAM = Program(
    Path(__file__).with_suffix(".cu"),
    [PICTURE, VIEW, OUTPUT, _SAMPLING],
    {**LAYOUT_CONSTANTS, "WARPS": _WARPS, "TILE_ROWS": _TILE_ROWS, "LAUNCH_VIEWS": _LAUNCH_VIEWS},
)


def write_inputs(
    spec: InputSpec,
    pictures: np.ndarray,
    views: np.ndarray,
    out: DeviceArray,
    workspace: Workspace,
    stream: Stream,
) -> None:
    """Enqueue writing view i to `out[i]`, which is float16 or float32 [H, W, 3] of any strides.

    Where `out` is the first three channels of four, the fourth may be set to 0.
    """
    if len(views) > len(out) or out.shape[1:] != (spec.height, spec.width, 3):
        wanted = (len(views), spec.height, spec.width, 3)
        raise ValueError(f"inputs of shape {wanted} do not fit an array of shape {out.shape}")
    if not len(views):
        return
    sampling, output = _describe(spec, out.strides, out.itemsize, out.data.ptr % 8)
    if reads_planes(spec):
        side = max(spec.width, spec.height)  # since a view may be transposed
        for first in range(0, len(views), _LAUNCH_VIEWS):
            some = views[first : first + _LAUNCH_VIEWS]
            arguments = (
                _by_value(pictures.take(some["picture"]), _PICTURES),
                _by_value(some, _VIEWS),
                out.data.ptr + first * out.strides[0],
                sampling,
                output,
            )
            grid = (-(-side // 32), -(-side // _TILE_ROWS), len(some))
            _PROGRAM.launch("sample_inputs", grid, (32, _WARPS), *arguments, stream=stream)
        return
    # Wider filters read each pixel several times, so converting it once pays.
    used, index = np.unique(views["picture"], return_inverse=True)
    jobs = _jobs(to_rgb(pictures[used], workspace, stream)[index], views, out)
    scratch = workspace.take(plan_windows(jobs, [spec.resize], [blur_of(spec)]))
    jobs["windows"] += scratch
    resample(jobs, workspace.upload(jobs, stream), np.uint8, output, stream)


def _by_value(records: np.ndarray, argument: np.dtype) -> np.ndarray:
    return np.frombuffer(records.tobytes().ljust(argument.itemsize, b"\0"), argument)


@lru_cache(maxsize=64)
def _describe(
    spec: InputSpec, strides: tuple[int, ...], item_bytes: int, misalignment: int
) -> tuple[np.ndarray, np.ndarray]:
    half_pixel, nearest = spec.resize.centres == "half_pixel", spec.resize.filter == "nearest"
    sampling = (*strides[:2], spec.width, spec.height, half_pixel, nearest)
    aligned = not (misalignment or strides[0] % 8 or strides[1] % 8)
    four_halves = aligned and item_bytes == 2 and strides[2:] == (8, 2)
    scale, bias = normalisation(spec)
    output = (*strides[2:], 3, item_bytes, four_halves, (*scale, 0), (*bias, 0))
    return np.array([sampling], _SAMPLING.dtype), np.array([output], OUTPUT.dtype)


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
    jobs["canvas"] = out.data.ptr + np.arange(len(views)) * out.strides[0]
    jobs["canvas_pitch"] = out.strides[1]
    jobs["canvas_size"] = out.shape[1:3]
    jobs["target_origin"] = pairs("target_y", "target_x")
    jobs["target_size"] = pairs("target_height", "target_width")
    return jobs

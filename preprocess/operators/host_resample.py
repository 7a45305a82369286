"""Separable resampling on the CPU: the twin of resample.cu."""

from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path

import numpy as np

from ssdserve.gpu.structs import CStruct
from ssdserve.native.library import Library
from ssdserve.preprocess.operators.filters import (
    NO_BLUR,
    STEPS,
    TABLES,
    Gaussian,
    table_of,
    window_length,
)
from ssdserve.schema.model_spec import ResizeSpec

_AXIS = CStruct("Axis", first="u8", weights="u8", count="i8", taps="i8", stride="i8")
_blend = Library(Path(__file__).with_suffix(".c"), [_AXIS]).function("blend", "pippp")


@dataclass(frozen=True)
class Windows:
    """Target pixel d is `weights[d]` times the source pixels from `first[d]` on."""

    first: np.ndarray  # int64
    weights: np.ndarray  # float32


def resample(
    pixels: np.ndarray,
    height: int,
    width: int,
    method: ResizeSpec,
    blur: tuple[Gaussian, Gaussian] = (NO_BLUR, NO_BLUR),
) -> np.ndarray:
    """Blur [H, W, C] pixels and stretch them to float32 [height, width, C], of any strides."""
    if height > len(pixels) and height * pixels.shape[1] > 4 * len(pixels) * width:
        # Rows go first, and here they would multiply a long, thin image before it is shortened.
        turned = resample(pixels.transpose(1, 0, 2), width, height, method, (blur[1], blur[0]))
        return turned.transpose(1, 0, 2)
    rows = _windows(pixels.shape[0], height, method, blur[0])
    columns = _windows(pixels.shape[1], width, method, blur[1])
    if max(rows.weights.shape[1], columns.weights.shape[1]) <= 2:
        return _gather(pixels, rows, columns)
    across = np.ascontiguousarray(_filter_rows(pixels, rows).transpose(1, 2, 0))
    return _filter_rows(across, columns).transpose(2, 0, 1)


def _filter_rows(pixels: np.ndarray, windows: Windows) -> np.ndarray:
    count, length = windows.weights.shape
    out = np.empty((count, pixels[0].size), np.float32)
    for row, first, weights in zip(out, windows.first.tolist(), windows.weights, strict=True):
        source = np.ascontiguousarray(pixels[first : first + length], np.float32)
        np.dot(weights, source.reshape(length, -1), out=row)
    return out.reshape(count, *pixels.shape[1:])


def _gather(pixels: np.ndarray, rows: Windows, columns: Windows) -> np.ndarray:
    if floats := pixels.dtype != np.uint8:
        pixels = pixels.astype(np.float32, copy=False)
    axes = [
        _AXIS.flat.pack(each.first.ctypes.data, each.weights.ctypes.data, *each.weights.shape, step)
        for each, step in zip((rows, columns), pixels.strides, strict=False)
    ]
    out = np.empty((pixels.shape[2], len(rows.first), len(columns.first)), np.float32)
    for channel, plane in enumerate(out):
        _blend(pixels[..., channel].ctypes.data, floats, *axes, plane.ctypes.data)
    return out.transpose(1, 2, 0)


@lru_cache(maxsize=256)
def _windows(source: int, target: int, method: ResizeSpec, blur: Gaussian) -> Windows:
    taps, tap_weights = taps_of(source, target, method)
    reach = table_of(method.filter, method.antialias).reach
    length = int(window_length(source, target, reach, method.antialias, blur.radius))
    first = np.clip(taps[:, 0] - blur.radius, 0, source - length)
    origin = (np.arange(target) * length - first)[:, None]
    weights = np.zeros(target * length)
    for offset, share in enumerate(blur.weights(), -blur.radius):
        np.add.at(weights, origin + _reflect(taps + offset, source), tap_weights * share)
    return Windows(first, weights.reshape(target, length).astype(np.float32))


def taps_of(source: int, target: int, method: ResizeSpec) -> tuple[np.ndarray, np.ndarray]:
    """Each target pixel's source pixels, and their weights.

    Positions are whole numbers of 1/(2·target) pixel, so that both back ends pick the same taps.
    """
    table = table_of(method.filter, method.antialias)
    half = method.centres == "half_pixel"
    if table.reach == 0:
        return _nearest(source, target, half)[:, None], np.ones((target, 1))
    pixel = 2 * target
    position = (2 * np.arange(target)[:, None] + half) * source
    centre = position - half * target
    unit = 2 * max(source, target) if method.antialias else pixel
    reach = table.reach * unit
    taps = (centre - reach) // pixel + 1 + np.arange(-(-2 * reach // pixel))
    distance = np.abs(taps * pixel - centre)
    shape = TABLES[table.start : table.start + table.reach * STEPS + 1]
    weights = np.interp(distance * (STEPS / unit), np.arange(len(shape)), shape)
    inside = taps.clip(0, source - 1)
    weights[distance >= reach] = 0
    if method.antialias:
        weights[taps != inside] = 0
    return inside, weights / weights.sum(axis=1, keepdims=True)


def _nearest(source: int, target: int, half_pixel: bool) -> np.ndarray:
    """The twin of nearest.cuh, which says where a target on the border of two pixels goes."""
    exact, remainder = np.divmod((2 * np.arange(target) + half_pixel) * source, 2 * target)
    if half_pixel:
        steps = np.full(target, source / target)
        steps[0] /= 2
        rounded = steps.cumsum()
    else:
        rounded = np.arange(target) * (1 / (target / source))
    return np.where(remainder, exact, rounded.astype(np.int64))


def _reflect(index: np.ndarray, extent: int) -> np.ndarray:
    period = max(2 * extent - 2, 1)
    index = index % period
    return np.minimum(index, period - index)

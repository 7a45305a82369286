"""A decoded picture to the network's input, on the CPU: the twin of gpu.py."""

import numpy as np

from ssdserve.preprocess.network_input.views import (
    blur_of,
    normalisation,
)
from ssdserve.preprocess.operators.host_resample import resample
from ssdserve.schema.model_spec import InputSpec


def turned(pixels: np.ndarray, transpose: int, flip_x: int, flip_y: int) -> np.ndarray:
    if transpose:
        pixels = pixels.transpose(1, 0, 2)
    return pixels[:: -1 if flip_y else 1, :: -1 if flip_x else 1]


def host_input(spec: InputSpec, pixels: np.ndarray, view: np.void) -> np.ndarray:
    """The float32 [3, H, W] input for one `VIEW` of uint8 [H, W, 3] pixels as stored."""
    _, x, y, width, height, transpose, flip_x, flip_y, left, top, columns, rows = view.item()
    upright = turned(pixels[y : y + height, x : x + width], transpose, flip_x, flip_y)
    resized = resample(upright, rows, columns, spec.resize, blur_of(spec)).transpose(2, 0, 1)
    resized = resized[:, max(-top, 0) : spec.height - top, max(-left, 0) : spec.width - left]
    top, left, (rows, columns) = max(top, 0), max(left, 0), resized.shape[1:]

    scale, bias = normalisation(spec)
    out = np.empty((3, spec.height, spec.width), np.float32)
    if (rows, columns) != (spec.height, spec.width):
        out[:] = (np.array(spec.resize.fill, np.float32) * scale)[:, None, None]
    np.multiply(resized, scale[:, None, None], out=out[:, top : top + rows, left : left + columns])
    out += bias[:, None, None]
    return out

"""A decoded picture to the network's input, on the CPU: the twin of network_input.py."""

import numpy as np

from ssdserve.errors import SetupError
from ssdserve.preprocess.operators.filters import NO_BLUR, Gaussian, table_of, window_length
from ssdserve.preprocess.operators.host_resample import resample
from ssdserve.specs import InputSpec

_DESCRIPTOR_BYTES = 2048  # an image's or a view's descriptors, and the workspace's alignment
_MOST_SAMPLED_PIXELS = 1 << 22  # of an input: network_input.cu's weighted sums have 32 bits


def host_input(spec: InputSpec, pixels: np.ndarray, view: np.void) -> np.ndarray:
    """The float32 [3, H, W] input for one `VIEW` of uint8 [H, W, 3] pixels as stored."""
    _, x, y, width, height, transpose, flip_x, flip_y, left, top, columns, rows = view.item()
    upright = pixels[y : y + height, x : x + width]
    if transpose:
        upright = upright.transpose(1, 0, 2)
    upright = upright[:: -1 if flip_y else 1, :: -1 if flip_x else 1]
    resized = resample(upright, rows, columns, spec.resize, blur_of(spec)).transpose(2, 0, 1)

    scale, bias = normalisation(spec)
    out = np.empty((3, spec.height, spec.width), np.float32)
    if (rows, columns) != (spec.height, spec.width):
        out[:] = 0
    np.multiply(resized, scale[:, None, None], out=out[:, top : top + rows, left : left + columns])
    out += bias[:, None, None]
    return out


def input_scratch_bytes(spec: InputSpec, width: int, height: int, views: np.ndarray) -> int:
    """The most workspace that `write_inputs` takes for one picture and its views."""
    size = _DESCRIPTOR_BYTES * (1 + len(views))
    if reads_planes(spec):
        return size
    turned = views["transpose"] != 0
    source = np.where(turned, [views["width"], views["height"]], [views["height"], views["width"]])
    target = np.array([views["target_height"], views["target_width"]])
    reach = table_of(spec.resize.filter, spec.resize.antialias).reach
    radius = np.array([[axis.radius] for axis in blur_of(spec)])
    lengths = window_length(source, target, reach, spec.resize.antialias, radius)
    rgb = (3 * width + 16) * height
    return size + rgb + 4 * int(((lengths + 1) * target).sum())


def reads_planes(spec: InputSpec) -> bool:
    """Whether an input pixel needs at most 2×2 of the picture's, too few to pay for full RGB."""
    method = spec.resize
    bilinear = method.filter in ("linear", "triangular") and not method.antialias
    small = spec.width * spec.height <= _MOST_SAMPLED_PIXELS
    return small and spec.blur is None and (bilinear or method.filter == "nearest")


def blur_of(spec: InputSpec) -> tuple[Gaussian, Gaussian]:
    """The vertical and the horizontal blur."""
    if spec.blur is None:
        return NO_BLUR, NO_BLUR
    sigma, window = spec.blur.sigma, spec.blur.window
    try:
        return Gaussian.of(sigma[0], window[0]), Gaussian.of(sigma[1], window[1])
    except ValueError as error:
        raise SetupError(f"the bundle's input.blur cannot be used: {error}") from None


def normalisation(spec: InputSpec) -> tuple[np.ndarray, np.ndarray]:
    """(scale, bias) such that an input is level · scale + bias."""
    std = np.array(spec.std)
    return (1 / std).astype(np.float32), (-np.array(spec.mean) / std).astype(np.float32)

"""From a crop of the upright image to the View that reads it out of the stored one."""

from struct import Struct
from typing import NamedTuple

import numpy as np

from ssdserve.errors import SetupError
from ssdserve.preprocess.descriptors import VIEW
from ssdserve.preprocess.operators.filters import NO_BLUR, Gaussian, table_of
from ssdserve.schema.model_spec import InputSpec

# EXIF orientation: (transpose, then flip x, flip y) turns the stored image upright.
CORRECTIONS = {
    1: (False, False, False),
    2: (False, True, False),
    3: (False, True, True),
    4: (False, False, True),
    5: (True, False, False),
    6: (True, True, False),
    7: (True, True, True),
    8: (True, False, True),
}
_VIEW = Struct(f"{VIEW.size // 4}i")


class Rect(NamedTuple):
    x: int
    y: int
    width: int
    height: int


def upright_size(width: int, height: int, orientation: int) -> tuple[int, int]:
    return (height, width) if CORRECTIONS[orientation][0] else (width, height)


def target_of(spec: InputSpec, crop: Rect) -> Rect:
    """Where the crop lands in the network's input."""
    if spec.resize.fit == "stretch":
        return Rect(0, 0, spec.width, spec.height)
    scale = min(spec.width / crop.width, spec.height / crop.height)
    if spec.resize.placement == "top_left":  # truncated, as YOLOX does
        return Rect(0, 0, max(1, int(crop.width * scale)), max(1, int(crop.height * scale)))
    width, height = max(1, round(crop.width * scale)), max(1, round(crop.height * scale))
    return Rect((spec.width - width) // 2, (spec.height - height) // 2, width, height)


def view_record(
    upright: tuple[int, int], orientation: int, crop: Rect, flips: tuple[bool, bool], target: Rect
) -> bytes:
    """One VIEW. `flips` (horizontal, vertical) apply to the upright crop."""
    transpose, flip_x, flip_y = CORRECTIONS[orientation]
    x = upright[0] - crop.x - crop.width if flip_x else crop.x
    y = upright[1] - crop.y - crop.height if flip_y else crop.y
    stored = (y, x, crop.height, crop.width) if transpose else (x, y, crop.width, crop.height)
    return _VIEW.pack(0, *stored, transpose, flip_x ^ flips[0], flip_y ^ flips[1], *target)


_DESCRIPTOR_BYTES = 2048  # an image's or a view's descriptors, and the workspace's alignment

_MOST_SAMPLED_PIXELS = 1 << 22  # of an input: sample.cu's weighted sums have 32 bits


def input_scratch_bytes(spec: InputSpec, width: int, height: int, views: np.ndarray) -> int:
    """The most workspace that `write_inputs` takes for one picture and its views."""
    size = _DESCRIPTOR_BYTES * (1 + len(views))
    if reads_planes(spec):
        return size
    reach = table_of(spec.resize.filter, spec.resize.antialias).reach
    radius = max(axis.radius for axis in blur_of(spec))
    # Of both axes together: see window_length.
    targets = spec.width + spec.height
    span = targets + (width + height if spec.resize.antialias else 0)
    weights = 2 * reach * span + (2 * radius + 2) * targets
    return size + (3 * width + 16) * height + 4 * weights * len(views)


def reads_planes(spec: InputSpec, target_pixels: int = 0) -> bool:
    """Whether an input pixel needs at most 2×2 of the picture's, too few to pay for full RGB."""
    method = spec.resize
    bilinear = method.filter in ("linear", "triangular") and not method.antialias
    small = max(spec.width * spec.height, target_pixels) <= _MOST_SAMPLED_PIXELS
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

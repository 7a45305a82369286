"""From a crop of the upright image to the View that reads it out of the stored one."""

from typing import NamedTuple

from ssdserve.preprocess.descriptors import VIEW
from ssdserve.specs import InputSpec

# EXIF orientation: (transpose, then flip x, flip y) turns the stored image upright.
_CORRECTIONS = {
    1: (False, False, False),
    2: (False, True, False),
    3: (False, True, True),
    4: (False, False, True),
    5: (True, False, False),
    6: (True, True, False),
    7: (True, True, True),
    8: (True, False, True),
}


class Rect(NamedTuple):
    x: int
    y: int
    width: int
    height: int


def upright_size(width: int, height: int, orientation: int) -> tuple[int, int]:
    return (height, width) if _CORRECTIONS[orientation][0] else (width, height)


def target_of(spec: InputSpec, crop: Rect) -> Rect:
    """Where the crop lands in the network's input."""
    if spec.resize.fit == "stretch":
        return Rect(0, 0, spec.width, spec.height)
    scale = min(spec.width / crop.width, spec.height / crop.height)
    width, height = max(1, round(crop.width * scale)), max(1, round(crop.height * scale))
    return Rect((spec.width - width) // 2, (spec.height - height) // 2, width, height)


def view_record(
    upright: tuple[int, int], orientation: int, crop: Rect, flips: tuple[bool, bool], target: Rect
) -> bytes:
    """One VIEW. `flips` (horizontal, vertical) apply to the upright crop."""
    transpose, flip_x, flip_y = _CORRECTIONS[orientation]
    x = upright[0] - crop.x - crop.width if flip_x else crop.x
    y = upright[1] - crop.y - crop.height if flip_y else crop.y
    stored = (y, x, crop.height, crop.width) if transpose else (x, y, crop.width, crop.height)
    return VIEW.pack(0, *stored, transpose, flip_x ^ flips[0], flip_y ^ flips[1], *target)

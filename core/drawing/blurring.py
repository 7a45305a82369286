"""Blurring detections away."""

import math
from collections.abc import Sequence

from PIL import Image

from ssdserve.results import Box, Detection

_BLUR_CELLS = 3  # a side
_BLUR_MARGIN = 0.15  # of each side: a face's box leaves out hair and ears


def blur_boxes(picture: Image.Image, detections: Sequence[Detection]) -> None:
    """Leaves nine mean colours of each box. A Gaussian blur could be partly undone."""
    for found in detections:
        area = pixels_of(found.box, picture.size, _BLUR_MARGIN)
        patch = picture.crop(area)
        means = patch.resize((_BLUR_CELLS, _BLUR_CELLS), Image.Resampling.BOX)
        picture.paste(means.resize(patch.size, Image.Resampling.BICUBIC), area)


def pixels_of(box: Box, size: tuple[int, int], margin: float = 0) -> tuple[int, int, int, int]:
    """Every pixel of the picture that the box touches, and at least one."""

    def span(start: float, end: float, side: int) -> tuple[int, int]:
        extra = margin * (end - start)
        first = min(max(math.floor(start - extra), 0), side - 1)
        return first, min(max(math.ceil(end + extra), first + 1), side)

    (left, right), (top, bottom) = span(box.x1, box.x2, size[0]), span(box.y1, box.y2, size[1])
    return left, top, right, bottom

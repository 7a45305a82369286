"""Drawing detections on a picture, and blurring them away."""

import colorsys
import math
from collections.abc import Sequence
from functools import cache
from typing import Any

from PIL import Image, ImageDraw, ImageFont

from ssdserve.results import Box, Detection

_GOLDEN = 0.618034  # steps of this much keep neighbouring classes' hues far apart
_BLUR_CELLS = 3  # a side
_BLUR_MARGIN = 0.15  # of each side: a face's box leaves out hair and ears


def draw_boxes(picture: Image.Image, detections: Sequence[Detection]) -> None:
    size = max(11, round(max(picture.size) / 40))
    line, font, pen = max(2, size // 6), _font(size), ImageDraw.Draw(picture)
    for found in reversed(detections):  # the best ends on top
        red, green, blue = colorsys.hsv_to_rgb(found.class_id * _GOLDEN % 1, 0.65, 1)
        colour = (round(255 * red), round(255 * green), round(255 * blue))
        x1, y1, x2, y2 = found.box
        pen.rectangle((x1, y1, max(x1, x2 - 1), max(y1, y2 - 1)), outline=colour, width=line)
        text = " ".join([*found.label.split(), f"{found.score:.2f}"])
        width, height = pen.textlength(text, font) + 2 * line, size + 2 * line
        left = max(0, min(x1, picture.width - width))
        top = y1 - height if y1 >= height else y1
        pen.rectangle((left, top, left + width, top + height), fill=colour)
        pen.text((left + line, top + line // 2), text, fill="black", font=font)
        radius = max(2.0, min(1.5 * line, (x2 - x1) / 25))
        for point in found.keypoints:
            pen.circle(point, radius, fill=colour, outline="black")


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


@cache
def _font(size: int) -> Any:
    return ImageFont.load_default(size)

"""Drawing detections on a picture."""

import colorsys
from collections.abc import Sequence
from functools import lru_cache
from itertools import zip_longest
from typing import Any

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from ssdserve.drawing.labels import LabelPlaces
from ssdserve.results import Box, Detection

_GOLDEN = 0.618034  # steps of this much keep the hues of neighbouring numbers far apart
_SMALLEST_TEXT = 11  # pixels


def draw_boxes(
    picture: Image.Image, detections: Sequence[Detection], track_ids: Sequence[int | None] = ()
) -> None:
    """Draws in place. A box has its track's colour if it has a track, and otherwise its class's.

    `detections` are best first. Where labels do not all fit, the better boxes get theirs, in
    smaller letters or without the score if need be, and the rest go without.
    """
    largest = max(_SMALLEST_TEXT, round(max(picture.size) / 40))
    boxes = np.array([found.box for found in detections]).reshape(-1, 4).round()
    places, pen = LabelPlaces(boxes, picture.size), ImageDraw.Draw(picture)
    colours = []
    for index, (found, track) in enumerate(zip_longest(detections, track_ids)):
        colours.append(colour := _colour(track or found.class_id))
        name = [" ".join(found.label.split()), *([f"#{track}"] if track else [])]
        sizes = _text_sizes(largest, found.box)
        texts = [([*name, f"{found.score:.2f}"], size) for size in sizes] + [(name, sizes[-1])]
        extents = [_extent(*text) for text in texts]
        if place := places.take(index, extents):
            choice, x, y = place
            (words, size), (width, height) = texts[choice], extents[choice]
            pen.rectangle((x, y, x + width - 1, y + height - 1), fill=colour)
            for word in words:
                pen.bitmap((x := x + size // 4, y), _letters(word, size), fill="black")
                x += _letters(word, size).width
    # Outlines go over the labels, and the best box's on top.
    for found, (x1, y1, x2, y2), colour in reversed(
        list(zip(detections, boxes.tolist(), colours, strict=True))
    ):
        line = max(1, min(max(2, largest // 6), round(min(x2 - x1, y2 - y1) / 10)))
        pen.rectangle((x1, y1, max(x1, x2 - 1), max(y1, y2 - 1)), outline=colour, width=line)
        radius = min(1.5 * line, (x2 - x1) / 25)
        for point in found.keypoints:
            pen.circle(point, radius, fill=colour, outline="black" if radius >= 2 else colour)


def _colour(number: int) -> tuple[int, ...]:
    return tuple(round(255 * part) for part in colorsys.hsv_to_rgb(number * _GOLDEN % 1, 0.65, 1))


def _text_sizes(largest: int, box: Box) -> list[int]:
    """Two that suit the box, from a short series, so that rendered words can be used again."""
    size, most = largest, max(box.x2 - box.x1, box.y2 - box.y1) / 4
    while size > max(most, _SMALLEST_TEXT):
        size = size * 2 // 3
    return [max(_SMALLEST_TEXT, each) for each in (size, size * 2 // 3)]


def _extent(words: Sequence[str], size: int) -> tuple[int, int]:
    width = sum(_letters(word, size).width + size // 4 for word in words) + size // 4
    return width, _letters(words[0], size).height


@lru_cache(maxsize=2048)
def _letters(word: str, size: int) -> Image.Image:
    """The word as a mask. Rendering it takes longer than all the rest of a box."""
    font = font_of(size)
    mask = Image.new("L", (round(font.getlength(word)), sum(font.getmetrics())))
    ImageDraw.Draw(mask).text((0, 0), word, fill=255, font=font)
    return mask


@lru_cache(maxsize=64)
def font_of(size: int) -> Any:
    return ImageFont.load_default(size)

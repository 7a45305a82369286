"""Draws a camera's zones, and its lines with their counts so far."""

from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from PIL import Image, ImageDraw

from ssdserve.drawing.boxes import font_of
from ssdserve.options import Options
from ssdserve.video.cameras import Line
from ssdserve.video.events import Event


class Overlay:
    def __init__(self, options: Options, lines: Sequence[Line]) -> None:
        ignored = [("", polygon) for polygon in options.ignore or ()]
        self._polygons, self._lines = [*ignored, *(options.zones or ())], lines
        self._crossings: Counter[tuple[str | None, str | None]] = Counter()

    def count(self, events: Iterable[Event]) -> None:
        self._crossings.update((event.line, event.direction) for event in events if event.line)

    def draw(self, picture: Image.Image) -> None:
        pen, size = ImageDraw.Draw(picture, "RGBA"), max(11, round(max(picture.size) / 40))
        scale, width = np.subtract(picture.size, 1), max(2, size // 8)
        for name, polygon in self._polygons:
            corners = np.multiply(polygon, scale)
            pen.polygon(corners.tolist(), fill=(255, 255, 255, 40) if name else (0, 0, 0, 110))
            pen.line([*corners.tolist(), corners[0].tolist()], "white" if name else "black", width)
            _write(pen, picture, corners.mean(axis=0), name, "white", size)
        for name, *ends in self._lines:
            start, end = np.reshape(ends, (2, 2)) * scale
            middle, along = (start + end) / 2, (end - start) * size / np.hypot(*(end - start))
            inward = np.array([-along[1], along[0]])
            pen.line([start.tolist(), end.tolist()], "yellow", width)
            arrow = middle - along / 2, middle + inward, middle + along / 2
            pen.polygon([corner.tolist() for corner in arrow], "yellow")
            ins, outs = self._crossings[name, "in"], self._crossings[name, "out"]
            _write(pen, picture, start, f"{name}: {ins} in, {outs} out", "yellow", size)


def _write(
    pen: ImageDraw.ImageDraw, picture: Image.Image, at: Any, text: str, colour: str, size: int
) -> None:
    """Centred on `at`, as far as the picture's edges allow."""
    text, font = " ".join(text.split()), font_of(size)
    half = np.array([font.getlength(text) / 2 + 2, size * 0.7])
    x, y = np.clip(at, half, picture.size - half)
    pen.text((x, y), text, colour, font, "mm", stroke_width=1, stroke_fill="black")

"""Pictures with their boxes drawn."""

import colorsys
import errno
import os
from collections.abc import Sequence
from functools import cache, cached_property
from itertools import count
from pathlib import Path
from typing import Any

from PIL import Image, ImageDraw, ImageFont, ImageOps

from ssdserve.errors import SetupError
from ssdserve.limits import Limits
from ssdserve.preprocess.pillow.decode import decode_on_host
from ssdserve.results import Detection, Result

_MARK = b"drawn by ssdserve"  # a JPEG comment, by which a later run knows what it may replace
_ORIENTATION = 0x0112
_GOLDEN = 0.618034  # steps of this much keep neighbouring classes' hues far apart
_JPEG_SIDE = 65500


class Gallery:
    """A folder of drawn copies, laid out as the photos are below the folder they share.

    It replaces only pictures that an earlier run drew and that this one does not read.
    """

    def __init__(self, folder: Path, photos: Sequence[str], limits: Limits) -> None:
        self._folder = folder
        self._photos = photos
        self._limits = limits
        parents = {os.path.dirname(photo) for photo in photos}  # noqa: PTH120
        self._root = os.path.commonpath([_absolute(parent) for parent in parents])
        self._taken: set[str] = set()

    def add(self, result: Result) -> Path:
        """Draws on the photo whose path is the result's id."""
        picture = _upright(Path(result.id).read_bytes(), self._limits)
        draw_boxes(picture, result.detections)
        picture.thumbnail((_JPEG_SIDE, _JPEG_SIDE))
        try:
            path = self._free_path(self._folder / _absolute(result.id).relative_to(self._root))
            path.parent.mkdir(parents=True, exist_ok=True)
            picture.save(path, "JPEG", quality=90, comment=_MARK)
        except OSError as error:
            if error.errno == errno.ENAMETOOLONG:
                raise  # only this photo's trouble
            raise SetupError(f"cannot write a picture in {self._folder}: {error}") from error
        return path

    def _free_path(self, wanted: Path) -> Path:
        names = (f"{wanted.stem}{f'-{n}' if n > 1 else ''}.jpg" for n in count(1))
        path = next(filter(self._is_free, map(wanted.with_name, names)))
        self._taken.add(str(path).casefold())
        return path

    def _is_free(self, path: Path) -> bool:
        if str(path).casefold() in self._taken or path.is_symlink():
            return False
        if not path.exists():
            return True
        if not path.is_file():
            return False
        with path.open("rb") as file:
            return _MARK in file.read(128) and _identity(path) not in self._inputs

    @cached_property
    def _inputs(self) -> set[tuple[int, int]]:
        return {_identity(Path(photo)) for photo in filter(os.path.isfile, self._photos)}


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


def _upright(data: bytes, limits: Limits) -> Image.Image:
    """By the server's own decoder, so that boxes and pixels agree on broken EXIF too."""
    decoded = decode_on_host(data, limits, allow_partial=True)
    picture = Image.fromarray(decoded.pixels)
    picture.getexif()[_ORIENTATION] = decoded.orientation
    return ImageOps.exif_transpose(picture)


@cache
def _font(size: int) -> Any:
    return ImageFont.load_default(size)


def _absolute(path: str) -> Path:
    # Links are not followed, so the gallery's layout is the one that the user sees.
    return Path(os.path.abspath(path))  # noqa: PTH100


def _identity(path: Path) -> tuple[int, int]:
    status = path.stat()
    return status.st_dev, status.st_ino

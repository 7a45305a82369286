"""The drawings, crops and redacted copies of photos."""

import errno
import io
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from itertools import takewhile
from pathlib import Path
from urllib.parse import unquote

from PIL import Image
from xxhash import xxh3_64

from ssdserve.calls.pillow_pixels import turned
from ssdserve.drawing.blurring import blur_boxes, pixels_of
from ssdserve.drawing.boxes import draw_boxes
from ssdserve.errors import DetectError, ErrorCode, SetupError
from ssdserve.limits import Limits
from ssdserve.preprocess.pillow.decode import decode_on_host
from ssdserve.results import Result, ResultBatch
from ssdserve.scripts.archive.formats.archive import Content
from ssdserve.scripts.output import signed_pictures
from ssdserve.scripts.output.signed_pictures import Kind
from ssdserve.scripts.output.terminal import note
from ssdserve.scripts.sources.names import (
    STDIN,
    is_archive,
    is_http,
    is_photo,
    is_url,
    split_member,
)
from ssdserve.scripts.sources.urls import public_name
from ssdserve.system.cpu_limit import cpu_limit

_JPEG_SIDE = 65500
_MOST_THREADS = 16
_ONE_PHOTOS_TROUBLE = (errno.ENAMETOOLONG, errno.ENOTDIR, errno.EEXIST, errno.EINVAL, errno.EILSEQ)

Picture = tuple[bytes, Kind, str, Path]  # as `signed_pictures.save` takes it
Made = tuple[str, list[Picture] | DetectError]  # of the photo with this id


class Pictures:
    """Lays each folder out as the photos are, below the folder that their sources share."""

    def __init__(
        self, folders: Mapping[Kind, Path], sources: Sequence[str], limits: Limits
    ) -> None:
        self._folders = folders
        self._limits = limits
        self._root = _shared([_folder_of(source) for source in sources])
        # Each group has a thread, which holds one decoded photo at a time.
        self.groups_ahead = min(cpu_limit(), _MOST_THREADS) + 1
        self.group_photos = 2 if "redacted" in folders else 8
        for folder in folders.values():
            folder.mkdir(parents=True, exist_ok=True)

    def make(self, contents: Sequence[Content], batch: ResultBatch) -> list[Made]:
        """For any thread to call. A photo that failed gets none."""
        made: list[Made] = []
        for content, result in zip(contents, batch, strict=True):
            if not isinstance(content, DetectError) and result.error is None:
                try:
                    made.append((result.id, list(self._of_one(content, result))))
                except DetectError as error:
                    made.append((result.id, error))
        return made

    def save(self, made: Sequence[Made]) -> int:
        """Called in the photos' order, so that photos of one name get the same numbers in every
        run. Gives how many photos have been left without their pictures."""
        failures = 0
        for id, pictures in made:
            try:
                if isinstance(pictures, DetectError):
                    raise pictures
                for picture in pictures:
                    signed_pictures.save(*picture)
            except (DetectError, OSError) as error:
                if isinstance(error, OSError) and error.errno not in _ONE_PHOTOS_TROUBLE:
                    raise SetupError(f"cannot save a picture of {id}: {error}") from error
                note(f"cannot save a picture of {id}: {error}")
                failures += 1
        return failures

    def _of_one(self, content: bytes | memoryview, result: Result) -> Iterator[Picture]:
        """From the very bytes that were detected in."""
        found = result.detections
        if not found and self._folders.keys() == {"cropped"}:
            return
        if "redacted" in self._folders and len(found) >= self._limits.max_detections:
            cause = f"it has more to hide than the limit of {len(found):,} boxes"
            raise DetectError(ErrorCode.TOO_LARGE, f"{cause}; raise --min-score, or cut it up")
        parts = _parts(result.id)
        place = Path(*parts[len(_shared([self._root, parts[:-1]])) :])
        digest = xxh3_64(content)
        digest.update(os.fsencode(place))
        origin = digest.hexdigest()
        upright = _upright(bytes(content), self._limits)
        for kind, folder in self._folders.items():
            if kind == "cropped":
                for index, each in enumerate(found):
                    crop = upright.crop(pixels_of(each.box, upright.size))
                    path = folder / _file_name(each.label) / place
                    yield _jpeg(crop), kind, origin, path.with_name(f"{place.stem}_{index}.jpg")
            else:
                picture = upright.copy() if len(self._folders) > 1 else upright
                (draw_boxes if kind == "drawn" else blur_boxes)(picture, found)
                yield _jpeg(picture), kind, origin, folder / place


def _upright(data: bytes, limits: Limits) -> Image.Image:
    """By the server's own decoder, so that boxes and pixels agree on broken EXIF too."""
    decoded = decode_on_host(data, limits, allow_partial=True)
    return turned(Image.fromarray(decoded.pixels), decoded.orientation)


def _jpeg(picture: Image.Image) -> bytes:
    """Pixels alone: no metadata of the photo ever reaches `picture`."""
    picture.thumbnail((_JPEG_SIDE, _JPEG_SIDE))
    picture.save(file := io.BytesIO(), "JPEG", quality=90)
    return file.getvalue()


def _parts(id: str) -> list[str]:
    """Folders and a file name, none of which leads upwards. Links are not followed."""
    outer, member = split_member(id)
    if is_http(outer):
        path, _, query = outer.partition("://")[2].partition("?")
        parts = unquote(path).split("/")
        if query and not (is_photo(outer) or is_archive(outer)):  # photo.php?id=7
            parts.append(xxh3_64(os.fsencode(query)).hexdigest())
    elif is_url(outer):
        parts = outer.partition("://")[2].split("/")
    else:
        parts = list(Path(os.path.abspath(outer)).parts[1:])  # noqa: PTH100
    return [_file_name(part) for part in (*parts, *member.split("/")) if part not in ("", ".")]


def _folder_of(source: str) -> list[str]:
    if source == STDIN:
        return _parts(".")
    is_folder = os.path.isdir(source)  # noqa: PTH112
    if is_url(source) and not is_http(source):
        is_folder = not (is_photo(source) or is_archive(source) or "*" in source)
    return _parts(public_name(source))[: None if is_folder else -1]


def _shared(paths: list[list[str]]) -> list[str]:
    levels = takewhile(lambda names: len(set(names)) == 1, zip(*paths, strict=False))
    return [names[0] for names in levels]


def _file_name(text: str) -> str:
    return re.sub(r"[/\\:\0]|^\.{0,2}\Z", "_", text)

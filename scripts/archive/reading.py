"""From names to photos: opens archives, and fetches ahead what a Detector cannot read itself."""

import lzma
import re
import zipfile
import zlib
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import NamedTuple, cast

from ssdserve.calls.sources import content_of
from ssdserve.errors import DetectError, ErrorCode
from ssdserve.scripts.archive import block_file, remote, tar
from ssdserve.scripts.archive.block_file import BlockFile
from ssdserve.scripts.data.names import (
    MEMBER,
    PHOTO_SUFFIXES,
    is_archive,
    is_photo,
    is_url,
    is_video,
    is_zip,
    reason_to_leave_out,
    without_password,
)
from ssdserve.scripts.data.photos import LeftOut
from ssdserve.scripts.output.terminal import plain

Content = str | bytes | memoryview | DetectError  # a path, the file, or why there is none
Photo = tuple[str, Content]  # with its id

_DAMAGE = (OSError, ValueError, EOFError, zlib.error, lzma.LZMAError, zipfile.BadZipFile)
# MP4 and QuickTime but for the brands of photos, Matroska, AVI, and a camera's multipart reply
_VIDEO = re.compile(
    rb".{4}ftyp(?!avi|he|m[is]f1|crx)|\x1a\x45\xdf\xa3|RIFF.{4}AVI "
    rb"|\s*--[^\n]*\n(?:[^\n]+\n){0,8}(?i:content-type: *image/jpeg)",
    re.DOTALL,
)
_NEXT_FRAME = re.compile(rb"\xff\xd9[\0\r\n\xff]{0,16}\xff\xd8\xff")


class ArchiveEnd(NamedTuple):
    """Its photos are those from `start` to `end` of all that the reader gave."""

    id: str
    start: int
    end: int


class Reader:
    """`is_wanted` is asked once about each row's id, and about `ARCHIVE::` before that is opened.
    With `load`, a file on disk is read here too, and not left as a path."""

    def __init__(
        self,
        left_out: LeftOut,
        max_bytes: int,
        load: bool = False,
        is_wanted: Callable[[str], bool] = lambda _: True,
    ) -> None:
        self.ended: deque[ArchiveEnd] = deque()
        self._left_out = left_out
        self._max_bytes = max_bytes
        self._load = load
        self._is_wanted = is_wanted
        self._threads = ThreadPoolExecutor(remote.THREADS, "ssdserve-read")
        self._given = self._members = self._photos_skipped = 0
        self._archives_read = self._archives_skipped = 0
        self._file: BlockFile | None = None

    def photos(self, names: Iterable[str]) -> Iterator[Photo]:
        """In the order of the names."""
        ahead: deque[tuple[str, Future[Content]]] = deque()
        for name in names:
            on_disk = "://" not in name and name.lower().endswith(PHOTO_SUFFIXES)
            id = name if on_disk else without_password(name)
            archive = not on_disk and is_archive(name)
            if not self._is_wanted(id + MEMBER if archive else id):
                self._archives_skipped += archive
                self._photos_skipped += not archive
                continue
            fetched = not archive and (self._load or not on_disk)
            while len(ahead) > (2 * remote.THREADS if fetched else 0):
                yield ahead[0][0], ahead.popleft()[1].result()
            if archive:
                yield from self._archive(name, id)
                continue
            self._given += 1
            if fetched:
                ahead.append((id, self._threads.submit(self._fetch, name)))
            else:
                yield id, name
        while ahead:
            yield ahead[0][0], ahead.popleft()[1].result()

    def expected(self, photos: int, archives: int) -> int | None:
        """How many it will give from that many names. Archives are taken to be alike."""
        file = self._file
        read = self._archives_read + (file.position / max(file.size, 1) if file else 0)
        if (archives := archives - self._archives_skipped) and not read:
            return None
        members = round(self._members * archives / read) if archives else 0
        return photos + members - self._photos_skipped

    def close(self) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)

    def _fetch(self, name: str) -> Content:
        if is_video(name):
            return remote.video_error()
        if is_url(name):
            try:
                data = remote.read(name, 0, self._max_bytes + 1)
            except DetectError as error:
                return error
        else:
            try:
                data = cast(bytes, content_of(name, self._max_bytes))
            except DetectError as error:
                return error
        return remote.video_error() if not is_photo(name) and _holds_video(data) else data

    def _archive(self, name: str, id: str) -> Iterator[Photo]:
        """A damaged archive gives the photos before the damage, and then itself as a failure."""
        start = self._given
        try:
            with block_file.opened(name, self._threads) as self._file:
                for photo in (self._zip if is_zip(name) else self._tar)(self._file, id + MEMBER):
                    self._given += 1
                    yield photo
        except (DetectError, NotImplementedError, *_DAMAGE) as error:
            if self._is_wanted(id):
                self._given += 1
                yield id, error if isinstance(error, DetectError) else _unreadable("archive", error)
        self._file = None
        self._archives_read += 1
        self.ended.append(ArchiveEnd(id + MEMBER, start, self._given))

    def _tar(self, file: BlockFile, prefix: str) -> Iterator[Photo]:
        view = tar.content_of(file)
        for name, start, size in tar.members(file, view):
            if size is None:
                self._left_out.add("links or sparse files in archives", prefix + name)
            elif id := self._wanted_id(prefix, name):
                if size > self._max_bytes:
                    yield id, self._too_large()
                elif len(data := view(start, size)) < size:
                    yield id, _unreadable("member", "the archive is cut short")
                else:
                    yield id, data

    def _zip(self, file: BlockFile, prefix: str) -> Iterator[Photo]:
        with zipfile.ZipFile(file) as archive:
            for member in sorted(archive.infolist(), key=lambda each: each.header_offset):
                if not member.is_dir() and (id := self._wanted_id(prefix, member.filename)):
                    yield id, self._unzipped(archive, member)

    def _unzipped(self, archive: zipfile.ZipFile, member: zipfile.ZipInfo) -> Content:
        if member.file_size > self._max_bytes:
            return self._too_large()
        if member.flag_bits & 1:
            return _unreadable("member", "it is encrypted")
        try:
            with archive.open(member) as file:
                return file.read(member.file_size + 1)
        except (NotImplementedError, *_DAMAGE) as error:
            return _unreadable("member", error)

    def _wanted_id(self, prefix: str, name: str) -> str | None:
        id = prefix + name
        if reason := reason_to_leave_out(name):
            self._left_out.add(reason, id)
            return None
        self._members += 1
        if self._is_wanted(id):
            return id
        self._photos_skipped += 1
        return None

    def _too_large(self) -> DetectError:
        message = f"the image is larger than the limit of {self._max_bytes:,} bytes"
        return DetectError(ErrorCode.TOO_LARGE, message)


def _unreadable(what: str, cause: object) -> DetectError:
    cause = getattr(cause, "strerror", None) or cause
    return DetectError(ErrorCode.UNREADABLE_FILE, plain(f"cannot read the {what}: {cause}"))


def _holds_video(data: bytes) -> bool:
    """Motion-JPEG is JPEGs end to end. So is a phone's photo with a gain or depth map, but that
    announces them in its metadata."""
    if not data.startswith(b"\xff\xd8"):
        return _VIDEO.match(data[:1024]) is not None
    second = _NEXT_FRAME.search(data)
    return bool(second) and not re.search(rb"MPF\0|ns\.adobe\.com/xap", data[: 1 << 18])

"""From names to groups of photos: opens archives, and fetches what a detector cannot read."""

import os
import re
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import Future
from contextlib import closing
from functools import partial
from itertools import groupby, islice
from typing import NamedTuple

from ssdserve.calls.batching import in_order
from ssdserve.calls.sources import content_of, size_of
from ssdserve.errors import DetectError, ErrorCode
from ssdserve.scripts.archive import remote
from ssdserve.scripts.archive.formats import stored_file
from ssdserve.scripts.archive.formats.archive import Archive, Content, unreadable
from ssdserve.scripts.archive.formats.members import Member
from ssdserve.scripts.data.photos import LeftOut
from ssdserve.scripts.sources.names import (
    MEMBER,
    PHOTO_SUFFIXES,
    is_archive,
    is_photo,
    is_url,
    is_video,
    is_zip,
    reason_to_leave_out,
)
from ssdserve.scripts.sources.urls import public_name
from ssdserve.system.threads import DaemonThreads

_ARCHIVES_AHEAD = 3
_GROUP_SECONDS = 0.2  # a slow site's photos are still shown and saved as they come
# MP4 and QuickTime but for the brands of photos, Matroska, AVI, and a camera's multipart reply
_VIDEO = re.compile(
    rb".{4}ftyp(?!avi|he|m[is]f1|crx)|\x1a\x45\xdf\xa3|RIFF.{4}AVI "
    rb"|\s*--[^\n]*\n(?:[^\n]+\n){0,8}(?i:content-type: *image/jpeg)",
    re.DOTALL,
)
_NEXT_FRAME = re.compile(rb"\xff\xd9[\0\r\n\xff]{0,16}\xff\xd8\xff")


class ReadArchive(NamedTuple):
    """What a later run needs in order to pass over an archive."""

    id: str
    stamp: str  # it is passed over only while this stays the same
    left_out: dict[str, tuple[int, str]]


class Group(NamedTuple):
    """Photos that are read and detected in together."""

    ids: list[str]
    read: Callable[[], list[Content]]  # for any thread to call
    size: int = 0  # the bytes that reading takes, at most
    ends: ReadArchive | None = None  # the archive whose photos have now all been given


class Reader:
    """`is_wanted` is asked once about each row's id, and about `ARCHIVE::` before that is opened.
    With `load`, a file on disk is read here too, and not left as a path."""

    def __init__(
        self,
        left_out: LeftOut,
        max_bytes: int,
        group_photos: int,
        load: bool = False,
        is_wanted: Callable[[str], bool] = lambda _: True,
        finished: Mapping[str, ReadArchive] = {},
    ) -> None:
        self._left_out = left_out
        self._max_bytes = max_bytes
        self._group_photos = group_photos
        self._load = load
        self._is_wanted = is_wanted
        self._finished = finished
        self._threads = DaemonThreads(remote.THREADS, "ssdserve-read")
        self._members = self._photos_skipped = self._archives_read = self._archives_skipped = 0

    def groups(self, names: Iterable[str]) -> Iterator[Group]:
        """In the order of the names."""
        with closing(self._threads):
            for read, run in groupby(names, self._way_to_read):
                yield from read(run)

    def expected(self, photos: int, archives: int) -> int | None:
        """How many it will give from that many names. Archives are taken to be alike."""
        if (archives := archives - self._archives_skipped) and not self._archives_read:
            return None
        members = round(self._members * archives / self._archives_read) if archives else 0
        return photos + members - self._photos_skipped

    def _way_to_read(self, name: str) -> Callable[[Iterator[str]], Iterator[Group]]:
        if not self._load and "://" not in name and name.lower().endswith(PHOTO_SUFFIXES):
            return self._paths
        return self._archives if is_archive(name) else self._fetched

    def _is_wanted_photo(self, id: str) -> bool:
        self._photos_skipped += not (wanted := self._is_wanted(id))
        return wanted

    def _paths(self, names: Iterator[str]) -> Iterator[Group]:
        names = filter(self._is_wanted_photo, names)
        while paths := list(islice(names, self._group_photos)):
            yield _at_hand(paths, list(paths))

    def _fetched(self, names: Iterator[str]) -> Iterator[Group]:
        """Many at once, but for large files, which would fill the memory."""
        wanted = (name for name in names if self._is_wanted_photo(public_name(name)))
        most = min(stored_file.BLOCK_BYTES, self._max_bytes)

        def start(name: str) -> Future[Content]:
            # A pipe can be read only once.
            again = is_url(name) or os.path.isfile(name)  # noqa: PTH113
            return self._threads.submit(partial(_fetch, name, most if again else self._max_bytes))

        ids: list[str] = []
        contents: list[Content] = []
        size, due = 0, 0.0
        for name, fetching in in_order(wanted, start, 2 * remote.THREADS):
            content = fetching.result()
            if isinstance(content, DetectError) and content.code == ErrorCode.TOO_LARGE:
                content = _fetch(name, self._max_bytes)
            ids.append(public_name(name))
            contents.append(content)
            size += size_of(content)
            if size >= most or len(ids) == self._group_photos or time.monotonic() > due:
                yield _at_hand(ids, contents, size)
                ids, contents, size, due = [], [], 0, time.monotonic() + _GROUP_SECONDS
        if ids:
            yield _at_hand(ids, contents, size)

    def _archives(self, names: Iterator[str]) -> Iterator[Group]:
        """A damaged archive gives the photos before the damage, and then itself as a failure."""
        wanted = (name for name in names if self._is_wanted(public_name(name) + MEMBER))
        for name, opening in in_order(wanted, self._start_opening, _ARCHIVES_AHEAD):
            id, left_out = public_name(name), LeftOut()
            stamp, archive = opening.result()
            if archive is None:
                self._archives_skipped += 1
                self._left_out.include(self._finished[id].left_out)
                continue
            self._archives_read += 1
            if isinstance(archive, Archive):
                yield from self._in_archive(archive, id + MEMBER, left_out)
            self._left_out.include(left_out.reasons)
            error = archive.error if isinstance(archive, Archive) else archive
            last = _at_hand([id], [error]) if error and self._is_wanted(id) else _at_hand([], [])
            yield last._replace(ends=ReadArchive(id, stamp, left_out.reasons))

    def _start_opening(self, name: str) -> Future[tuple[str, Archive | DetectError | None]]:
        return self._threads.submit(partial(self._open, name))

    def _open(self, name: str) -> tuple[str, Archive | DetectError | None]:
        """Its stamp, and None if it has not changed since it was finished."""
        try:
            size, stamp = stored_file.facts_of(name)
            if stamp and (known := self._finished.get(public_name(name))) and known.stamp == stamp:
                return stamp, None
            return stamp, Archive(stored_file.opened(name, size, self._threads), is_zip(name))
        except Exception as error:  # a damaged list of members raises errors of many types
            return "", unreadable("archive", error)

    def _in_archive(self, archive: Archive, prefix: str, left_out: LeftOut) -> Iterator[Group]:
        readable, failed = [], {}
        for member in archive.members:
            id = prefix + member.name
            if reason := reason_to_leave_out(member.name) or (
                member.is_link and "links in archives"
            ):
                left_out.add(reason, id)
                continue
            self._members += 1
            if not self._is_wanted_photo(id):
                continue
            if member.size > self._max_bytes:
                failed[id] = _too_large(self._max_bytes)
            elif member.fault:
                failed[id] = unreadable("member", member.fault)
            else:
                readable.append(member)
        for members, size in _neighbours(readable, self._group_photos):
            ids, read = [prefix + each.name for each in members], partial(archive.read, members)
            yield _at_hand(ids, read(), size) if archive.is_sequential else Group(ids, read, size)
        if failed:
            yield _at_hand(list(failed), list(failed.values()))


def _at_hand(ids: list[str], contents: list[Content], size: int = 0) -> Group:
    return Group(ids, lambda: contents, size)


def _neighbours(members: list[Member], most: int) -> Iterator[tuple[list[Member], int]]:
    """Runs that fit in a block, packed and unpacked, each with the larger of those two sizes."""
    run: list[Member] = []
    size = 0
    for member in members:
        is_full = run and (
            len(run) >= most
            or max(member.end - run[0].start, size + member.size) > stored_file.BLOCK_BYTES
        )
        # Hard links stay with their file, since a compressed tar is slow to read backwards.
        if is_full and (member.start != run[-1].start or member.unpack):
            yield run, max(run[-1].end - run[0].start, size)
            run, size = [], 0
        run.append(member)
        size += member.size
    if run:
        yield run, max(run[-1].end - run[0].start, size)


def _fetch(name: str, max_bytes: int) -> Content:
    if is_video(name):
        return remote.video_error()
    try:
        if is_url(name):
            data = remote.read(name, 0, max_bytes + 1)
        else:
            data = bytes(content_of(name, max_bytes))  # type: ignore[arg-type]
    except DetectError as error:
        return error
    if not is_photo(name) and _holds_video(data):
        return remote.video_error()
    return _too_large(max_bytes) if len(data) > max_bytes else data


def _too_large(max_bytes: int) -> DetectError:
    message = f"the image is larger than the limit of {max_bytes:,} bytes"
    return DetectError(ErrorCode.TOO_LARGE, message)


def _holds_video(data: bytes) -> bool:
    """Motion-JPEG is JPEGs end to end. So is a phone's photo with a gain or depth map, but that
    announces them in its metadata."""
    if not data.startswith(b"\xff\xd8"):
        return _VIDEO.match(data[:1024]) is not None
    second = _NEXT_FRAME.search(data)
    return bool(second) and not re.search(rb"MPF\0|ns\.adobe\.com/xap", data[: 1 << 18])

"""Reads the photos that a list of names stands for, in groups of bounded size."""

import os
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import Future
from contextlib import closing
from functools import partial
from itertools import groupby, islice, starmap
from typing import Any, NamedTuple

from ssdserve.calls.batching import in_order
from ssdserve.calls.sources import size_of
from ssdserve.errors import DetectError, ErrorCode
from ssdserve.limits import MIB
from ssdserve.native.read_files import read_files
from ssdserve.scripts.archive import remote
from ssdserve.scripts.archive.formats import stored_file
from ssdserve.scripts.archive.formats.archive import Archive, Content, unreadable
from ssdserve.scripts.archive.formats.members import ArchiveMember
from ssdserve.scripts.archive.one_photo import fetch, too_large
from ssdserve.scripts.data.photos import LeftOut
from ssdserve.scripts.sources.names import (
    MEMBER,
    PHOTO_SUFFIXES,
    is_archive,
    is_url,
    is_zip,
    reason_to_leave_out,
)
from ssdserve.scripts.sources.urls import public_name
from ssdserve.system.threads import DaemonThreads

_ARCHIVES_AHEAD = 6  # listing so many tars at once keeps up with a GPU
_BLOCKS_AHEAD = 4
_SMALL_BYTES = 16 * MIB
_GROUP_SECONDS = 0.2  # a slow site's photos are still shown and saved as they come


class ReadArchive(NamedTuple):
    """What a later run needs in order to pass over an archive."""

    id: str
    stamp: str  # it is passed over only while this stays the same
    left_out: dict[str, tuple[int, str]]


class PhotoGroup(NamedTuple):
    """Photos that are read and detected in together."""

    ids: list[str]
    read: Callable[[], list[Content]]  # for any thread to call, once
    size: int = 0  # the bytes that reading takes, at most
    ends: ReadArchive | None = None  # the archive whose photos have now all been given


class PhotoReader:
    """`is_wanted` is asked once about each row's id, and about `ARCHIVE::` before that is opened.
    An archive in `finished` is passed over unless it has changed."""

    def __init__(
        self,
        left_out: LeftOut,
        max_bytes: int,
        group_photos: int,
        is_wanted: Callable[[str], bool] = lambda _: True,
        finished: Mapping[str, ReadArchive] = {},
    ) -> None:
        self._left_out = left_out
        self._max_bytes = max_bytes
        self._group_photos = self._files_a_block = group_photos
        self._is_wanted = is_wanted
        self._finished = finished
        self._threads = DaemonThreads(remote.THREADS, "ssdserve-read")
        self._members = self._photos_skipped = self._archives_read = self._archives_skipped = 0

    def groups(self, names: Iterable[str]) -> Iterator[PhotoGroup]:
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

    def _way_to_read(self, name: str) -> Callable[[Iterator[str]], Iterator[PhotoGroup]]:
        if "://" not in name and name.lower().endswith(PHOTO_SUFFIXES):
            return self._files
        return self._archives if is_archive(name) else self._others

    def _is_wanted_photo(self, id: str) -> bool:
        self._photos_skipped += not (wanted := self._is_wanted(id))
        return wanted

    def _files(self, names: Iterator[str]) -> Iterator[PhotoGroup]:
        return self._in_blocks(filter(self._is_wanted_photo, names))

    def _in_blocks(self, names: Iterator[str]) -> Iterator[PhotoGroup]:
        """Sizes are known only once files are read, so each read stops when its block is full."""

        def start(paths: list[str]) -> Future[list[memoryview | None]]:
            block = stored_file.memory(stored_file.BLOCK_BYTES)
            return self._threads.submit(partial(read_files, paths, block, self._max_bytes))

        chunks = iter(lambda: list(islice(names, self._files_a_block)), [])
        for paths, reading in in_order(chunks, start, _BLOCKS_AHEAD):
            files: list[Any] = reading.result()
            if all(files):
                size = sum(map(len, files))
                likely_to_fit = len(files) * stored_file.BLOCK_BYTES * 7 // (8 * size)
                self._files_a_block = min(max(likely_to_fit, 1), self._group_photos)
                yield _at_hand(paths[: len(files)], files, size)
            else:
                pairs = zip(paths, files, strict=False)
                yield from self._grouped((p, f or fetch(p, self._max_bytes)) for p, f in pairs)
            if rest := paths[len(files) :]:
                yield from self._in_blocks(iter(rest))

    def _others(self, names: Iterator[str]) -> Iterator[PhotoGroup]:
        """URLs, and files without a photo's suffix. Many are fetched at once, but large ones one
        at a time, since they would fill the memory."""
        wanted = (name for name in names if self._is_wanted_photo(public_name(name)))
        small = min(_SMALL_BYTES, self._max_bytes)

        def start(name: str) -> Future[Content]:
            # A pipe can be read only once.
            again = is_url(name) or os.path.isfile(name)  # noqa: PTH113
            return self._threads.submit(partial(fetch, name, small if again else self._max_bytes))

        def whole(name: str, fetching: Future[Content]) -> tuple[str, Content]:
            content = fetching.result()
            is_large = isinstance(content, DetectError) and content.code == ErrorCode.TOO_LARGE
            return public_name(name), fetch(name, self._max_bytes) if is_large else content

        return self._grouped(starmap(whole, in_order(wanted, start, 2 * remote.THREADS)))

    def _grouped(self, photos: Iterable[tuple[str, Content]]) -> Iterator[PhotoGroup]:
        ids, contents, size, due = [], [], 0, 0.0
        for id, content in photos:
            ids.append(id)
            contents.append(content)
            size += size_of(content)
            is_full = size >= stored_file.BLOCK_BYTES or len(ids) == self._group_photos
            if is_full or time.monotonic() > due:
                yield _at_hand(ids, contents, size)
                ids, contents, size, due = [], [], 0, time.monotonic() + _GROUP_SECONDS
        if ids:
            yield _at_hand(ids, contents, size)

    def _archives(self, names: Iterator[str]) -> Iterator[PhotoGroup]:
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

    def _in_archive(self, archive: Archive, prefix: str, left_out: LeftOut) -> Iterator[PhotoGroup]:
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
                failed[id] = too_large(self._max_bytes)
            elif member.fault:
                failed[id] = unreadable("member", member.fault)
            else:
                readable.append(member)
        for members, size in _neighbours(readable, self._group_photos):
            ids, read = [prefix + each.name for each in members], partial(archive.read, members)
            if archive.is_sequential:
                yield _at_hand(ids, read(), size)
            else:
                yield PhotoGroup(ids, read, size)
        if failed:
            yield _at_hand(list(failed), list(failed.values()))


def _at_hand(ids: list[str], contents: list[Content], size: int = 0) -> PhotoGroup:
    """The group lets go of its contents once they are read, since it may wait long for its turn."""
    return PhotoGroup(ids, [contents].pop, size)


def _neighbours(
    members: list[ArchiveMember], most: int
) -> Iterator[tuple[list[ArchiveMember], int]]:
    """Runs that fit in a block, packed and unpacked, each with the larger of those two sizes."""
    run: list[ArchiveMember] = []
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

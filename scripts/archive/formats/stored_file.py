"""An archive's bytes, on disk or at a URL, for several threads to read at once."""

import io
import os
import shutil
import weakref
from collections import deque
from concurrent.futures import Future
from functools import partial
from pathlib import Path
from tempfile import TemporaryFile, gettempdir
from typing import IO, Any

import numpy as np

from ssdserve.errors import DetectError, ErrorCode
from ssdserve.limits import MIB
from ssdserve.scripts.archive import remote
from ssdserve.scripts.sources.names import is_url, is_zip
from ssdserve.system.threads import DaemonThreads

BLOCK_BYTES = 48 * MIB  # the most that is read at once, unless one photo is larger
MOST_COPIED_BYTES = 2048 * MIB
RANGE_BYTES = 16 * MIB  # of one request, where a URL is read as a stream
_RANGES_AHEAD = 4

# Mapping and unmapping fresh memory for each read would cost several times the reading.
_free_buffers: deque[np.ndarray] = deque(maxlen=12)


class DiskFile:
    """It is closed once nothing refers to it."""

    def __init__(self, file: IO[bytes]) -> None:
        weakref.finalize(self, file.close)
        self.size = os.fstat(file.fileno()).st_size
        self._file = file

    def stream(self) -> IO[bytes]:
        """For one thread at a time."""
        self._file.seek(0)
        return self._file

    def read(self, start: int, end: int) -> memoryview:
        block = memory(end - start)
        size = os.preadv(self._file.fileno(), [block.data], start)
        return _whole(block.data[:size], end - start)


class UrlFile:
    def __init__(self, url: str, size: int, threads: DaemonThreads) -> None:
        self.size = size
        self._url = url
        self._threads = threads

    def stream(self) -> IO[bytes]:
        return io.BufferedReader(_Ranges(self, self._threads))

    def read(self, start: int, end: int) -> memoryview:
        data = remote.read(self._url, start, end) if end > start else b""
        return _whole(memoryview(data), end - start)


StoredFile = DiskFile | UrlFile


def facts_of(name: str) -> remote.Facts:
    if is_url(name):
        return remote.facts_of(name)
    about = Path(name).stat()
    return remote.Facts(about.st_size, f"{about.st_size} {about.st_mtime_ns}")


def opened(name: str, size: int | None, threads: DaemonThreads) -> StoredFile:
    """A tar is read twice, so one at a URL is copied to a temporary file if there is ample room."""
    if not is_url(name):
        return DiskFile(Path(name).open("rb"))
    room = min(MOST_COPIED_BYTES, shutil.disk_usage(gettempdir()).free // 16)
    if size is not None and (is_zip(name) or size > room):
        return UrlFile(name, size, threads)
    copy = DiskFile(TemporaryFile())  # noqa: SIM115
    if size is None:
        remote.download(name, copy.stream())
    else:
        source, target = UrlFile(name, size, threads).stream(), copy.stream()
        while part := source.read(MIB):
            remote.keep(target, part)
    copy.size = copy.stream().seek(0, os.SEEK_END)
    return copy


class _Ranges(io.RawIOBase):
    """A URL's bytes as a file, fetched in large ranges, and ahead once it is read in order."""

    def __init__(self, file: UrlFile, threads: DaemonThreads) -> None:
        self._file = file
        self._threads = threads
        self._position = 0
        self._ranges: dict[int, Future[memoryview]] = {}

    def readinto(self, buffer: Any) -> int:
        if self._position >= self._file.size:
            return 0
        first = self._position - self._position % RANGE_BYTES
        if first not in self._ranges or first - RANGE_BYTES in self._ranges:
            self._fetch(first, _RANGES_AHEAD if first - RANGE_BYTES in self._ranges else 1)
        data = self._ranges[first].result()[self._position - first :][: len(buffer)]
        buffer[: len(data)] = data
        self._position += len(data)
        return len(data)

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        if (position := offset + (0, self._position, self._file.size)[whence]) < 0:
            raise OSError("the file is too short")
        self._position = position
        return position

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def _fetch(self, first: int, count: int) -> None:
        size, read = self._file.size, self._file.read
        self._ranges = {
            start: self._ranges.get(start)
            or self._threads.submit(partial(read, start, min(start + RANGE_BYTES, size)))
            for start in range(first, size, RANGE_BYTES)[:count]
        }


def memory(size: int) -> np.ndarray:
    """To read into. It is used again once no view of it is left."""
    if size > BLOCK_BYTES:
        return np.empty(size, np.uint8)
    try:
        buffer = _free_buffers.pop()
    except IndexError:
        buffer = np.empty(BLOCK_BYTES, np.uint8)
    block = buffer[:size]
    weakref.finalize(block, _free_buffers.append, buffer)
    return block


def _whole(data: memoryview, size: int) -> memoryview:
    if len(data) != size:
        raise DetectError(ErrorCode.UNAVAILABLE, "the archive changed while it was read")
    return data

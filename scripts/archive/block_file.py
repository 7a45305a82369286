"""An archive's bytes, on disk or at a URL, read ahead in large blocks by several threads."""

import io
import os
import weakref
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Executor, Future
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np

from ssdserve.errors import DetectError, ErrorCode
from ssdserve.scripts.archive import remote
from ssdserve.scripts.data.names import is_url

BLOCK_BYTES = 8 << 20
_BLOCKS_AHEAD = 8

Read = Callable[[int, int], bytes | memoryview]  # from a start to an end

# Mapping and unmapping fresh memory for each block would cost several times the reading.
_free_buffers: deque[np.ndarray] = deque(maxlen=2 * _BLOCKS_AHEAD)


class BlockFile(io.RawIOBase):
    def __init__(self, read: Read, size: int, threads: Executor) -> None:
        self.size = size
        self.position = 0  # where the last read ended
        self._read = read
        self._threads = threads
        self._blocks: dict[int, Future[bytes | memoryview]] = {}
        self._block, self._start = memoryview(b""), 0

    def view(self, start: int, size: int) -> memoryview:
        """Without a copy, unless it lies in several blocks. Shorter where the file ends."""
        self.position = end = start + size
        if 0 <= (offset := start - self._start) <= len(self._block) - size:
            return self._block[offset : offset + size]
        self.position = end = max(start, min(end, self.size))
        parts = []
        while start < end:
            self._turn_to(start // BLOCK_BYTES)
            parts.append(self._block[start - self._start : end - self._start])
            start += len(parts[-1])
        return parts[0] if len(parts) == 1 else memoryview(b"".join(parts))

    def at_hand(self, start: int) -> memoryview:
        """From there to the end of the block that was read last. Empty if it lies elsewhere."""
        return self._block[start - self._start :] if start >= self._start else memoryview(b"")

    def readinto(self, buffer: Any) -> int:
        data = self.view(self.position, len(buffer))
        buffer[: len(data)] = data
        return len(data)

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        if (position := offset + (0, self.position, self.size)[whence]) < 0:
            raise OSError("the file is too short")
        self.position = position
        return position

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def _turn_to(self, index: int) -> None:
        wanted = range(index, min(index + _BLOCKS_AHEAD, -(-self.size // BLOCK_BYTES)))
        for old in self._blocks.keys() - wanted:
            self._blocks.pop(old).cancel()
        for new in wanted:
            if new not in self._blocks:
                self._blocks[new] = self._threads.submit(self._fetch, new * BLOCK_BYTES)
        self._block, self._start = memoryview(self._blocks[index].result()), index * BLOCK_BYTES

    def _fetch(self, start: int) -> bytes | memoryview:
        end = min(start + BLOCK_BYTES, self.size)
        if len(data := self._read(start, end)) != end - start:
            raise DetectError(ErrorCode.UNAVAILABLE, "the archive changed while it was read")
        return data


@contextmanager
def opened(name: str, threads: Executor) -> Iterator[BlockFile]:
    with ExitStack() as stack:
        if is_url(name) and (size := remote.size_if_seekable(name)) is not None:
            yield BlockFile(partial(remote.read, name), size, threads)
            return
        path = Path(name)
        if is_url(name):
            path = Path(stack.enter_context(TemporaryDirectory(prefix="ssdserve-")), "archive")
            remote.download(name, path)
        yield BlockFile(partial(_read_file, path), path.stat().st_size, threads)


def _read_file(path: Path, start: int, end: int) -> memoryview:
    try:
        buffer = _free_buffers.pop()
    except IndexError:
        buffer = np.empty(BLOCK_BYTES, np.uint8)
    block = buffer[: end - start]
    weakref.finalize(block, _free_buffers.append, buffer)  # once no photo in it is held
    with path.open("rb") as file:
        file.seek(start)
        size = file.readinto(block.data)
    block.flags.writeable = False  # or a Detector would copy each photo
    return block.data[:size]

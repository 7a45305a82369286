"""Decodes in Pillow, on threads, the files that the kernels do not take or have flagged."""

import asyncio
import math
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import asynccontextmanager, contextmanager, nullcontext
from typing import TypeVar

from ssdserve.preprocess.pillow.avif_process import AvifProcess
from ssdserve.preprocess.pillow.decode import decode_on_host, probe
from ssdserve.preprocess.pillow.image import HostImage
from ssdserve.preprocess.pillow.sniff import Format, format_of
from ssdserve.server.frontend.intake import HUGE_PIXELS
from ssdserve.server.ipc.quarantine import Quarantine
from ssdserve.server.settings import PipelineSettings
from ssdserve.system.threads import DaemonThreads

T = TypeVar("T")

THREADS = 4
_MEMORY_PAUSE = 0.01
_SMALL_PIXELS, _SMALL_BYTES = 2_200_000, 8 << 20  # a 1080p frame, in any format
_DECODING_BYTES_A_PIXEL = 24  # above the worst, which is WebP's


class HostDecoder:
    def __init__(self, settings: PipelineSettings, quarantine: Quarantine, threads: int) -> None:
        self._limits = settings.limits
        self._most_bytes = settings.decoding_bytes or math.inf
        self._quarantine = quarantine
        self._held: dict[object, int] = {}  # bytes, by the loop and by Pillow's threads
        # A few bytes of PNG can hold gigabytes of pixels, so it is the pixels waiting for a
        # worker that are bounded. Each size queues apart, so slow images hold up no quick ones.
        self._small = _DecodePool(threads, images=2 * threads)
        self._large = _DecodePool(THREADS, images=2 * THREADS)
        self._huge = _DecodePool(threads=1, images=1)
        self._avif = _DecodePool(threads=1, images=2)
        self._avif_process = AvifProcess()
        self._promised = 0  # bytes, to the files in Pillow or next in line for it
        self._suspects = asyncio.Lock()

    @property
    def held_bytes(self) -> int:
        """At most, for the pixels of files in Pillow and after it."""
        return sum(self._held.copy().values())

    def close(self) -> None:
        for pool in (self._small, self._large, self._huge, self._avif):
            pool.threads.close()
        self._avif_process.close()

    @asynccontextmanager
    async def decoded(self, data: bytes, allow_partial: bool = False) -> AsyncIterator[HostImage]:
        """The pixels count against their pool until the block is left."""
        suspect = self._quarantine.is_suspect(data)
        pool = self._small if len(data) <= _SMALL_BYTES else self._large
        width, height = await self._run(pool, lambda: probe(data, self._limits), data, suspect)
        decode = decode_on_host
        if format_of(data) is Format.AVIF:
            pool, decode = self._avif, self._avif_process.decode
        elif width * height > _SMALL_PIXELS:
            pool = self._huge if width * height > HUGE_PIXELS else self._large

        needed = width * height * _DECODING_BYTES_A_PIXEL + 2 * len(data)

        def work() -> HostImage:  # a thread goes on after its caller has left
            with self._holding(needed):
                return decode(data, self._limits, allow_partial)

        async with pool.room:
            while self._held and self._promised + needed > self._most_bytes:
                await asyncio.sleep(_MEMORY_PAUSE)
            with self._holding(width * height * 3):
                self._promised += needed
                try:
                    image = await self._run(pool, work, data, suspect)
                finally:
                    self._promised -= needed
                if suspect:
                    self._quarantine.clear(data)
                yield image

    async def _run(
        self, pool: "_DecodePool", work: Callable[[], T], data: bytes, suspect: bool
    ) -> T:
        """Suspects go one at a time, so that a death adds a strike to only one of them."""
        async with self._suspects if suspect else nullcontext():
            with self._quarantine.handling(data, suspect):
                return await asyncio.wrap_future(pool.threads.submit(work))

    @contextmanager
    def _holding(self, size: int) -> Iterator[None]:
        self._held[key := object()] = size
        try:
            yield
        finally:
            del self._held[key]


class _DecodePool:
    def __init__(self, threads: int, images: int) -> None:
        self.threads = DaemonThreads(threads, "pillow")
        self.room = asyncio.Semaphore(images)

"""Decodes, in helper processes, the files that the kernels do not take or have flagged."""

import asyncio
import math
import os
import threading
import weakref
from collections import deque
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import asynccontextmanager, contextmanager
from functools import partial
from typing import TypeVar

import numpy as np

from ssdserve.limits import Limits
from ssdserve.preprocess.pillow.decoder_process import AVIF_BYTES_A_PIXEL, DecoderProcess
from ssdserve.preprocess.pillow.image import HostImage
from ssdserve.preprocess.pillow.sniff import Format, format_of
from ssdserve.server.frontend.intake import HUGE_PIXELS
from ssdserve.server.ipc.shared_memory import map_shared, nameless_file
from ssdserve.server.settings import PipelineSettings
from ssdserve.system.threads import DaemonThreads

T = TypeVar("T")

_SLOT_BYTES = 3 * 2_200_000  # a 1080p frame's pixels
_LARGE_PROCESSES = 4
_IDLE_SECONDS = 300  # after which a process ends; starting one takes a fraction of a second
_MEMORY_PAUSE = 0.01
_DECODING_BYTES_A_PIXEL = 24  # above the worst but for AVIF's, which is WebP's


class HostDecoder:
    """A few bytes of PNG can hold gigabytes of pixels, so it is the pixels waiting for a worker
    that are bounded. Each size queues apart, so that slow images hold up no quick ones."""

    def __init__(self, settings: PipelineSettings, processes: int) -> None:
        """`processes` is for small images, each of which passes through a slot of shared memory."""
        self._most_bytes = settings.decoding_bytes or math.inf
        self._held: dict[object, int] = {}  # bytes of large images, by the loop and by threads
        self._promised = 0  # bytes, to the large files that are being decoded or are next in line
        slots = 3 * processes  # enough for a file in each process, the next, and the one before
        self._shared = nameless_file(slots * _SLOT_BYTES)
        weakref.finalize(self, os.close, self._shared).atexit = False
        self._memory = map_shared(self._shared).memory
        self._free_slots = deque(range(0, slots * _SLOT_BYTES, _SLOT_BYTES))
        pool = partial(_DecoderPool, settings.limits, self._shared)
        self._small = pool(processes, images=2 * processes)
        self._large = pool(min(processes, _LARGE_PROCESSES), images=2 * _LARGE_PROCESSES)
        self._huge = pool(1, images=1)

    @property
    def held_bytes(self) -> int:
        """At most, for the pixels of large files that are being decoded or have been."""
        return sum(self._held.copy().values())

    def close(self) -> None:
        for pool in (self._small, self._large, self._huge):
            pool.close()

    @asynccontextmanager
    async def decoded(self, data: bytes, allow_partial: bool = False) -> AsyncIterator[HostImage]:
        """The pixels count against their pool until the block is left."""
        kind, small = format_of(data), len(data) <= _SLOT_BYTES
        if small:
            async with self._small.room:
                if image := await self._small.run(partial(self._in_a_slot, data, allow_partial)):
                    yield image
                    return
        prober = self._small if small else self._large
        pixels = math.prod(await prober.run(lambda process: process.probe(data)))
        pool = self._huge if pixels > HUGE_PIXELS else self._large
        each = AVIF_BYTES_A_PIXEL if kind is Format.AVIF else _DECODING_BYTES_A_PIXEL
        needed = pixels * each + 3 * len(data)

        def work(process: DecoderProcess) -> HostImage:
            with self._holding(needed):  # a thread goes on after its caller has left
                return process.decode(data, allow_partial)

        async with pool.room:
            while self._held and self._promised + needed > self._most_bytes:
                await asyncio.sleep(_MEMORY_PAUSE)
            with self._holding(pixels * 3):
                self._promised += needed
                try:
                    image = await pool.run(work)
                finally:
                    self._promised -= needed
                yield image

    def _in_a_slot(
        self, data: bytes, allow_partial: bool, process: DecoderProcess
    ) -> HostImage | None:
        """The slot is free again once nothing refers to the pixels. None if they do not fit."""
        try:
            offset = self._free_slots.pop()
        except IndexError:  # something is holding on to the pixels of calls that have ended
            return None
        room = np.frombuffer(self._memory, np.uint8, _SLOT_BYTES, offset)
        weakref.finalize(room, self._free_slots.append, offset)
        return process.decode_in_place(data, allow_partial, room, offset)

    @contextmanager
    def _holding(self, size: int) -> Iterator[None]:
        self._held[key := object()] = size
        try:
            yield
        finally:
            del self._held[key]


class _DecoderPool:
    """Threads that each wait for a process of their own."""

    def __init__(self, limits: Limits, shared: int, processes: int, images: int) -> None:
        self.room = asyncio.Semaphore(images)
        self._new_process = partial(DecoderProcess, limits, shared)
        self._threads = DaemonThreads(processes, "ssdserve decoder", _IDLE_SECONDS)
        self._own = threading.local()
        self._processes: weakref.WeakSet[DecoderProcess] = weakref.WeakSet()
        self._lock = threading.Lock()

    def run(self, work: Callable[[DecoderProcess], T]) -> asyncio.Future[T]:
        return asyncio.wrap_future(self._threads.submit(lambda: work(self._process())))

    def close(self) -> None:
        with self._lock:
            processes = list(self._processes)
        for process in processes:
            process.close()
        self._threads.close()

    def _process(self) -> DecoderProcess:
        if not hasattr(self._own, "process"):
            self._own.process = self._new_process()
            with self._lock:
                self._processes.add(self._own.process)
        return self._own.process

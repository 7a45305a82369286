"""Decodes, in helper processes, the files that the kernels do not take or have flagged."""

import asyncio
import math
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

import numpy as np

from ssdserve.errors import DetectError, bare
from ssdserve.limits import MIB
from ssdserve.preprocess.pillow.helper import AVIF_BYTES_A_PIXEL
from ssdserve.preprocess.pillow.image import HostImage
from ssdserve.preprocess.pillow.sniff import Format, format_of
from ssdserve.server.frontend.decoder_pool import DecoderPool
from ssdserve.server.frontend.intake import HUGE_PIXELS
from ssdserve.server.ipc.shared_memory import SharedArena, Slot
from ssdserve.server.settings import PipelineSettings

_SMALL_PIXELS, _SMALL_BYTES = 2_200_000, 7 * MIB  # a 1080p frame, and room for it in any form
_IMAGES_A_PROCESS = 3  # its file, the next one, and the pixels of the one before
_PROCESS_BYTES = 112 * MIB  # at most, for one that decodes small images, and for those images
_LARGE_PROCESSES = 4
_MEMORY_PAUSE = 0.01
_DECODING_BYTES_A_PIXEL = 27  # above the worst but for AVIF's, which is WebP's

File = bytes | memoryview


class HostDecoder:
    """A few bytes of PNG can hold gigabytes of pixels, so it is the pixels waiting for a worker
    that are bounded. Each size queues apart, so that slow images hold up no quick ones."""

    def __init__(self, settings: PipelineSettings, processes: int) -> None:
        """`processes` is for small images."""
        self._most_bytes = math.inf  # for large images
        if budget := settings.decoding_bytes:
            processes = min(processes, max(2, budget // 2 // _PROCESS_BYTES))
            self._most_bytes = budget - processes * _PROCESS_BYTES
        self.small_images = _IMAGES_A_PROCESS * processes
        self._most_pixels = settings.limits.max_pixels
        self._promised = 0  # bytes
        self._arena = arena = SharedArena(self.small_images * _SMALL_BYTES)
        large = min(processes, _LARGE_PROCESSES)
        self._lanes = self._small, self._large, self._huge = [
            (DecoderPool(settings.limits, arena.descriptor, count), asyncio.Semaphore(images))
            for count, images in ((processes, self.small_images), (large, 2 * large), (1, 1))
        ]

    def close(self) -> None:
        for pool, _ in self._lanes:
            pool.close()
        self._arena.close()

    @asynccontextmanager
    async def decoded(self, file: File, allow_partial: bool = False) -> AsyncIterator[HostImage]:
        """The pixels are valid, and count against their bound, until the block is left."""
        kind = format_of(file)  # what is no image needs no process
        pool, room = self._small if len(file) <= _SMALL_BYTES else self._large
        async with room:
            slot = self._arena.take(max(len(file), _SMALL_BYTES))
            found = await self._decode(pool, file, slot, _SMALL_PIXELS, allow_partial)
            try:
                if isinstance(found, HostImage):
                    yield found
                    return
            finally:
                self._arena.give_back(slot)
        pool, room = self._huge if found > HUGE_PIXELS else self._large
        each = AVIF_BYTES_A_PIXEL if kind is Format.AVIF else _DECODING_BYTES_A_PIXEL
        async with room, self._memory_for(found * each + 3 * len(file)):
            slot = self._arena.spill(max(len(file), 3 * found))
            found = await self._decode(pool, file, slot, self._most_pixels, allow_partial)
            try:
                assert isinstance(found, HostImage)
                yield found
            finally:
                self._arena.give_back(slot)

    async def _decode(
        self, pool: DecoderPool, file: File, slot: Slot, most_pixels: int, allow_partial: bool
    ) -> HostImage | int:
        """The image in `slot`, or its number of pixels if that is over `most_pixels`. If this
        raises, it sees to the slot's return."""
        work = None
        try:
            slot.memory[: len(file)] = file
            work = await pool.start(
                (slot.offset, len(file), most_pixels, allow_partial), slot.spill
            )
            if isinstance(answer := await asyncio.shield(work), DetectError):
                raise bare(answer)
        except BaseException:
            if work is None:
                self._arena.give_back(slot)
            else:  # a process goes on after its caller has left
                work.add_done_callback(lambda _: self._arena.give_back(slot))
            raise
        width, height, decoded = answer
        if decoded is None:
            return width * height
        return HostImage(np.ndarray((height, width, 3), np.uint8, slot.memory), *decoded)

    @asynccontextmanager
    async def _memory_for(self, size: int) -> AsyncIterator[None]:
        """An image that is alone may exceed the bound."""
        while self._promised and self._promised + size > self._most_bytes:
            await asyncio.sleep(_MEMORY_PAUSE)
        self._promised += size
        try:
            yield
        finally:
            self._promised -= size

"""Makes an image ready for a worker: by its header if the kernels take it, else through Pillow."""

import asyncio
from collections.abc import AsyncIterator, Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager, contextmanager
from typing import TypeVar

import numpy as np
from xxhash import xxh3_64_intdigest

from ssdserve.errors import DetectError, ErrorCode
from ssdserve.inputs import RawPixels
from ssdserve.limits import check_sides
from ssdserve.preprocess.descriptors import Layout
from ssdserve.preprocess.jpeg.header import parse_header
from ssdserve.preprocess.pillow.avif_process import AvifProcess
from ssdserve.preprocess.pillow.decode import decode_on_host, probe
from ssdserve.preprocess.pillow.image import HostImage
from ssdserve.preprocess.pillow.sniff import Format, format_of
from ssdserve.server.frontend.call import Content
from ssdserve.server.frontend.planner import Planner
from ssdserve.server.ipc.job import ENCODED, HUGE_PIXELS, Item, Plan
from ssdserve.server.settings import PipelineSettings
from ssdserve.sources import size_of

T = TypeVar("T")

PILLOW_THREADS = 4
_SMALL_PIXELS, _SMALL_BYTES = 2_200_000, 8 << 20  # a 1080p frame, in any format
_DECODING_BYTES_A_PIXEL = 24  # above the worst, which is WebP's
_HALF_BYTES_A_PIXEL = {"rgb": 6, "bgr": 6, "grey": 2, "nv12": 3}


class Intake:
    def __init__(self, settings: PipelineSettings) -> None:
        self._limits = settings.limits
        self._hashing = settings.cache.size_bytes > 0
        self._held: dict[object, int] = {}  # bytes, by the loop and by Pillow's threads
        # A few bytes of PNG can hold gigabytes of pixels, so it is the pixels waiting for a
        # worker that are bounded. Each size queues apart, so slow images hold up no quick ones.
        self._small = _DecodePool(threads=PILLOW_THREADS, images=2 * PILLOW_THREADS)
        self._large = _DecodePool(threads=PILLOW_THREADS, images=2 * PILLOW_THREADS)
        self._huge = _DecodePool(threads=1, images=1)
        self._avif = _DecodePool(threads=1, images=2)
        self._avif_process = AvifProcess()

    @property
    def held_bytes(self) -> int:
        """At most, for the pixels of files in Pillow and after it."""
        return sum(self._held.copy().values())

    def close(self) -> None:
        for pool in (self._small, self._large, self._huge, self._avif):
            pool.threads.shutdown(wait=False, cancel_futures=True)
        self._avif_process.close()

    def direct(self, index: int, content: Content, planner: Planner, plan: Plan) -> Item | None:
        """None if the file has to go through Pillow."""
        if isinstance(content, DetectError):
            raise content
        if (size := size_of(content)) > self._limits.max_image_bytes:
            raise DetectError(
                ErrorCode.TOO_LARGE,
                f"the image has {size:,} bytes; the limit is {self._limits.max_image_bytes:,}",
            )
        if isinstance(content, RawPixels):
            self._check_raw(content)
            width, height = content.width, content.height
            payload, layout = np.frombuffer(content.data, np.uint8), Layout[content.format.upper()]
            view_plan = planner.frame(plan, width, height, 1)
            return Item(index, payload, layout, width, height, plan, view_plan)
        header = parse_header(content, self._limits)
        if header is None:
            return None
        return Item(
            index,
            np.frombuffer(content, np.uint8),
            ENCODED,
            header.width,
            header.height,
            plan,
            planner.frame(plan, header.width, header.height, header.orientation),
            header.record,
            header.scratch_bytes,
            xxh3_64_intdigest(content) if self._hashing else 0,
        )

    @asynccontextmanager
    async def through_pillow(
        self, index: int, data: bytes, planner: Planner, plan: Plan
    ) -> AsyncIterator[Item]:
        """The item counts against its pool until the block is left."""
        pool = self._small if len(data) <= _SMALL_BYTES else self._large
        width, height = await pool.run(lambda: probe(data, self._limits))
        decode = decode_on_host
        if format_of(data) is Format.AVIF:
            pool, decode = self._avif, self._avif_process.decode
        elif width * height > _SMALL_PIXELS:
            pool = self._huge if width * height > HUGE_PIXELS else self._large

        def work() -> HostImage:  # a thread goes on after its caller has left
            with self._holding(width * height * _DECODING_BYTES_A_PIXEL + 2 * len(data)):
                return decode(data, self._limits, bool(plan.options.allow_partial))

        async with pool.room:
            with self._holding(width * height * 3):
                image = await pool.run(work)
                height, width, _ = image.pixels.shape
                view_plan = planner.frame(plan, width, height, image.orientation)
                pixels = image.pixels.reshape(-1)
                yield Item(
                    index, pixels, Layout.RGB, width, height, plan, view_plan, partial=image.partial
                )

    @contextmanager
    def _holding(self, size: int) -> Iterator[None]:
        self._held[key := object()] = size
        try:
            yield
        finally:
            del self._held[key]

    def _check_raw(self, raw: RawPixels) -> None:
        shape = f"{raw.width} x {raw.height} {raw.format}"
        if raw.format not in _HALF_BYTES_A_PIXEL:
            cause = f"raw pixels need a format: {', '.join(_HALF_BYTES_A_PIXEL)}"
        elif (pixels := raw.width * raw.height) > self._limits.max_pixels:
            raise DetectError(
                ErrorCode.TOO_LARGE,
                f"the image has {pixels:,} pixels; the limit is {self._limits.max_pixels:,}",
            )
        elif pixels == 0:
            cause = f"{shape} has no pixels"
        elif raw.format == "nv12" and (raw.width % 2 or raw.height % 2):
            cause = f"{shape} needs an even width and height"
        elif len(raw.data) != (expected := pixels * _HALF_BYTES_A_PIXEL[raw.format] // 2):
            cause = f"{shape} takes {expected:,} bytes with no row padding, not {len(raw.data):,}"
        else:
            check_sides(raw.width, raw.height)
            return
        raise DetectError(ErrorCode.INVALID_ARGUMENT, cause)


class _DecodePool:
    def __init__(self, threads: int, images: int) -> None:
        self.threads = ThreadPoolExecutor(threads, thread_name_prefix="pillow")
        self.room = asyncio.Semaphore(images)

    def run(self, work: Callable[[], T]) -> asyncio.Future[T]:
        return asyncio.get_running_loop().run_in_executor(self.threads, work)

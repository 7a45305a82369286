"""Carries a `Detector`'s batches to a front end's service, which runs on a thread of its own."""

import asyncio
import os
import threading
from array import array
from collections.abc import Coroutine
from concurrent.futures import Future
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar

import numpy as np
import uvloop

from ssdserve.calls.batching import Batching, ImageBatch
from ssdserve.calls.files import with_files_read
from ssdserve.calls.sources import content_of, path_of
from ssdserve.calls.transport import CallSettings, Start
from ssdserve.errors import SetupError, invalid
from ssdserve.info import ServerInfo
from ssdserve.inputs import RawPixels
from ssdserve.limits import MIB
from ssdserve.native.copying import copy_spans
from ssdserve.native.spans import spans_of
from ssdserve.results import ResultBatch
from ssdserve.server.frontend.call import Call, DevicePixels
from ssdserve.server.in_process.device_arrays import device_pixels, is_on_device, wait_for_writers
from ssdserve.server.in_process.pillow_images import padded_pixels
from ssdserve.server.in_process.pipeline import LocalPipeline
from ssdserve.system.malloc import raise_trim_threshold

T = TypeVar("T")

BATCH_BYTES = 48 * MIB
_BATCH_IMAGES = 256
_BATCHES_AHEAD = 5  # reading files, copying them, the GPU's two stages and the caller all overlap


class LocalTransport:
    def __init__(self, pipeline: LocalPipeline) -> None:
        raise_trim_threshold()
        self._gpu = pipeline.device.index
        self._process = os.getpid()
        self._buffers: list[np.ndarray] = []  # for reading files, and free
        self._closing = threading.RLock()  # garbage collection may call `stop` under it
        self._closed = False
        self._loop, self._stopped = uvloop.new_event_loop(), asyncio.Event()
        self._thread = threading.Thread(
            target=self._run, args=[pipeline], name="ssdserve", daemon=True
        )
        self._thread.start()
        self._service = self._schedule(pipeline.connect()).result()
        self._max_bytes = self._service.limits.max_image_bytes
        self._batching = Batching(_BATCH_IMAGES, BATCH_BYTES, _BATCHES_AHEAD, self._max_bytes)

    def info(self, call: CallSettings) -> ServerInfo:
        return self._service.info

    def batching(self, call: CallSettings) -> Batching:
        return self._batching

    def read(self, source: Any, lasting: bool) -> Any:
        """Files are left to the service's threads."""
        if (path := path_of(source)) is not None:
            return path
        if is_on_device(source):
            return device_pixels(source, self._gpu, lasting)
        most = self._max_bytes
        content = padded_pixels(source, most) or content_of(source, most, lasting=True)
        return content if lasting else _copy_of(content)

    def start(self, images: ImageBatch, call: CallSettings) -> Future[ResultBatch]:
        kinds = () if images.all_files else set(map(type, images.contents))
        if self._gpu is not None and DevicePixels in kinds:
            wait_for_writers(self._gpu)
        return self._schedule(
            (self._read_and_detect if str in kinds else self._detect)(images, call)
        )

    def answer(self, images: ImageBatch, call: CallSettings) -> ResultBatch:
        future = self.start(images, call)
        try:
            return future.result()
        finally:
            future.cancel()

    def streaming(self, drop_stale: bool) -> AbstractContextManager[Start]:
        return nullcontext(self.start)

    def stop(self) -> None:
        """Takes no more batches, and frees everything once those under way are answered."""
        if os.getpid() == self._process:
            with self._closing:
                if not self._closed:
                    self._closed = True
                    self._loop.call_soon_threadsafe(self._stopped.set)

    def close(self) -> None:
        self.stop()
        if os.getpid() == self._process:
            self._thread.join()

    def _schedule(self, work: Coroutine[Any, Any, T]) -> Future[T]:
        if os.getpid() != self._process:
            work.close()
            raise SetupError(
                "this Detector was made before a fork, which its threads and the GPU do not "
                "survive; make it in the process that uses it"
            )
        with self._closing:
            if self._closed:
                work.close()
                raise invalid("the Detector is closed")
            return asyncio.run_coroutine_threadsafe(work, self._loop)

    def _run(self, pipeline: LocalPipeline) -> None:
        async def serve() -> None:
            await self._stopped.wait()
            calls = asyncio.all_tasks() - {asyncio.current_task()}
            await asyncio.gather(*calls, return_exceptions=True)
            await pipeline.close()

        try:
            self._loop.run_until_complete(serve())
        finally:
            self._loop.close()
            self._buffers.clear()

    async def _detect(self, images: ImageBatch, call: CallSettings) -> ResultBatch:
        asked = Call(images, call.options, call.model, call.time_left())
        with self._service.request() as request:
            return (await self._service.detect(asked, request)).results

    async def _read_and_detect(self, images: ImageBatch, call: CallSettings) -> ResultBatch:
        buffer = self._buffers.pop() if self._buffers else np.empty(BATCH_BYTES, np.uint8)
        parts = []
        while images.ids:
            reading = partial(with_files_read, images.contents, buffer, self._max_bytes)
            contents = await asyncio.wrap_future(self._service.threads.submit(reading))
            read = images.between(0, len(contents))
            read.contents, read.all_files = contents, {*map(type, contents)} == {memoryview}
            parts.append(await self._detect(read, call))
            images = images.between(len(read), len(images))
        if len(self._buffers) < _BATCHES_AHEAD:  # after a failure a thread may still be using it
            self._buffers.append(buffer)
        return ResultBatch.join(parts)


def _copy_of(content: bytes | memoryview | RawPixels) -> bytes | memoryview | RawPixels:
    """On several threads, since one would limit an iterator of 1080p frames to 1,000 a second."""
    if isinstance(content, RawPixels):
        return replace(content, data=_copy_of(content.data))  # type: ignore[arg-type]
    if isinstance(content, bytes) or isinstance(content.obj, bytes):
        return content
    copy = np.empty(len(content), np.uint8)
    copy_spans(spans_of([content]), array("q", [0, len(copy)]), copy.ctypes.data)
    return copy.data

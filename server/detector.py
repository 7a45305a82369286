"""Detection in this process, with no server."""

import asyncio
import os
import threading
import weakref
from collections import deque
from collections.abc import Coroutine, Iterator
from concurrent.futures import Future
from typing import Any, Self, TypeVar, get_args

from ssdserve.errors import DetectError, ErrorCode, SetupError
from ssdserve.gpu.device import UseGpu
from ssdserve.info import ServerInfo
from ssdserve.inputs import Image
from ssdserve.limits import MIB, Limits
from ssdserve.model_spec import Engine
from ssdserve.models.catalogue import resolve_model
from ssdserve.options import Options
from ssdserve.results import Result
from ssdserve.server.frontend.call import Call, Reply
from ssdserve.server.in_process import LocalPipeline
from ssdserve.server.settings import PipelineSettings
from ssdserve.sources import Sources, each_source, size_of, to_image

T = TypeVar("T")

_CALL_BYTES = 16 * MIB
_CALLS_AHEAD = 3  # reading files, decoding and the network overlap
# Callers' threads wait for their own calls, which bounds the queue: nothing need be refused.
_LIMITS = Limits(max_queued_images=1 << 30, max_queued_bytes=1 << 50)


class Detector:
    """The same pipeline and results as a server. Threads may share one, and share its batches."""

    def __init__(
        self,
        model: str | os.PathLike[str] | None = None,
        *,
        use_gpu: UseGpu = "optional",
        engine: Engine = "auto",
    ) -> None:
        """`model` is a bundle, a folder of bundles or a catalogue name."""
        if engine not in get_args(Engine):
            raise SetupError(f"engine is {engine!r}; choose from {', '.join(get_args(Engine))}")
        path = resolve_model(None if model is None else os.fspath(model))
        self._settings = PipelineSettings(_LIMITS, engine)
        pipeline = LocalPipeline([path], None, use_gpu, self._settings)
        self._loop = asyncio.new_event_loop()
        stop = asyncio.Event()
        self._thread = threading.Thread(
            target=_run_until, args=(stop, self._loop, pipeline), name="ssdserve", daemon=True
        )
        self._thread.start()
        # One that is dropped unclosed, as when a notebook's cell runs again, frees its GPU memory.
        self._stop = weakref.finalize(self, self._loop.call_soon_threadsafe, stop.set)
        self._stop.atexit = False
        self._closing = threading.Lock()
        self._service = self._submit(pipeline.connect()).result()

    def detect(self, images: Sources, model: str | None = None, **options: Any) -> list[Result]:
        """One result an image, in order. Only a bad request raises."""
        chosen = Options.of(options)
        results: list[Result] = []
        ahead: deque[tuple[list[Image | Result], Future[Reply]]] = deque()
        try:
            for items in self._chunks(images):
                call = Call([i for i in items if isinstance(i, Image)], chosen, model or "")
                ahead.append((items, self._submit(self._answer(call))))
                if len(ahead) == _CALLS_AHEAD:
                    results += _collect(*ahead.popleft())
            while ahead:
                results += _collect(*ahead.popleft())
        finally:
            for _, reply in ahead:
                reply.cancel()
        return results

    def list_models(self) -> ServerInfo:
        return self._service.info

    def close(self) -> None:
        with self._closing:
            self._stop()
        self._thread.join()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    async def _answer(self, call: Call) -> Reply:
        with self._service.request():
            return await self._service.detect(call)

    def _submit(self, work: Coroutine[Any, Any, T]) -> Future[T]:
        with self._closing:
            if self._stop.alive:
                return asyncio.run_coroutine_threadsafe(work, self._loop)
        work.close()
        raise DetectError(ErrorCode.INVALID_ARGUMENT, "the Detector is closed")

    def _chunks(self, images: Sources) -> Iterator[list[Image | Result]]:
        items: list[Image | Result] = []
        size = 0
        for index, source in enumerate(each_source(images)):
            items.append(item := to_image(source, index, _LIMITS.max_image_bytes))
            size += size_of(item.content) if isinstance(item, Image) else 0
            if len(items) == self._settings.max_batch or size > _CALL_BYTES:
                yield items
                items, size = [], 0
        if items:
            yield items


def _run_until(
    stop: asyncio.Event, loop: asyncio.AbstractEventLoop, pipeline: LocalPipeline
) -> None:
    try:
        loop.run_until_complete(stop.wait())
        loop.run_until_complete(pipeline.close())
    finally:
        loop.close()


def _collect(items: list[Image | Result], reply: Future[Reply]) -> list[Result]:
    answers = iter(reply.result().results())
    return [next(answers) if isinstance(item, Image) else item for item in items]

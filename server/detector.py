"""Detection in this process, with no server."""

import asyncio
import os
import threading
import time
import weakref
from collections import deque
from collections.abc import Coroutine, Iterable, Iterator
from concurrent.futures import Future
from functools import partial
from itertools import count
from typing import Any, Self, TypeVar, get_args

import numpy as np
import uvloop

from ssdserve.calls.frame_window import stream_results
from ssdserve.calls.sources import Source, Sources, each_source
from ssdserve.errors import DetectError, ErrorCode, SetupError, invalid
from ssdserve.gpu.device import UseGpu
from ssdserve.info import ServerInfo
from ssdserve.inputs import Image
from ssdserve.limits import Limits
from ssdserve.models.catalogue import resolve_model
from ssdserve.native.read_files import read_files
from ssdserve.options import Options
from ssdserve.results import Result
from ssdserve.schema.model_spec import Engine
from ssdserve.server.chunks import CHUNK_BYTES, Chunker, Paths, add, is_on_device
from ssdserve.server.frontend.call import Call, Content, Images, Reply
from ssdserve.server.in_process import LocalPipeline
from ssdserve.server.settings import PipelineSettings

T = TypeVar("T")

# Reading files, copying them, the GPU's two stages and the caller all overlap.
_CALLS_AHEAD = 8
_CHUNK_IMAGES = 128
NETWORK_RUNS = 4  # the worker shares Python's lock with the rest, so it gets larger batches
# Callers' threads wait for their own calls, which bounds the queue: nothing need be refused.
_LIMITS = Limits(max_request_bytes=1 << 50, max_queued_images=1 << 30, max_queued_bytes=1 << 50)
_GPU_USERS: set[int] = set()  # process ids, which a forked child inherits


class Detector:
    """The same pipeline and results as a server, and the same methods as a `Client`. Threads may
    share one, and share its batches."""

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
        if use_gpu != "no" and _GPU_USERS - {os.getpid()}:
            raise SetupError(
                "this process was forked after a Detector had opened the GPU, and CUDA cannot be "
                "used after that. Fork first, or use multiprocessing's 'spawn' method"
            )
        path = resolve_model(None if model is None else os.fspath(model))
        settings = PipelineSettings(_LIMITS, engine, network_runs=NETWORK_RUNS)
        pipeline = LocalPipeline([path], None, use_gpu, settings)
        self.gpu = pipeline.device.index  # CUDA's number for its card; None on the CPU
        if self.gpu is not None:
            _GPU_USERS.add(os.getpid())
        self._chunker = Chunker(_CHUNK_IMAGES, _LIMITS.max_image_bytes, self.gpu)
        self._buffers: list[np.ndarray] = []  # for reading files, and free
        self._process = os.getpid()
        self._loop = uvloop.new_event_loop()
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

    def detect(
        self,
        images: Sources,
        model: str | None = None,
        timeout: float | None = None,
        **options: Any,
    ) -> list[Result]:
        """One result an image, in order. A bad image fails alone; a bad request raises."""
        return list(self.detect_iter(images, model, timeout, **options))

    def detect_iter(
        self,
        images: Sources,
        model: str | None = None,
        timeout: float | None = None,
        **options: Any,
    ) -> Iterator[Result]:
        """As `detect`, in flat memory however many images there are."""
        template, deadline = _template(model, options), self._deadline(timeout)
        lasting = isinstance(images, list | tuple) or is_on_device(images)
        ahead: deque[Future[list[Reply]]] = deque()
        try:
            for chunk in self._chunker.chunks(each_source(images), lasting):
                ahead.append(self._submit(self._answer(chunk, template, deadline)))
                while ahead and (len(ahead) == _CALLS_AHEAD or ahead[0].done()):
                    yield from self._collect(ahead.popleft())
            while ahead:
                yield from self._collect(ahead.popleft())
        finally:
            for replies in ahead:
                self._cancel(replies)

    def stream(
        self,
        frames: Iterable[Source],
        model: str | None = None,
        timeout: float | None = None,
        *,
        max_in_flight: int | None = None,
        drop_stale: bool = False,
        **options: Any,
    ) -> Iterator[Result]:
        """As `Client.stream`: each frame's result, in order and as soon as it is there."""
        template = _template(model, options)

        def submit(group: list[Image[Content]]) -> Future[list[Reply]]:
            return self._submit(self._answer_frames(group, template, self._deadline(timeout)))

        self._deadline(timeout)  # a wrong one is the caller's mistake, not a frame's
        read = map(self._chunker.image, each_source(frames), count())
        return stream_results(read, submit, self._collect, max_in_flight, drop_stale, self._cancel)

    def list_models(self, timeout: float | None = None) -> ServerInfo:
        return self._service.info

    def close(self) -> None:
        if os.getpid() == self._process:
            with self._closing:
                self._stop()
            self._thread.join()
            self._buffers.clear()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    async def _answer(
        self, chunk: Images | Paths, template: Call, deadline: float | None
    ) -> list[Reply]:
        if isinstance(chunk, Images):
            return [await self._call(chunk, template, deadline)]
        buffer = self._buffers.pop() if self._buffers else np.empty(CHUNK_BYTES, np.uint8)
        names, replies = chunk.names, []
        while names:
            images = await self._service.threads.run(partial(self._read, names, buffer))
            replies.append(await self._call(images, template, deadline))
            names = names[len(images) :]
        if len(self._buffers) < _CALLS_AHEAD:  # only now: after a failure a thread may still use it
            self._buffers.append(buffer)
        return replies

    async def _answer_frames(
        self, frames: list[Image[Content]], template: Call, deadline: float | None
    ) -> list[Reply]:
        """A frame that is late fails alone, and the stream goes on."""
        try:
            return [await self._call(Images.of(frames), template, deadline)]
        except DetectError as error:
            if error.code != ErrorCode.DEADLINE_EXCEEDED:
                raise
            model = self._service.pools.current.planner(template.model).model
            return [Reply(model, [frame.id for frame in frames], [error] * len(frames))]

    async def _call(self, images: Images, template: Call, deadline: float | None) -> Reply:
        timeout = None if deadline is None else max(0, deadline - time.monotonic())
        with self._service.request() as request:
            return await self._service.detect(
                Call(images, template.options, template.model, timeout), request
            )

    def _read(self, names: list[str], buffer: np.ndarray) -> Images:
        """As many as fit the buffer."""
        files = read_files(names, buffer, _LIMITS.max_image_bytes)
        if all(file is not None for file in files):
            return Images(files, names[: len(files)], {}, True)
        images, size = Images([], [], {}, True), 0
        for name, file in zip(names, files, strict=False):
            size += add(images, self._chunker.image(name, 0) if file is None else Image(file, name))
            if size > CHUNK_BYTES:
                break
        return images

    def _deadline(self, timeout: float | None) -> float | None:
        if timeout is not None and not timeout >= 0:
            raise invalid(f"timeout is {timeout}, not seconds")
        return None if timeout is None or timeout > 1e8 else time.monotonic() + timeout

    def _submit(self, work: Coroutine[Any, Any, T]) -> Future[T]:
        try:
            self._check_process()
            with self._closing:
                if not self._stop.alive:
                    raise invalid("the Detector is closed")
                return asyncio.run_coroutine_threadsafe(work, self._loop)
        except (DetectError, SetupError):
            work.close()
            raise

    def _collect(self, replies: Future[list[Reply]]) -> list[Result]:
        self._check_process()
        try:
            return [result for reply in replies.result() for result in reply.results()]
        except BaseException:
            self._cancel(replies)
            raise

    def _cancel(self, replies: Future[list[Reply]]) -> None:
        if os.getpid() == self._process:
            replies.cancel()

    def _check_process(self) -> None:
        if os.getpid() != self._process:
            raise SetupError(
                "this Detector was made before a fork, which its threads and the GPU do not "
                "survive; make it in the process that uses it"
            )


def _template(model: str | None, options: dict[str, Any]) -> Call:
    if not isinstance(model, str | None):
        raise invalid(f"model is {model!r}, not a model's name")
    return Call((), Options.of(options), model or "")


def _run_until(
    stop: asyncio.Event, loop: asyncio.AbstractEventLoop, pipeline: LocalPipeline
) -> None:
    async def run() -> None:
        await stop.wait()
        calls = asyncio.all_tasks() - {asyncio.current_task()}
        await asyncio.gather(*calls, return_exceptions=True)
        await pipeline.close()

    try:
        loop.run_until_complete(run())
    finally:
        loop.close()

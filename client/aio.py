"""The asyncio client."""

import asyncio
from collections import deque
from collections.abc import AsyncIterable, AsyncIterator, Iterable, Iterator, Sequence
from typing import Any, Self, TypeVar

import grpc

from ssdserve.client import messages
from ssdserve.client.calls import Batch, Call, Retries, read, split
from ssdserve.client.connection import DEFAULT_ADDRESS, Security
from ssdserve.client.pool import Pool
from ssdserve.client.window import STALE_SECONDS, Window
from ssdserve.errors import DetectError
from ssdserve.info import ServerInfo
from ssdserve.inputs import Image, RawPixels
from ssdserve.limits import Limits
from ssdserve.proto import detector_pb2 as pb
from ssdserve.results import Result
from ssdserve.sources import Source, Sources, each_source

Item = TypeVar("Item")
Answer = asyncio.Task[list[Result]]


class AsyncClient:
    """`Client` for asyncio. Files and blocking iterators are read off the event loop."""

    def __init__(
        self,
        address: str | Sequence[str] = DEFAULT_ADDRESS,
        security: Security | None = None,
        *,
        connections: int = 4,
        retry_seconds: float = 30.0,
    ) -> None:
        security = security or Security()
        self._metadata = security.metadata
        self._pool = Pool(address, connections, security.aio_channel)
        self._call = Call(self._pool, retry_seconds)

    async def detect(
        self,
        images: Sources,
        model: str | None = None,
        timeout: float | None = None,
        **options: Any,
    ) -> list[Result]:
        """One result an image, in order. A bad image fails alone; a bad request raises."""
        return [result async for result in self.detect_iter(images, model, timeout, **options)]

    async def detect_iter(
        self,
        images: Sources,
        model: str | None = None,
        timeout: float | None = None,
        **options: Any,
    ) -> AsyncIterator[Result]:
        """As `detect`, in flat memory however many images there are."""
        template = messages.request_template(model, options)
        call = self._call.within(timeout)
        batches = split(call, template, each_source(images), await self._limits(call))
        answers: deque[Answer] = deque()
        try:
            async for batch in _pull(batches, blocking=not _in_memory(images)):
                answers.append(asyncio.create_task(self._send(batch)))
                while answers and (len(answers) >= self._pool.width or answers[0].done()):
                    for result in await answers.popleft():
                        yield result
            while answers:
                for result in await answers.popleft():
                    yield result
        finally:
            await _cancel(answers)

    async def stream(
        self,
        frames: Iterable[Source] | AsyncIterable[Source],
        model: str | None = None,
        timeout: float | None = None,
        *,
        max_in_flight: int = 4,
        drop_stale: bool = False,
        **options: Any,
    ) -> AsyncIterator[Result]:
        """As `Client.stream`; `frames` may be asynchronous."""
        template = messages.request_template(model, options)
        limits = await self._limits(self._call.within(timeout))
        patience = min(STALE_SECONDS, self._call.retry_seconds)
        call = Call(self._pool, patience) if drop_stale else self._call

        def send(frame: Image | Result) -> Answer:
            batch = Batch(call.within(timeout), template, [frame])
            return asyncio.create_task(self._send_frame(batch))

        window = Window(max_in_flight, drop_stale, send)
        changed = asyncio.Condition()
        feeder = asyncio.create_task(_feed(_read_frames(frames, limits), window, changed))
        try:
            while True:
                async with changed:
                    await changed.wait_for(window.has_news)
                if not window.answers:
                    break
                results = await window.answers[0]
                async with changed:
                    window.advance()
                    changed.notify_all()
                for result in results:
                    yield result
            if window.source_error is not None:
                raise window.source_error
        finally:
            await _cancel([feeder, *window.answers])

    async def list_models(self, timeout: float | None = None) -> ServerInfo:
        """The server's models, device and limits."""
        return await self._describe(self._call.within(timeout))

    async def close(self) -> None:
        for channel in self._pool.close():
            await channel.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def _limits(self, call: Call) -> Limits:
        return self._pool.limits or (await self._describe(call)).limits

    async def _describe(self, call: Call) -> ServerInfo:
        retries = Retries(call)
        while True:
            try:
                with self._pool.lease() as connection:
                    response = await connection.stub.ListModels(
                        pb.ListModelsRequest(), timeout=call.time_left(), metadata=self._metadata
                    )
            except grpc.RpcError as failure:
                await asyncio.sleep(retries.pause_after(failure, connection))
            else:
                info = messages.info_of(response)
                self._pool.limits = info.limits
                return info

    async def _send(self, batch: Batch) -> list[Result]:
        while not batch.done:
            try:
                with self._pool.lease() as connection:
                    response = await connection.detect(
                        batch.request(), timeout=batch.call.time_left(), metadata=self._metadata
                    )
                pause = batch.answered(response)
            except grpc.RpcError as failure:
                pause = batch.failed(failure, connection)
            if pause:
                await asyncio.sleep(pause)
        return batch.results

    async def _send_frame(self, batch: Batch) -> list[Result]:
        try:
            await self._send(batch)
        except DetectError as error:
            batch.give_up(error)
        return batch.results


def _in_memory(images: object) -> bool:
    """Whether reading them is too quick to be worth a thread."""
    sources = images if isinstance(images, list | tuple) else [images]
    contents = (source.content if isinstance(source, Image) else source for source in sources)
    return all(isinstance(content, bytes | RawPixels) for content in contents)


async def _pull(items: Iterator[Item], blocking: bool) -> AsyncIterator[Item]:
    def step() -> Item | None:
        return next(items, None)

    while (item := await asyncio.to_thread(step) if blocking else step()) is not None:
        yield item


async def _read_frames(
    frames: Iterable[Source] | AsyncIterable[Source], limits: Limits
) -> AsyncIterator[Image | Result]:
    if not isinstance(frames, AsyncIterable):
        items = (read(frame, index, limits) for index, frame in enumerate(each_source(frames)))
        async for item in _pull(items, blocking=True):
            yield item
        return
    index = 0
    async for frame in frames:
        if _in_memory(frame):
            yield read(frame, index, limits)
        else:
            yield await asyncio.to_thread(read, frame, index, limits)
        index += 1


async def _feed(
    frames: AsyncIterator[Image | Result], window: Window[Answer], changed: asyncio.Condition
) -> None:
    try:
        async for frame in frames:
            async with changed:
                window.offer(frame)
                changed.notify_all()
                await changed.wait_for(window.wants_frame)
            await asyncio.sleep(0)  # a source that never waits must not starve the requests
    except Exception as error:  # raised in the caller's task, after the results before it
        window.source_error = error
    async with changed:
        window.ended = True
        changed.notify_all()


async def _cancel(tasks: Sequence[asyncio.Task[object]]) -> None:
    for task in tasks:
        task.cancel()
    if tasks:
        await asyncio.gather(*tasks, return_exceptions=True)

"""The asyncio client.

It awaits the futures of blocking channels. A call of `grpc.aio` ends only while its event loop
runs, so a fork from that loop could not wait for it.
"""

import asyncio
from collections import deque
from collections.abc import AsyncIterable, AsyncIterator, Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, Self, TypeVar

import grpc

from ssdserve.calls.frame_window import Window
from ssdserve.calls.sources import Source, Sources
from ssdserve.client import messages
from ssdserve.client.calls import Batch, Call, Retries, read, read_each, split
from ssdserve.client.connection import DEFAULT_ADDRESS, Security
from ssdserve.client.pool import Pool
from ssdserve.errors import DetectError
from ssdserve.info import ServerInfo
from ssdserve.inputs import Image, RawPixels
from ssdserve.limits import Limits
from ssdserve.results import Result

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
        self._pool = Pool(address, connections, security.channel)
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
        limits = await self._limits(call)
        batches = split(call, template, read_each(images, limits), limits)
        answers: deque[Answer] = deque()
        try:
            async for batch in _pull(batches, blocking=not _in_memory(images)):
                answers.append(asyncio.create_task(self._send(batch)))
                while answers and (len(answers) >= call.pool.width or answers[0].done()):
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
        max_in_flight: int | None = None,
        drop_stale: bool = False,
        **options: Any,
    ) -> AsyncIterator[Result]:
        """As `Client.stream`; `frames` may be asynchronous."""
        template = messages.request_template(model, options)
        limits = await self._limits(self._call.within(timeout))
        call = self._call.for_frames(drop_stale)

        def submit(group: list[Image | Result]) -> Answer:
            batches = list(split(call.within(timeout), template, group, limits))
            return asyncio.create_task(self._send_frames(batches))

        window = Window(max_in_flight, drop_stale, submit)
        changed = asyncio.Condition()
        feeder = asyncio.create_task(_feed(_read_frames(frames, limits), window, changed))
        try:
            while True:
                async with changed:
                    await changed.wait_for(window.has_news)
                if not window.tickets:
                    break
                results = await window.tickets[0]
                async with changed:
                    window.advance()
                    changed.notify_all()
                for result in results:
                    yield result
            if window.source_error is not None:
                raise window.source_error
        finally:
            await _cancel([feeder, *window.tickets])

    async def list_models(self, timeout: float | None = None) -> ServerInfo:
        """The server's models, device and limits."""
        return await self._describe(self._call.within(timeout))

    async def close(self) -> None:
        self._pool.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def _limits(self, call: Call) -> Limits:
        return call.pool.limits or (await self._describe(call)).limits

    async def _describe(self, call: Call) -> ServerInfo:
        retries = Retries(call)
        while True:
            connection, future = call.pool.start(
                lambda c: c.list_models.future(b"", call.time_left(), self._metadata)
            )
            try:
                response = await _reply(future)
            except grpc.RpcError as failure:
                await asyncio.sleep(retries.pause_after(failure, connection))
            else:
                info = messages.info_of(response)
                call.pool.limits = info.limits
                return info

    async def _send(self, batch: Batch) -> list[Result]:
        while not batch.done:
            connection, future = batch.start(self._metadata)
            try:
                pause = batch.answered(await _reply(future))
            except grpc.RpcError as failure:
                pause = batch.failed(failure, connection)
            if pause:
                await asyncio.sleep(pause)
        return batch.results

    async def _send_frames(self, batches: list[Batch]) -> list[Result]:
        for batch in batches:
            try:
                await self._send(batch)
            except DetectError as error:
                batch.give_up(error)
        return [result for batch in batches for result in batch.results]


async def _reply(future: Any) -> Any:
    loop, ended = asyncio.get_running_loop(), asyncio.Event()

    def wake(_: object) -> None:
        with suppress(RuntimeError):  # the loop is closed
            loop.call_soon_threadsafe(ended.set)

    future.add_done_callback(wake)
    try:
        await ended.wait()
        return future.result()
    finally:
        future.cancel()


def _in_memory(images: object) -> bool:
    """Whether reading them is too quick to be worth a thread."""
    sources = images if isinstance(images, list | tuple) else [images]
    contents = (source.content if isinstance(source, Image) else source for source in sources)
    return all(isinstance(content, bytes | RawPixels) for content in contents)


async def _in_thread(work: Callable[[], Item]) -> Item:
    try:
        answer = asyncio.get_running_loop().run_in_executor(None, work)
    except RuntimeError:  # executors take no work once the main thread has ended
        return work()
    return await answer


async def _pull(items: Iterator[Item], blocking: bool) -> AsyncIterator[Item]:
    def step() -> Item | None:
        return next(items, None)

    while (item := await _in_thread(step) if blocking else step()) is not None:
        yield item


async def _read_frames(
    frames: Iterable[Source] | AsyncIterable[Source], limits: Limits
) -> AsyncIterator[Image | Result]:
    if not isinstance(frames, AsyncIterable):
        async for item in _pull(read_each(frames, limits), blocking=True):
            yield item
        return
    index = 0
    async for frame in frames:
        if _in_memory(frame):
            yield read(frame, index, limits)
        else:
            yield await _in_thread(partial(read, frame, index, limits))
        index += 1


async def _feed(
    frames: AsyncIterator[Image | Result],
    window: Window[Image | Result, Answer],
    changed: asyncio.Condition,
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

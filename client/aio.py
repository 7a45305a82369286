"""The asyncio client. It takes the same steps as `Client`, and awaits where that blocks.

It uses blocking channels. A call of `grpc.aio` ends only while its event loop runs, so a fork from
that loop could not wait for it.
"""

import asyncio
from collections.abc import AsyncGenerator, AsyncIterable, AsyncIterator, Iterable, Sequence
from concurrent.futures import Future
from contextlib import aclosing, suppress
from functools import partial
from os import PathLike
from typing import Any, Self, TypeVar

from ssdserve.calls.sources import Source, Sources
from ssdserve.calls.steps import WAITERS, FrameStream, Steps, batches_of, detect_steps
from ssdserve.calls.transport import CallSettings
from ssdserve.client.connection import DEFAULT_ADDRESS, Security
from ssdserve.client.transport import GrpcTransport
from ssdserve.info import ServerInfo
from ssdserve.inputs import Image, RawPixels
from ssdserve.results import Result, ResultBatch

T = TypeVar("T")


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
        self._transport = GrpcTransport(address, security, connections, retry_seconds)

    async def submit(
        self,
        images: Sources,
        model: str | None = None,
        timeout: float | None = None,
        **options: Any,
    ) -> ResultBatch:
        """The results as columns. Cancelling the task that awaits them ends the work."""
        batches = await self._detect(images, CallSettings.of(model, timeout, options))
        return ResultBatch.join([batch async for batch in batches] or [ResultBatch.failed([], [])])

    async def detect(
        self,
        images: Sources,
        model: str | None = None,
        timeout: float | None = None,
        **options: Any,
    ) -> list[Result]:
        """One result an image, in order. A bad image fails alone; a bad request raises."""
        batches = await self._detect(images, CallSettings.of(model, timeout, options))
        return [result async for batch in batches for result in batch]

    async def detect_iter(
        self,
        images: Sources,
        model: str | None = None,
        timeout: float | None = None,
        **options: Any,
    ) -> AsyncIterator[Result]:
        """As `detect`, in flat memory however many images there are."""
        call = CallSettings.of(model, timeout, options)
        async with aclosing(await self._detect(images, call)) as batches:
            async for batch in batches:
                for result in batch:
                    yield result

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
        call = CallSettings.of(model, timeout, options)
        await self._learn_limits(call)
        stream = FrameStream(self._transport, call, timeout, max_in_flight, drop_stale)
        feeder = None
        if isinstance(frames, AsyncIterable):
            feeder = asyncio.create_task(_feed(stream, frames))
        else:
            stream.feed(frames)
        try:
            async with aclosing(_awaited(stream.steps(), blocking=False)) as batches:
                async for batch in batches:
                    for result in batch:
                        yield result
        finally:
            if feeder is not None:
                feeder.cancel()
                await asyncio.wait([feeder])

    async def list_models(self, timeout: float | None = None) -> ServerInfo:
        """The server's models, device and limits."""
        call = CallSettings.of(None, timeout, {})
        return await _result_of(WAITERS.submit(partial(self._transport.info, call)))

    async def close(self) -> None:
        self._transport.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def _learn_limits(self, call: CallSettings) -> None:
        if self._transport.known_batching is None:
            await self.list_models(call.time_left())

    async def _detect(
        self, images: Sources, call: CallSettings
    ) -> AsyncGenerator[ResultBatch, None]:
        await self._learn_limits(call)
        batches, batching = batches_of(self._transport, images, call)
        steps = detect_steps(self._transport.start, batches, call, batching)
        sources = images if isinstance(images, list | tuple) else [images]
        return _awaited(steps, not all(_is(_READ_LATER, source) for source in sources))


_IN_MEMORY = bytes, RawPixels
_READ_LATER = *_IN_MEMORY, str, PathLike  # a list's files are read by the threads that send them


def _is(kinds: tuple[type, ...], source: object) -> bool:
    return isinstance(source.content if isinstance(source, Image) else source, kinds)


async def _awaited(steps: Steps, blocking: bool) -> AsyncGenerator[ResultBatch, None]:
    """If a step may be `blocking`, it is taken on a thread."""
    taking: Future[Any] | None = None
    try:
        while True:
            if blocking:
                step = await _result_of(taking := WAITERS.submit(partial(next, steps, None)))
            else:
                step = next(steps, None)
            if step is None:
                return
            if isinstance(step, Future):
                await _ended(step)
            else:
                yield step
    finally:
        if taking is None:
            steps.close()
        else:  # a generator cannot be closed while it runs
            taking.add_done_callback(lambda _: steps.close())


async def _ended(future: Future[Any]) -> None:
    """Unlike `asyncio.wrap_future`, it leaves the future's error and cancellation to its owner."""
    loop, ended = asyncio.get_running_loop(), asyncio.Event()

    def wake(_: object) -> None:
        with suppress(RuntimeError):  # the loop is closed
            loop.call_soon_threadsafe(ended.set)

    future.add_done_callback(wake)
    await ended.wait()


async def _result_of(future: Future[T]) -> T:
    await _ended(future)
    return future.result()


async def _feed(stream: FrameStream, frames: AsyncIterable[Source]) -> None:
    try:
        async for frame in frames:
            offer = partial(stream.offer, frame)
            room = offer() if _is(_IN_MEMORY, frame) else await _result_of(WAITERS.submit(offer))
            # A source that never waits must not starve the consumer.
            await (_ended(room) if room else asyncio.sleep(0))
    except Exception as error:
        stream.window.end(error)
    stream.window.end()

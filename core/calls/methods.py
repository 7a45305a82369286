"""The methods that `Client` and `Detector` share."""

from collections.abc import Iterable, Iterator
from concurrent.futures import Future
from contextlib import closing
from itertools import chain, islice
from typing import Any, Self

from ssdserve.calls.batching import Batching
from ssdserve.calls.sources import Source, Sources
from ssdserve.calls.steps import FrameStream, Steps, batches_of, detect_steps, start_all, waited
from ssdserve.calls.transport import CallSettings, Transport
from ssdserve.info import ServerInfo
from ssdserve.results import Result, ResultBatch


class Caller:
    """A `Client` or a `Detector`. Threads may share one."""

    def __init__(self, transport: Transport) -> None:
        self._transport = transport

    def submit(
        self,
        images: Sources,
        model: str | None = None,
        timeout: float | None = None,
        **options: Any,
    ) -> Future[ResultBatch]:
        """Starts on the images, and does not wait. Cancelling the future ends the work."""
        call = CallSettings.of(model, timeout, options)
        batches, batching = batches_of(self._transport, images, call, ramp=False)
        return start_all(self._transport.start, batches, call, batching)

    def detect(
        self,
        images: Sources,
        model: str | None = None,
        timeout: float | None = None,
        **options: Any,
    ) -> list[Result]:
        """One result an image, in order. A bad image fails alone; a bad request raises."""
        call = CallSettings.of(model, timeout, options)
        batches, batching = batches_of(self._transport, images, call)
        first = list(islice(batches, 2))
        if len(first) == 1:
            return list(self._transport.answer(first[0], call))
        steps = detect_steps(self._transport.start, chain(first, batches), call, batching)
        return list(chain.from_iterable(waited(steps)))

    def detect_iter(
        self,
        images: Sources,
        model: str | None = None,
        timeout: float | None = None,
        **options: Any,
    ) -> Iterator[Result]:
        """As `detect`, in flat memory however many images there are."""
        call = CallSettings.of(model, timeout, options)
        batches, batching = batches_of(self._transport, images, call)
        yield from _each_result(detect_steps(self._transport.start, batches, call, batching))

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
        """Each frame's result, in order and as soon as it is there. `timeout` is for each frame.

        A thread reads `frames`. With `drop_stale` it never waits, and of the frames that find no
        place only the newest is kept. An outage fails frames, not the stream.
        """
        call = CallSettings.of(model, timeout, options)
        stream = FrameStream(self._transport, call, timeout, max_in_flight, drop_stale)
        stream.feed(frames)
        yield from _each_result(stream.steps())

    def list_models(self, timeout: float | None = None) -> ServerInfo:
        """The models, the device and the limits."""
        return self._transport.info(CallSettings.of(None, timeout, {}))

    def batching(self) -> Batching:
        """How large one `submit` should be, and how many to keep under way."""
        return self._transport.batching(CallSettings())

    def close(self) -> None:
        self._transport.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def _each_result(steps: Steps) -> Iterator[Result]:
    with closing(waited(steps)) as batches:
        yield from chain.from_iterable(batches)

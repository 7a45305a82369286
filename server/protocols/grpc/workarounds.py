"""What grpcio 1.84 makes us do. Each workaround says when it can go."""

import asyncio
import logging
import math
import random
import time
from collections.abc import Callable, Coroutine
from contextlib import suppress
from functools import partial
from typing import Any, NoReturn, TypeAlias

import grpc

from ssdserve.errors import DetectError, ErrorCode
from ssdserve.limits import MIB, Limits
from ssdserve.server.frontend.admission import too_many_uploads
from ssdserve.server.frontend.call import drop_frames
from ssdserve.server.system.malloc import heap_bytes

log = logging.getLogger(__name__)

Context: TypeAlias = grpc.aio.ServicerContext

_TICK_SECONDS = 0.1
_STREAMS_SECONDS = 1  # by when a burst of single calls has passed
_STUCK_SECONDS = 5
_LEAST_BYTES = 512 * MIB
_CANCELLING_SECONDS = 0.1

# gRPC logs a traceback when it cannot answer a call that it has itself just ended. This can go
# when tests/server/protocols/grpc/test_grpc_log.py passes without it.
logging.getLogger("grpc._cython.cygrpc").addFilter(
    lambda r: not (r.exc_info and isinstance(r.exc_info[1], grpc.aio.InternalError))
)


class MessageReader:
    """Reads messages, and gives some up if those that are still arriving outgrow their memory.

    gRPC holds a message until it is whole, for any number of calls at once. The heap tells how
    much they hold together, though not which holds it. This can go when Python can give a server
    a resource quota, as C++ can.
    """

    def __init__(
        self,
        limits: Limits,
        accounted_bytes: Callable[[], int],
        ceiling: int | None = None,
        seconds: float = math.inf,
    ) -> None:
        """`accounted_bytes` is the part of the heap that other limits bound. A single call's
        message has `seconds` to arrive."""
        self._most_bytes = max(
            8 * limits.max_queued_bytes, 4 * limits.max_request_bytes, _LEAST_BYTES
        )
        self._most_bytes = min(self._most_bytes, ceiling or self._most_bytes)
        self._seconds = seconds
        self._accounted_bytes = accounted_bytes
        self._full = False
        # When each read began: those of single calls, and those of streams.
        self._reads: tuple[dict[asyncio.Future[Any], float], ...] = {}, {}

    def check(self) -> None:
        if self._full:
            raise too_many_uploads()

    async def read(self, context: Context, stream: bool = False) -> Any:
        """None at the end of the call's messages. Raises OVERLOADED if it is given up.

        grpcio frees an operation's memory only if it succeeds while it is awaited, so a cancelled
        read loses the message that then arrives. That looks like grpc/grpc#43360. So the read is
        driven from here, and always to its end. It can be simply awaited when
        `test_a_message_that_arrives_after_its_read_was_cancelled_is_freed` passes with that.
        """
        reads, operation = self._reads[stream], context.read()
        while True:
            try:
                event = operation.send(None)
            except StopIteration as end:
                return None if end.value is grpc.aio.EOF else end.value
            arrival = event.get_loop().create_future()
            event.add_done_callback(partial(_arrived, arrival, operation))
            reads[arrival] = time.monotonic()
            try:
                await arrival
            except BaseException:
                if event.done():
                    _run_out(operation)
                raise
            finally:
                del reads[arrival], arrival  # an error's frames would hold it, and it the error

    async def watch(self) -> str:
        """Returns, with the cause, if the memory cannot be won back: gRPC cannot end a call whose
        replies go unread. Refusing new calls comes first, since it empties the line in gRPC."""
        at_rest, ticks = heap_bytes(), 0
        while ticks * _TICK_SECONDS < _STUCK_SECONDS:
            await asyncio.sleep(_TICK_SECONDS)
            self._end_overdue()
            self._full = heap_bytes() - at_rest - self._accounted_bytes() > self._most_bytes
            ticks = ticks + 1 if self._full else 0
            if ticks > 1:
                self._give_up_some(streams_too=ticks * _TICK_SECONDS > _STREAMS_SECONDS)
        return f"unfinished calls held over {self._most_bytes // MIB} MiB and could not be ended"

    def _end_overdue(self) -> None:
        before = time.monotonic() - self._seconds
        for read, began in self._reads[0].items():  # oldest first
            if began > before:
                break
            if not read.done():
                message = f"the request did not arrive within {self._seconds:g} s"
                read.set_exception(DetectError(ErrorCode.DEADLINE_EXCEEDED, message))

    def _give_up_some(self, streams_too: bool) -> None:
        """By lot: the oldest may be stalled or nearly done. Streams go last, as most are idle."""
        before = time.monotonic() - _TICK_SECONDS
        for reads in self._reads[: 1 + streams_too]:
            slow = [read for read, began in reads.items() if began < before and not read.done()]
            if slow:
                chosen = random.sample(slow, (len(slow) + 1) // 2)
                for read in chosen:
                    read.set_exception(too_many_uploads())
                log.warning(
                    "uploads hold over %d MiB; ending %d", self._most_bytes // MIB, len(chosen)
                )
                return


def _arrived(arrival: asyncio.Future[None], operation: Coroutine[Any, Any, Any], _: object) -> None:
    if arrival.done():
        _run_out(operation)
    else:
        arrival.set_result(None)


def _run_out(operation: Coroutine[Any, Any, Any]) -> None:
    """For a read that has ended, and that nobody wants. It may be done twice."""
    with suppress(Exception):
        operation.send(None)


async def wait_for_cancellation() -> None:
    """For a call that ended before its message. As a rule it was cancelled or expired, and gRPC is
    about to cancel this task; it never frees a status that it could not send. This can go with
    the leak that `MessageReader.read` avoids."""
    await asyncio.sleep(_CANCELLING_SECONDS)


async def abort(context: Context, *status: Any) -> NoReturn:
    """gRPC keeps the exception that ends a call in that call, which the handler's frame holds in
    turn, images and all. This can go when `context.abort` makes no such cycle."""
    try:
        await context.abort(*status)
    except BaseException as ending:
        asyncio.get_running_loop().call_soon(drop_frames, ending)
        raise
    raise AssertionError("abort returned")

"""What every gRPC method does around its work: the token, early refusal, parsing, statuses."""

import asyncio
from collections.abc import Callable, Coroutine
from typing import Any, NoReturn, TypeVar

import grpc
from google.protobuf.message import Message

from ssdserve.errors import CODE_TRAILER, DetectError, ErrorCode, grpc_status, invalid
from ssdserve.server.frontend.call import drop_frames
from ssdserve.server.frontend.service import Service
from ssdserve.server.protocols.auth import Tokens, bearer_token
from ssdserve.server.protocols.grpc.arrivals import Arrivals
from ssdserve.server.protocols.grpc.backlog import MARKER_PEER, Backlog
from ssdserve.server.protocols.grpc.workarounds import Context, Reader
from ssdserve.server.settings import Access

M = TypeVar("M")
Answer = Callable[[bytes, Context], Coroutine[Any, Any, Message]]

_DETAILS_BYTES = 2000  # percent-encoded, they must still fit in 8 kB of trailers
_CANCELLING_SECONDS = 0.1


class Gate:
    def __init__(self, service: Service, access: Access, backlog: Backlog, reader: Reader) -> None:
        self.draining = asyncio.Event()
        self._service = service
        self._tokens = Tokens(access.tokens)
        self._mutual_tls = access.client_ca is not None
        self._backlog = backlog
        self._reader = reader
        self._arrivals = Arrivals(service)

    async def authenticate(self, context: Context) -> None:
        if self._mutual_tls and context.peer().startswith(MARKER_PEER):  # that socket has no TLS
            error = DetectError(ErrorCode.UNAUTHENTICATED, "a client certificate is required")
            await abort(context, self._service.refused(error))
        if self._tokens:
            header = dict(context.invocation_metadata() or ()).get("authorization", "")
            try:
                self._tokens.check(bearer_token(header))
            except DetectError as error:
                await abort(context, self._service.refused(error))

    async def receive(self, context: Context, read: Callable[[bytes], tuple[M, int]]) -> M:
        """The one message of a call that brings images. `read` also counts them.

        Such a method is registered as client-streaming, which is the same on the wire as unary
        but starts on the headers: a call that will be refused is refused before it is read.
        """
        await self.authenticate(context)
        try:
            self._backlog.check()
            self._reader.check()
            self._service.check_room()
            with self._arrivals.admitted(peer := context.peer()):
                data = await self._reader.read(context)
            if data is None:
                # As a rule it was cancelled, or expired, while it arrived, and gRPC is about to
                # cancel this task. It would never free a status that it could not send.
                await asyncio.sleep(_CANCELLING_SECONDS)
                raise invalid("the call has no request")
            request, images = read(data)
            self._backlog.took(images, len(data))
            self._arrivals.learn(peer, images, len(data))
            return request
        except asyncio.CancelledError:
            self._service.recorder.count("requests", "cancelled")
            raise
        except DetectError as error:
            await abort(context, self._service.refused(error))

    async def question(self, context: Context) -> Any:
        """The next message of a call that brings no images, or None. Its method is client-streaming
        too, since gRPC would otherwise do the reading, out of our reach."""
        try:
            return await self._reader.read(context)
        except DetectError as error:
            await abort(context, self._service.refused(error))

    async def stream(self, context: Context, answer: Answer) -> None:
        await self.authenticate(context)
        try:
            self._reader.check()
            finished = await answer_in_order(context, self._reader, answer, self.draining)
        except DetectError as error:
            await abort(context, self._service.refused(error))
        if not finished:
            await abort(context, DetectError(ErrorCode.UNAVAILABLE, "the server is stopping"))


async def abort(context: Context, error: DetectError) -> NoReturn:
    details = error.message.encode()
    if len(details) > _DETAILS_BYTES:
        details = details[:_DETAILS_BYTES] + b" ..."
    status = grpc.StatusCode[grpc_status(error.code)]
    trailers = ((CODE_TRAILER, str(error.code)),)
    try:
        await context.abort(status, details.decode(errors="ignore"), trailers)
    except BaseException as ending:
        # gRPC keeps this exception in the call, which the handler's frame holds in turn.
        asyncio.get_running_loop().call_soon(drop_frames, ending)
        raise
    raise AssertionError("abort returned")


# Messages of one stream that are read and not yet written back. Beyond them, HTTP/2's flow
# control holds the sender.
_WINDOW = 16


async def answer_in_order(
    context: Context, messages: Reader, answer: Answer, draining: asyncio.Event
) -> bool:
    """False if `draining` cut it short. `answer` puts a bad message's error in its reply, so that
    the stream goes on."""
    answers: asyncio.Queue[asyncio.Task[Message] | None] = asyncio.Queue()
    window = asyncio.Semaphore(_WINDOW)

    async def read() -> None:
        while (
            await window.acquire()
            and (data := await messages.read(context, stream=True)) is not None
        ):
            answers.put_nowait(asyncio.create_task(answer(data, context)))
            del data

    reader = asyncio.create_task(read())
    reader.add_done_callback(lambda _: answers.put_nowait(None))
    # A stream never ends by itself, so a draining server stops reading and answers the rest.
    stopper = asyncio.create_task(draining.wait())
    stopper.add_done_callback(lambda _: reader.cancel())
    try:
        while reply := await answers.get():
            await context.write(await reply)
            window.release()
        if reader.cancelled():
            return False
        reader.result()
        return True
    finally:
        stopper.cancel()
        reader.cancel()
        while not answers.empty():
            if unsent := answers.get_nowait():
                unsent.cancel()

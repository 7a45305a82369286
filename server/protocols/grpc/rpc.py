"""What every gRPC method does around its work: the token, early refusal, reading, statuses."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Any, NoReturn

import grpc
from google.protobuf.message import Message

from ssdserve.errors import CODE_TRAILER, DetectError, ErrorCode, grpc_status, invalid
from ssdserve.server.frontend.call import Call, Reply
from ssdserve.server.frontend.service import Request, Service
from ssdserve.server.protocols.auth import Tokens, bearer_token
from ssdserve.server.protocols.grpc.backlog import MARKER_PEER, Backlog
from ssdserve.server.protocols.grpc.workarounds import (
    Context,
    MessageReader,
    abort,
    wait_for_cancellation,
)

# A protocol's reading of one message: the call, and how to write its reply. It sets `request.id`.
Translate = Callable[
    [bytes, Request, float | None], tuple[Call, Callable[[Reply], Message | bytes]]
]
Failure = Callable[[str, DetectError], Message]  # a stream's reply, from the request's id

_DETAILS_BYTES = 2000  # percent-encoded, they must still fit in 8 kB of trailers
# Messages of one stream that are read and not yet written back. Beyond them, HTTP/2's flow
# control holds the sender.
_WINDOW = 16


class Methods:
    """Makes method handlers. All are client-streaming, which is the same on the wire as unary but
    starts on the headers: a call can be refused unread, and `MessageReader` reads every
    message."""

    def __init__(
        self,
        service: Service,
        tokens: Tokens,
        mutual_tls: bool,
        backlog: Backlog,
        reader: MessageReader,
    ) -> None:
        self.draining = asyncio.Event()
        self._service = service
        self._tokens = tokens
        self._mutual_tls = mutual_tls
        self._backlog = backlog
        self._reader = reader

    def unary(self, name: str, translate: Translate) -> grpc.RpcMethodHandler:
        async def handle(_: object, context: Context) -> Message | bytes:
            try:
                with self._service.request() as request:
                    self._trace(name, request, context)
                    self._authenticate(context)
                    self._backlog.check()
                    self._reader.check()
                    self._service.admission.check_room()
                    if (data := await self._reader.read(context)) is None:
                        await wait_for_cancellation()
                        raise invalid("the call has no request")
                    call, respond = translate(data, request, context.time_remaining())
                    self._backlog.took(len(call.images.ids), len(data))
                    del data  # the call holds all that is needed
                    request.reply = await self._service.submit(call, request)
                    return respond(request.reply)
            except DetectError as error:
                await fail(context, error)

        return grpc.stream_unary_rpc_method_handler(handle, None, _serialise)

    def stream(self, name: str, translate: Translate, failure: Failure) -> grpc.RpcMethodHandler:
        def begin(data: bytes, context: Context) -> _Answer:
            answer = _Answer(self._service.request(), failure)
            try:
                self._trace(name, answer.request, context)
                call, answer.respond = translate(data, answer.request, context.time_remaining())
                answer.reply = self._service.submit(call, answer.request)
            except Exception as error:
                answer.fail(error)
            return answer

        async def handle(_: object, context: Context) -> None:
            version = self._tokens.version

            async def read() -> _Answer | None:
                nonlocal version
                data = await self._reader.read(context, stream=True)
                if version != self._tokens.version:  # a reload may have removed its token
                    version = self._tokens.version
                    self._authenticate(context)
                return None if data is None else begin(data, context)

            try:
                self._authenticate(context)
                self._reader.check()
                if await _answer_in_order(context, read, self.draining):
                    return
            except DetectError as error:
                await self._refuse(context, error)
            await fail(context, DetectError(ErrorCode.UNAVAILABLE, "the server is stopping"))

        return grpc.stream_stream_rpc_method_handler(handle, None, _serialise)

    def question(self, answer: Callable[[bytes], Message]) -> grpc.RpcMethodHandler:
        """A method that brings no images."""

        async def handle(_: object, context: Context) -> Message | bytes:
            try:
                self._authenticate(context)
                return answer(await self._reader.read(context) or b"")
            except DetectError as error:
                await self._refuse(context, error)

        return grpc.stream_unary_rpc_method_handler(handle, None, _serialise)

    async def read(self, context: Context) -> Any:
        """The next message of a standard service, or None."""
        try:
            return await self._reader.read(context)
        except DetectError as error:
            await self._refuse(context, error)

    def _trace(self, method: str, request: Request, context: Context) -> None:
        if tracer := self._service.tracer:
            request.span = tracer.begin_grpc(method, dict(context.invocation_metadata() or ()))

    def _authenticate(self, context: Context) -> None:
        if self._mutual_tls and context.peer().startswith(MARKER_PEER):  # that socket has no TLS
            raise DetectError(ErrorCode.UNAUTHENTICATED, "a client certificate is required")
        if self._tokens:
            header = dict(context.invocation_metadata() or ()).get("authorization", "")
            self._tokens.check(bearer_token(header))

    async def _refuse(self, context: Context, error: DetectError) -> NoReturn:
        self._service.request().failed(error)
        await fail(context, error)


def status_of(error: DetectError) -> tuple[grpc.StatusCode, str, tuple[tuple[str, str], ...]]:
    """The code, details and trailers of a failed call."""
    details = error.message.encode()
    if len(details) > _DETAILS_BYTES:
        details = details[:_DETAILS_BYTES] + b" ..."
    trailers = ((CODE_TRAILER, str(error.code)),)
    return grpc.StatusCode[grpc_status(error.code)], details.decode(errors="ignore"), trailers


async def fail(context: Context, error: DetectError) -> NoReturn:
    await abort(context, *status_of(error))


def _serialise(message: Any) -> bytes:
    return message if type(message) is bytes else message.SerializeToString()


class _Answer:
    """To one message of a stream. Any error goes in its reply, so that the stream goes on."""

    respond: Callable[[Reply], Message | bytes]
    reply: asyncio.Future[Reply] | None = None
    _refusal: Message

    def __init__(self, request: Request, failure: Failure) -> None:
        self.request, self._failure = request, failure

    def fail(self, error: Exception) -> None:
        try:
            with self.request:
                raise error
        except DetectError as named:
            self._refusal = self._failure(self.request.id, named)

    async def message(self) -> Message | bytes:
        if self.reply is None:
            return self._refusal
        try:
            with self.request:
                self.request.reply = await self.reply
                return self.respond(self.request.reply)
        except DetectError as error:
            return self._failure(self.request.id, error)

    def abandon(self) -> None:
        if self.reply is not None:
            self.reply.cancel()
            with suppress(DetectError, asyncio.CancelledError), self.request:
                self.request.reply = self.reply.result()


async def _answer_in_order(
    context: Context, read_next: Callable[[], Awaitable[_Answer | None]], draining: asyncio.Event
) -> bool:
    """False if `draining` cut it short."""
    answers: asyncio.Queue[_Answer | None] = asyncio.Queue()
    window = asyncio.Semaphore(_WINDOW)

    async def read() -> None:
        while await window.acquire() and (answer := await read_next()):
            answers.put_nowait(answer)

    reader = asyncio.create_task(read())
    reader.add_done_callback(lambda _: answers.put_nowait(None))
    # A stream never ends by itself, so a draining server stops reading and answers the rest.
    stopper = asyncio.create_task(draining.wait())
    stopper.add_done_callback(lambda _: reader.cancel())
    try:
        while answer := await answers.get():
            await context.write(await answer.message())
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
                unsent.abandon()

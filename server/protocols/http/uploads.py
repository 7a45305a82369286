"""Reads a request's images and fields, and refuses it as early as it can be refused."""

import asyncio
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Iterator
from contextlib import aclosing
from dataclasses import dataclass, field
from typing import Any

from aiohttp import HttpVersion11, StreamReader, hdrs, web
from multipart import MultipartError, MultipartSegment, PushMultipartParser, parse_options_header

from ssdserve.errors import DetectError, ErrorCode, invalid, quoted
from ssdserve.inputs import Image
from ssdserve.limits import ENVELOPE_BYTES, MIB
from ssdserve.server.frontend.admission import Admission, too_many_uploads
from ssdserve.server.protocols.auth import Tokens, bearer_token
from ssdserve.server.protocols.http.encodings import decoded

_IMAGE = "image"
_KEY = "api_key"
_MOST_FIELDS = 64
_BYTES_BEFORE_KEY = 16 * MIB  # some DeepStack clients send their key after the image
LEAST_HEADWAY = 32 << 10  # bytes, within each stretch of the server's patience


@dataclass
class Upload:
    images: list[Image[Any]] = field(default_factory=list)
    fields: dict[str, str] = field(default_factory=dict)
    is_form: bool = True


class Uploads:
    """Reads bodies for all routes."""

    def __init__(self, admission: Admission, tokens: Tokens, patience: float) -> None:
        self._admission = admission
        self._tokens = tokens
        self._patience = patience

    def authenticate(self, request: web.Request) -> None:
        self._tokens.check(bearer_token(request.headers.get(hdrs.AUTHORIZATION, "")))

    async def read(self, request: web.Request, key_in_form: bool = False) -> Upload:
        """A form, or one file. `key_in_form` lets the field `api_key` stand in for the
        Authorization header."""
        awaits_key = (
            key_in_form and bool(self._tokens) and hdrs.AUTHORIZATION not in request.headers
        )
        kind, details = parse_options_header(request.headers.get(hdrs.CONTENT_TYPE, ""))
        if kind != "multipart/form-data":
            if awaits_key:
                raise _no_key()
            body = await self.read_whole(request)
            return Upload([Image(body, "0")] if body else [], is_form=False)
        self._admit(request, awaits_key)
        try:
            async with aclosing(self._chunks(request, awaits_key)) as chunks:
                form = _UploadedForm(details.get("boundary", ""), self._admission)
                return await self._read_form(form, chunks, awaits_key)
        except (MultipartError, UnicodeError) as error:
            raise invalid(f"the body is not valid multipart/form-data: {error}") from None

    async def read_whole(self, request: web.Request) -> bytes:
        self._admit(request, stranger=False)
        async with aclosing(self._chunks(request, stranger=False)) as chunks:
            return b"".join([chunk async for chunk in chunks])

    def _admit(self, request: web.Request, stranger: bool) -> None:
        if not stranger:
            self.authenticate(request)
        self._check_length(request.content_length or 0)
        self._admission.check_room()

    async def _read_form(
        self, form: "_UploadedForm", chunks: AsyncIterator[bytes], awaits_key: bool
    ) -> Upload:
        async for chunk in chunks:
            for name, value in form.feed(chunk):
                if name != _KEY:
                    form.upload.fields[name] = value
                elif awaits_key and value:
                    self._tokens.check(value)
                    awaits_key = False
            if awaits_key and form.size > _BYTES_BEFORE_KEY:
                raise _no_key()
        if awaits_key:
            raise _no_key()
        return form.finish()

    async def _chunks(self, request: web.Request, stranger: bool) -> AsyncGenerator[bytes, None]:
        arrival = _ArrivingBody(request.content, self._patience, self._check_length)
        read = decoded(arrival.read, request.headers.get(hdrs.CONTENT_ENCODING, ""))
        if request.version == HttpVersion11 and hdrs.EXPECT in request.headers:
            await request.writer.write(b"HTTP/1.1 100 Continue\r\n\r\n")
            request.writer.output_size = 0  # else aiohttp takes the reply to have begun
        room, size = self._admission.uploads[stranger], 0
        try:
            while chunk := await read():
                self._check_length(size := size + len(chunk))
                room.grow(arrival.give_up, len(chunk))
                yield chunk
        except web.RequestPayloadError:
            raise invalid("the body breaks HTTP's chunked encoding") from None
        finally:
            room.release(arrival.give_up)

    def _check_length(self, length: int) -> None:
        if length > self._admission.limits.max_request_bytes + ENVELOPE_BYTES:
            self._admission.check_size(0, length)


class _ArrivingBody:
    """One body, which has to keep making headway."""

    def __init__(self, body: StreamReader, patience: float, check: Callable[[int], None]) -> None:
        """`check` is given the size so far."""
        self.size = 0
        self._check = check
        self._body = body
        self._patience = patience
        self._due = 0  # the size that has to be reached by `_deadline`
        self._waiting: asyncio.Timeout | None = None
        self._given_up = False

    async def read(self) -> bytes:
        if self.size >= self._due:
            self._due = self.size + LEAST_HEADWAY
            self._deadline = asyncio.get_running_loop().time() + self._patience
        chunk = self._body.read_nowait()
        try:
            if not (chunk or self._body.at_eof() or self._given_up):
                async with asyncio.timeout_at(self._deadline) as self._waiting:
                    chunk = await self._body.readany()
        except TimeoutError:
            if not self._given_up:
                cause = f"the body stalled: under {LEAST_HEADWAY:,} bytes in {self._patience:g} s"
                raise DetectError(ErrorCode.DEADLINE_EXCEEDED, cause) from None
        finally:
            self._waiting = None
        if self._given_up:
            raise too_many_uploads()
        self.size += len(chunk)
        self._check(self.size)
        return chunk

    def give_up(self) -> None:
        self._given_up = True
        if self._waiting is not None and not self._waiting.expired():
            self._waiting.reschedule(0)


class _UploadedForm:
    def __init__(self, boundary: str, admission: Admission) -> None:
        # Latin-1 keeps a header's bytes as they are, so no file's name can fail its request.
        self._parser = PushMultipartParser(boundary, header_charset="latin-1")
        self._admission = admission
        self._pieces: list[bytes] = []
        self._names: set[str] = set()
        self.upload = Upload()
        self.size = 0

    def feed(self, chunk: bytes) -> Iterator[tuple[str, str]]:
        """Keeps the images, and gives each field that `chunk` completes."""
        self.size += len(chunk)
        for event in self._parser.parse(chunk):
            if isinstance(event, MultipartSegment):
                self._begin(event)
            elif event is not None:
                self._pieces.append(event)
                if self._name != _IMAGE and self._part.bytes_received > ENVELOPE_BYTES:
                    message = f"the field {quoted(self._name)} is over {ENVELOPE_BYTES:,} bytes"
                    raise DetectError(ErrorCode.TOO_LARGE, message)
            else:
                data, self._pieces = b"".join(self._pieces), []
                if self._name == _IMAGE:
                    name = _text(self._part.filename or "") or str(len(self.upload.images))
                    self.upload.images.append(Image(data, name))
                else:
                    yield self._name, data.decode(errors="replace")

    def finish(self) -> Upload:
        self._parser.close()
        return self.upload

    def _begin(self, part: MultipartSegment) -> None:
        self._part, self._name = part, _text(part.name or "")
        if self._name == _IMAGE:
            self._admission.check_size(len(self.upload.images) + 1, 0)
        elif self._name in self._names:
            raise invalid(f"the field {quoted(self._name)} is given twice")
        elif len(self._names) == _MOST_FIELDS:
            raise invalid(f"the form has over {_MOST_FIELDS} fields")
        else:
            self._names.add(self._name)


def _text(header_value: str) -> str:
    return header_value.encode("latin-1").decode(errors="replace")


def _no_key() -> DetectError:
    message = f"the token is missing: send it as the form's `{_KEY}`, before the image"
    return DetectError(ErrorCode.UNAUTHENTICATED, message)

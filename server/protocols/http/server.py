"""One front end's HTTP server: the routes, the page, errors as JSON, and the drain."""

import asyncio
from contextlib import suppress
from importlib.resources import files
from typing import cast

from aiohttp import hdrs, web
from aiohttp.typedefs import Handler

from ssdserve.errors import DetectError, ErrorCode, http_status, invalid, quoted
from ssdserve.server.frontend.service import Service
from ssdserve.server.protocols.auth import Tokens
from ssdserve.server.protocols.http import deepstack, detect, kserve, openapi
from ssdserve.server.protocols.http.connections import Connection, Listener
from ssdserve.server.protocols.http.uploads import LEAST_HEADWAY, Uploads
from ssdserve.server.settings import ServerSettings
from ssdserve.server.system.credentials import Certificates
from ssdserve.server.system.origins import foreign_caller

_PAGE_TYPES = {"html": "text/html", "css": "text/css", "js": "text/javascript"}
_PAGE_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; img-src blob: data:; frame-ancestors 'none'",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-cache",
}
_STATUS_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 503: {"Retry-After": "1"}}


class HttpServer:
    def __init__(self, settings: ServerSettings, service: Service, tokens: Tokens) -> None:
        self._settings = settings
        self._tokens = tokens
        self._service = service
        self._patience = 3 * settings.read_timeout  # for a body or a reply to make headway
        self._draining = False
        self._requests = 0
        self._idle = asyncio.Event()
        self._idle.set()
        app = web.Application(middlewares=[self._attend])
        app.add_routes(self._routes())
        # Cancelled, a handler whose caller hangs up, as Frigate does, frees its work.
        self._runner = web.AppRunner(app, handler_cancellation=True, shutdown_timeout=0.2)
        self._listener = Listener(self._runner, settings.max_connections, settings.read_timeout)

    def use(self, certificates: Certificates) -> None:
        self._listener.tls = certificates.context()

    async def start(self) -> None:
        assert self._settings.http_port is not None
        await self._runner.setup()
        self._listener.start(self._settings.host, self._settings.http_port)

    async def drain(self) -> None:
        # aiohttp's own shutdown stops reading, which would lose the uploads under way.
        self._draining = True
        self._listener.stop()
        await self._idle.wait()
        await self._runner.cleanup()

    def _routes(self) -> list[web.RouteDef]:
        uploads = Uploads(self._service.admission, self._tokens, self._patience)
        ours = detect.HttpApi(self._service, uploads, self._settings.port)
        theirs = deepstack.DeepStackApi(self._service, uploads)
        inference = kserve.InferenceApi(self._service, uploads)
        self._detectors = {ours.detect, theirs.detect, inference.infer}
        posts = {
            "/": ours.detect,
            "/v1/detect": ours.detect,
            "/v2/repository/index": inference.index,
        }
        gets = _page_files() | {
            "/v1/models": ours.models,
            "/openapi.json": _openapi,
            "/health/live": _live,
            "/health/ready": self._ready,
            "/v2": inference.server_metadata,
            "/v2/health/live": _live,
            "/v2/health/ready": inference.ready,
        }
        for prefix in deepstack.PREFIXES:
            posts[prefix + "detection"] = theirs.detect
            posts[prefix + "custom/list"] = gets[prefix + "custom/list"] = theirs.models
            posts[prefix + "custom/{model}"] = theirs.detect
        for path in kserve.MODEL_PATHS:
            gets[path] = inference.model_metadata
            gets[path + "/ready"] = inference.model_ready
            gets[path + "/config"] = inference.model_config
            posts[path + "/infer"] = inference.infer
        return [
            *(web.get(path, run) for path, run in gets.items()),
            *(web.post(path, run, expect_handler=_not_yet) for path, run in posts.items()),
        ]

    async def _ready(self, _: web.Request) -> web.Response:
        if not self._service.ready:
            raise DetectError(ErrorCode.UNAVAILABLE, "no worker is running yet")
        return web.json_response({"ready": True})

    @web.middleware
    async def _attend(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        self._requests += 1
        self._idle.clear()
        connection = cast(Connection, request.protocol)
        connection.begin(request)
        try:
            response = await self._respond(request, handler)
            # A caller that was never told to continue sends no body, and the next request's
            # bytes would be taken for it.
            if self._draining or (hdrs.EXPECT in request.headers and not request.content.is_eof()):
                response.force_close()
            connection.reply(self._patience * (1 + (response.content_length or 0) / LEAST_HEADWAY))
            with suppress(ConnectionError):
                await response.prepare(request)
                await response.write_eof()
            return response
        finally:
            connection.end()
            self._requests -= 1
            if not self._requests:
                self._idle.set()

    async def _respond(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        """Every failure is JSON: Frigate raises on anything else."""
        if not self._tokens:
            header, settings = request.headers.get, self._settings
            host, origin = header(hdrs.HOST), header(hdrs.ORIGIN)
            if cause := foreign_caller(host, origin, settings.host, settings.access.hosts):
                error = DetectError(ErrorCode.UNAUTHENTICATED, cause)
                self._service.request().failed(error)
                return _failure(request, error, 403)
        try:
            if self._draining:
                raise DetectError(ErrorCode.UNAVAILABLE, "the server is stopping")
            if (unrouted := request.match_info.http_exception) is not None:
                return _no_route(request, unrouted)
            if request.path.startswith(
                ("/health/", "/v2/health/")
            ):  # a probe that fails is no refusal
                return await handler(request)
            with self._service.request() as request[detect.REQUEST]:
                tracer = self._service.observer.tracer
                if tracer and request.match_info.handler in self._detectors:
                    request[detect.REQUEST].span = tracer.begin("http", request.headers)
                try:
                    return await handler(request)
                except ConnectionError:
                    raise asyncio.CancelledError from None  # the caller has hung up
        except DetectError as error:
            return _failure(request, error, http_status(error.code))


def _no_route(request: web.Request, error: web.HTTPException) -> web.Response:
    message = f"there is no {request.method} {quoted(request.path)}; try POST /v1/detect"
    response = _failure(request, invalid(message), error.status)
    if allowed := error.headers.get(hdrs.ALLOW):
        response.headers[hdrs.ALLOW] = allowed
    return response


def _failure(request: web.Request, error: DetectError, status: int) -> web.Response:
    if request.path.startswith(deepstack.PREFIXES):
        body = deepstack.error_body(error)
    elif request.path.startswith(kserve.PREFIX):
        body = kserve.error_body(error)
    else:
        body = detect.error_body(error)
    return web.json_response(body, status=status, headers=_STATUS_HEADERS.get(status))


def _page_files() -> dict[str, Handler]:
    return {
        "/" + file.name.removesuffix("index.html"): _page_file(file.read_bytes(), kind)
        for file in files(__package__).joinpath("page").iterdir()
        if (kind := _PAGE_TYPES.get(file.name.rpartition(".")[2]))
    }


def _page_file(body: bytes, kind: str) -> Handler:
    async def send(_: web.Request) -> web.Response:
        return web.Response(body=body, content_type=kind, charset="utf-8", headers=_PAGE_HEADERS)

    return send


async def _openapi(_: web.Request) -> web.Response:
    return detect.json_response(openapi.document())


async def _live(_: web.Request) -> web.Response:
    return web.json_response({"live": True})


async def _not_yet(_: web.Request) -> None:
    """`Expect: 100-continue` is answered when the body is wanted, after the checks."""

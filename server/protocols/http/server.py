"""One front end's HTTP server: the routes, the page, errors as JSON, and the drain."""

import asyncio
import json
from contextlib import suppress
from importlib.resources import files
from typing import TYPE_CHECKING, cast

from aiohttp import hdrs, web
from aiohttp.typedefs import Handler

from ssdserve.errors import DetectError, ErrorCode, http_status, invalid, quoted
from ssdserve.server.frontend.service import Service
from ssdserve.server.protocols.auth import Tokens
from ssdserve.server.protocols.http import deepstack, detect, kserve, openapi, picture
from ssdserve.server.protocols.http.connections import HttpConnection, Listener
from ssdserve.server.protocols.http.uploads import LEAST_HEADWAY, Uploads
from ssdserve.server.protocols.kserve import metadata
from ssdserve.server.settings import ServerSettings
from ssdserve.server.system.credentials import Certificates
from ssdserve.server.system.origins import foreign_caller

if TYPE_CHECKING:
    from ssdserve.server.telemetry.traces import RequestSpan

_PAGE_TYPES = {"html": "text/html", "css": "text/css", "js": "text/javascript"}
_PAGE_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; img-src blob: data:; frame-ancestors 'none'",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-cache",
}
_PROBES = "/health/live", "/health/ready", "/v2/health/live", "/v2/health/ready"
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
        service = self._service
        uploads = Uploads(service.admission, self._tokens, self._patience)
        ours = detect.HttpApi(service, uploads, self._settings.port)
        theirs = deepstack.DeepStackApi(service, uploads)
        inference = kserve.HttpInferenceApi(service, uploads)
        self._traced = {ours.detect, theirs.detect, inference.infer}
        posts = {
            "/": ours.detect,
            "/v1/detect": ours.detect,
            "/v1/picture": picture.PictureApi(service, uploads).picture,
            "/v2/repository/index": inference.question(metadata.repository_index),
        }
        gets = _page_files() | {
            "/v1/models": ours.models,
            "/openapi.json": _file(json.dumps(openapi.document()).encode(), "application/json"),
            "/v2": inference.question(metadata.server_metadata),
            **dict.fromkeys(_PROBES, self._probe),
        }
        for prefix in deepstack.PREFIXES:
            posts[prefix + "detection"] = theirs.detect
            posts[prefix + "custom/list"] = gets[prefix + "custom/list"] = theirs.models
            posts[prefix + "custom/{model}"] = theirs.detect
        for path in ("/v2/models/{model}", "/v2/models/{model}/versions/{version}"):
            gets[path] = inference.question(metadata.model_metadata)
            gets[path + "/ready"] = inference.question(metadata.model_ready)
            gets[path + "/config"] = inference.question(metadata.model_config)
            posts[path + "/infer"] = inference.infer
        return [
            *(web.get(path, run) for path, run in gets.items()),
            *(web.post(path, run, expect_handler=_not_yet) for path, run in posts.items()),
        ]

    async def _probe(self, request: web.Request) -> web.Response:
        """One that fails is no refusal, so it raises nothing."""
        state = request.path.rpartition("/")[2]
        if state == "live" or (self._service.ready and not self._draining):
            return web.json_response({state: True})
        if request.path.startswith(kserve.PREFIX):
            return web.json_response({state: False}, status=kserve.NOT_READY)
        cause = "the server is stopping" if self._draining else "no worker is running yet"
        return _failure(request, DetectError(ErrorCode.UNAVAILABLE, cause), 503)

    @web.middleware
    async def _attend(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        self._requests += 1
        self._idle.clear()
        connection = cast(HttpConnection, request.protocol)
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
        try:
            with self._service.request() as request[detect.REQUEST]:
                self._check_caller(request)
                if (unrouted := request.match_info.http_exception) is not None:
                    return _no_route(request, unrouted)
                span = request[detect.REQUEST].span = self._span(request)
                if self._draining and request.path not in _PROBES:
                    raise DetectError(ErrorCode.UNAVAILABLE, "the server is stopping")
                try:
                    response = await handler(request)
                except ConnectionError:
                    raise asyncio.CancelledError from None  # the caller has hung up
                if span is not None:
                    span.http_status = response.status
                return response
        except DetectError as error:
            foreign = error.code == ErrorCode.UNAUTHENTICATED and not self._tokens
            return _failure(request, error, 403 if foreign else http_status(error.code))

    def _span(self, request: web.Request) -> "RequestSpan | None":
        tracer, match = self._service.tracer, request.match_info
        if tracer is None or match.handler not in self._traced:
            return None
        route = cast(web.AbstractResource, match.route.resource).canonical
        return tracer.begin_http(request.scheme, request.path, route, request.headers)

    def _check_caller(self, request: web.Request) -> None:
        host, origin = request.headers.get(hdrs.HOST), request.headers.get(hdrs.ORIGIN)
        ours = self._settings.host, self._settings.access.hosts
        if not self._tokens and (cause := foreign_caller(host, origin, *ours)):
            raise DetectError(ErrorCode.UNAUTHENTICATED, cause)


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
        "/" + file.name.removesuffix("index.html"): _file(file.read_bytes(), kind)
        for file in files(__package__).joinpath("page").iterdir()
        if (kind := _PAGE_TYPES.get(file.name.rpartition(".")[2]))
    }


def _file(body: bytes, kind: str) -> Handler:
    async def send(_: web.Request) -> web.Response:
        return web.Response(body=body, content_type=kind, charset="utf-8", headers=_PAGE_HEADERS)

    return send


async def _not_yet(_: web.Request) -> None:
    """`Expect: 100-continue` is answered when the body is wanted, after the checks."""

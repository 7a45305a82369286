"""Our own HTTP routes: files in, JSON out."""

from dataclasses import asdict
from typing import Any

from aiohttp import web

from ssdserve.errors import DetectError, http_status, invalid, quoted
from ssdserve.server.frontend.call import Call
from ssdserve.server.frontend.service import Request, Service
from ssdserve.server.protocols.http.uploads import Upload, Uploads
from ssdserve.server.protocols.parameters import amount_of, options_of

REQUEST = web.RequestKey("request", Request)
NO_IMAGE = (
    "there is no image: send a file in the form field `image`, as `curl -F image=@a.jpg` does"
)


class HttpApi:
    def __init__(self, service: Service, uploads: Uploads, grpc_port: int) -> None:
        self._service = service
        self._uploads = uploads
        self._grpc_port = grpc_port

    async def detect(self, request: web.Request) -> web.Response:
        call = _call_of(await self._uploads.read(request), request)
        reply = await self._service.detect(call, request[REQUEST])
        results = reply.results()
        body: dict[str, Any] = {
            "id": call.id,
            "model": reply.model.manifest.name,
            "model_version": reply.model.version,
            "results": [result.to_dict() for result in results],
            "timing": {
                f"{stage}_ms": round(s * 1e3, 3) for stage, s in asdict(reply.timing).items()
            },
        }
        errors = [result.error for result in results if result.error is not None]
        if len(errors) < len(results):
            return web.json_response(body)
        # With nothing but failures, the status says so too, for `curl --fail` and its like.
        return web.json_response(body | error_body(errors[0]), status=http_status(errors[0].code))

    async def models(self, request: web.Request) -> web.Response:
        self._uploads.authenticate(request)
        info = self._service.info
        models = [asdict(model) | {"defaults": model.defaults.given()} for model in info.models]
        return web.json_response(asdict(info) | {"models": models, "grpc_port": self._grpc_port})


def error_body(error: DetectError) -> dict[str, Any]:
    return {"error": {"code": error.code, "message": error.message, "retryable": error.retryable}}


def with_query(fields: dict[str, str], request: web.Request) -> dict[str, str]:
    given = dict(fields)
    for name, value in request.query.items():
        if name in given:
            raise invalid(f"the parameter {quoted(name)} is given twice")
        given[name] = value
    return given


def _call_of(upload: Upload, request: web.Request) -> Call:
    if not upload.images:
        raise invalid(NO_IMAGE)
    given = with_query(upload.fields, request)
    model, request_id, milliseconds = (given.pop(n, "") for n in ("model", "id", "timeout_ms"))
    timeout = amount_of("timeout_ms", milliseconds) / 1e3 if milliseconds else None
    return Call(upload.images, options_of(given), model, timeout, request_id)

"""Our own HTTP routes: files or JSON in, JSON out."""

import re
from dataclasses import asdict
from typing import Any

import msgspec
from aiohttp import web

from ssdserve.calls.batching import ImageBatch
from ssdserve.errors import DetectError, http_status, invalid, quoted
from ssdserve.server.frontend.admission import Admission
from ssdserve.server.frontend.call import Call
from ssdserve.server.frontend.service import Request, Service
from ssdserve.server.protocols.http.json_body import from_base64, parse_json
from ssdserve.server.protocols.http.uploads import Upload, Uploads
from ssdserve.server.protocols.parameters import amount_of, options_of
from ssdserve.server.telemetry.recorder import STAGES

REQUEST = web.RequestKey("request", Request)
NO_IMAGE = (
    "there is no image: send a file in the form field `image`, as `curl -F image=@a.jpg` does"
)

_JSON_START = re.compile(rb"(\xef\xbb\xbf)?\s{0,999}\{")  # no image's; `curl -d` states no type


class _JsonImage(msgspec.Struct, forbid_unknown_fields=True):
    encoded: str
    id: str = ""
    options: dict[str, Any] = {}


class _JsonCall(msgspec.Struct):
    """Its other fields are those of a form."""

    image: str | None = None
    images: list[str | _JsonImage] = []
    options: dict[str, Any] = {}
    model: str = ""
    id: str = ""


class HttpApi:
    def __init__(self, service: Service, uploads: Uploads, grpc_port: int) -> None:
        self._service = service
        self._uploads = uploads
        self._grpc_port = grpc_port

    async def detect(self, request: web.Request) -> web.Response:
        call = _call_of(await self._uploads.read(request), request, self._service.admission)
        reply = await self._service.detect(call, request[REQUEST])
        results = reply.results
        body: dict[str, Any] = {
            "id": call.id,
            "model": reply.model.manifest.name,
            "model_version": reply.model.version,
            "results": results.to_dicts(),
            "timing": {
                f"{stage}_ms": round(getattr(reply.timing, stage) * 1e3, 3) for stage in STAGES
            },
        }
        if len(errors := results.errors) < len(results):
            return json_response(body)
        # With nothing but failures, the status says so too, for `curl --fail` and its like.
        return json_response(body | error_body(errors[0]), http_status(errors[0].code))

    async def models(self, request: web.Request) -> web.Response:
        self._uploads.authenticate(request)
        info = self._service.info
        models = [asdict(model) | {"defaults": model.defaults.given()} for model in info.models]
        return json_response(asdict(info) | {"models": models, "grpc_port": self._grpc_port})


def json_response(body: object, status: int = 200) -> web.Response:
    data = msgspec.json.encode(body)
    return web.Response(body=data, status=status, content_type="application/json", charset="utf-8")


def error_body(error: DetectError) -> dict[str, Any]:
    return {"error": error.to_dict()}


def with_query(fields: dict[str, Any], request: web.Request) -> dict[str, Any]:
    given = dict(fields)
    for name, value in request.query.items():
        if name in given:
            raise invalid(f"the parameter {quoted(name)} is given twice")
        given[name] = value
    return given


def _call_of(upload: Upload, request: web.Request, admission: Admission) -> Call:
    images, fields = ImageBatch.of(upload.images), upload.fields
    own: dict[int, dict[str, Any]] = {}
    if images and not upload.is_form and _JSON_START.match(images.contents[0]):
        images, fields, own = _from_json(images.contents[0], admission)
    if not images:
        raise invalid(NO_IMAGE)
    given = with_query(fields, request)
    model, request_id, milliseconds = (given.pop(n, "") for n in ("model", "id", "timeout_ms"))
    timeout = None if milliseconds == "" else amount_of("timeout_ms", milliseconds) / 1e3
    return Call(images, options_of(given, own, images), model, timeout, request_id)


def _from_json(
    body: bytes, admission: Admission
) -> tuple[ImageBatch, dict[str, Any], dict[int, dict[str, Any]]]:
    """The images, the request's parameters, and the images' own options by index."""
    fields = {n: v for n, v in parse_json(body, dict[str, Any]).items() if v is not None}
    try:
        call = msgspec.convert(fields, _JsonCall)
    except msgspec.ValidationError as error:
        raise invalid(f"the JSON is not valid: {error!s:.200}") from None
    listed = call.images if call.image is None else [call.image, *call.images]
    admission.check_size(len(listed), 0)
    fields = {n: v for n, v in fields.items() if n not in ("image", "images", "options")}
    if twice := fields.keys() & call.options.keys():
        raise invalid(f"the parameter {quoted(min(twice))} is given twice")
    if misplaced := call.options.keys() & {"model", "id"}:
        raise invalid(f"{min(misplaced)} goes beside `options`, not in it")
    images, own = ImageBatch(), {}
    for index, given in enumerate(listed):
        image = _JsonImage(given) if isinstance(given, str) else given
        images.append(from_base64(image.encoded), image.id or str(index), None)
        if image.options:
            own[index] = image.options
    return images, fields | call.options, own

"""The Open Inference Protocol's REST form, with Triton's extension for binary tensors."""

from collections.abc import Callable, Sequence
from typing import Any

import msgspec
from aiohttp import web
from aiohttp.typedefs import Handler

from ssdserve.errors import DetectError, invalid, quoted
from ssdserve.server.frontend.call import Reply
from ssdserve.server.frontend.service import Service
from ssdserve.server.protocols.http.detect import REQUEST, json_response
from ssdserve.server.protocols.http.json_body import from_base64, parse_json
from ssdserve.server.protocols.http.uploads import Uploads
from ssdserve.server.protocols.kserve import metadata, outputs
from ssdserve.server.protocols.kserve.inputs import (
    INPUT,
    call_of,
    check_request,
    images_of,
    parameters_of,
)

PREFIX = "/v2"
NOT_READY = 400  # the protocol's status for "false"

_JSON_LENGTH = "Inference-Header-Content-Length"  # binary tensors follow that much JSON


class _Input(msgspec.Struct):
    name: str
    shape: list[int]
    datatype: str
    parameters: dict[str, Any] = {}
    data: list[Any] | None = None


class _WantedOutput(msgspec.Struct):
    name: str
    parameters: dict[str, Any] = {}


class InferRequest(msgspec.Struct):
    inputs: list[_Input]
    id: str = ""
    parameters: dict[str, Any] = {}
    outputs: list[_WantedOutput] = []


class HttpInferenceApi:
    def __init__(self, service: Service, uploads: Uploads) -> None:
        self._service = service
        self._uploads = uploads

    def question(self, answer: Callable[..., Any]) -> Handler:
        """`answer` takes the service, and what the path names."""

        async def handle(request: web.Request) -> web.Response:
            self._uploads.authenticate(request)
            body = answer(self._service, **request.match_info)
            unready = answer is metadata.model_ready and not body["ready"]
            return json_response(body, NOT_READY if unready else 200)

        return handle

    async def infer(self, request: web.Request) -> web.Response:
        message, raw = _split(await self._uploads.read_whole(request), request)
        request[REQUEST].id = message.id
        model = metadata.versioned(self._service, **request.match_info)
        metadata.find_model(self._service, model)
        check_request(message)
        wanted = outputs.wanted_outputs((each.name, each.parameters) for each in message.outputs)
        tensor, admission = message.inputs.pop(), self._service.admission
        data = _data(tensor, raw, admission.limits.max_request_images + 1)
        images = images_of(tensor.datatype, tensor.shape[:5], data, admission)
        del tensor, data, raw  # the images are all that is needed
        call = call_of(images, parameters_of(message.parameters), model, message.id)
        reply = await self._service.detect(call, request[REQUEST])
        return _response(reply, wanted, message)


def error_body(error: DetectError) -> dict[str, Any]:
    return {"error": f"{error.code}: {error.message}"}


def _split(body: bytes, request: web.Request) -> tuple[InferRequest, memoryview]:
    given = request.headers.get(_JSON_LENGTH, str(len(body)))
    if not (given.isascii() and given.isdigit() and len(given) < 20 and int(given) <= len(body)):
        raise invalid(f"{_JSON_LENGTH} is {quoted(given)}, and the body has {len(body)} bytes")
    return parse_json(body[: int(given)], InferRequest), memoryview(body)[int(given) :]


def _data(tensor: _Input, raw: memoryview, most: int) -> memoryview | Sequence[Any]:
    """Its raw form, or at most so many of its BYTES."""
    if tensor.data is None:
        if (size := tensor.parameters.get("binary_data_size")) != len(raw):
            raise invalid(
                f"{INPUT!r} has no `data`, and {len(raw)} bytes follow the JSON where its "
                f"binary_data_size is {quoted(size)}"
            )
        return raw
    if raw:
        raise invalid(f"send {INPUT!r} either in `data` or after the JSON")
    flat = tensor.data
    while flat and all(isinstance(each, list) for each in flat):
        flat = [value for each in flat for value in each]
    try:
        if tensor.datatype == "UINT8":
            return memoryview(bytes(flat))
        texts = [each["b64"] if isinstance(each, dict) else each for each in flat[:most]]
        return [from_base64(text) for text in msgspec.convert(texts, list[str])]
    except (TypeError, ValueError, KeyError, msgspec.ValidationError):
        raise invalid("`data` must hold base64 for BYTES, and numbers to 255 for UINT8") from None


def _response(reply: Reply, wanted: tuple[str, ...], asked: InferRequest) -> web.Response:
    tensors = outputs.Outputs(reply.results, wanted)
    body: dict[str, Any] = {
        "id": asked.id,
        "model_name": reply.model.manifest.name,
        "model_version": reply.model.version,
        "outputs": outputs.described(*tensors.shape),
    }
    parameters = {output.name: output.parameters for output in asked.outputs}
    all_binary = asked.parameters.get("binary_data_output")
    raws = []
    for output, raw in zip(body["outputs"], tensors.raw(), strict=True):
        if parameters.get(output["name"], {}).get("binary_data", all_binary):
            raws.append(raw)
            output["parameters"] = {"binary_data_size": len(raw)}
        else:
            output["data"] = outputs.listed_form(raw, output["datatype"])
    if not raws:
        return json_response(body)
    text = msgspec.json.encode(body)
    return web.Response(
        body=b"".join([text, *raws]),
        content_type="application/octet-stream",
        headers={_JSON_LENGTH: str(len(text))},
    )

"""The document at /openapi.json."""

from functools import cache
from typing import Any, get_args

import msgspec

from ssdserve import __version__
from ssdserve.errors import ErrorCode
from ssdserve.limits import Limits
from ssdserve.options import KINDS, MOST_DETECTIONS, NmsMode, Options
from ssdserve.server.protocols.http.kserve import MODEL_PATHS
from ssdserve.server.protocols.kserve.inputs import INPUT
from ssdserve.server.protocols.kserve.outputs import OUTPUTS
from ssdserve.server.telemetry.recorder import STAGES

Schema = dict[str, Any]

_TEXT: Schema = {"type": "string"}
_WHOLE: Schema = {"type": "integer"}
_NUMBER: Schema = {"type": "number"}
_SWITCH: Schema = {"type": "boolean"}
_SHARE = {"type": "number", "minimum": 0, "maximum": 1}
_FILE = {"type": "string", "format": "binary", "contentMediaType": "application/octet-stream"}
_BASE64 = {"type": "string", "contentEncoding": "base64"}
_STATUSES = {
    "400": "A bad parameter or body, or only bad images",
    "401": "No token, or a wrong one",
    "403": "A foreign Host or Origin, on a server with no token",
    "404": "An unknown model",
    "413": "Over a limit",
    "500": "A fault in the server",
    "503": "Overloaded, starting or stopping; try again",
    "504": "The time-out ran out, or the upload stalled",
}


@cache
def document() -> Schema:
    return {
        "openapi": "3.1.0",
        "info": {"title": "ssdserve", "version": __version__},
        "security": [{"token": []}, {}],
        "paths": _our_paths() | _deepstack_paths() | _kserve_paths(),
        "components": {
            "schemas": _named_schemas(),
            "securitySchemes": {"token": {"type": "http", "scheme": "bearer"}},
        },
    }


def _list(items: Schema, length: int | None = None) -> Schema:
    bounds = {} if length is None else {"minItems": length, "maxItems": length}
    return {"type": "array", "items": items, **bounds}


def _map(values: Schema) -> Schema:
    return {"type": "object", "additionalProperties": values}


def _object(required: Schema, optional: Schema | None = None) -> Schema:
    return {"type": "object", "properties": required | (optional or {}), "required": [*required]}


def _either(*schemas: Schema) -> Schema:
    return {"anyOf": schemas}


def _named(name: str) -> Schema:
    return {"$ref": f"#/components/schemas/{name}"}


def _json(schema: Schema) -> Schema:
    return {"application/json": {"schema": schema}}


_POLYGON = _list(_list(_SHARE, 2))
# As JSON has them. In a form or a query, those that are not plain values are text.
_OPTIONS: dict[str, Schema] = {
    "min_score": _SHARE,
    "max_detections": _WHOLE | {"minimum": 1, "maximum": MOST_DETECTIONS},
    "iou_threshold": _SHARE,
    "labels": _list(_TEXT),
    "nms": {"type": "string", "enum": get_args(NmsMode)},
    "force_suppress": _SWITCH,
    "nms_topk": _WHOLE,
    "label_min_scores": _map(_SHARE),
    "flip_horizontal": _SWITCH,
    "flip_vertical": _SWITCH,
    "regions": _map(_list(_SHARE, 4)),
    "tiles": _list(_NUMBER) | {"minItems": 2, "maxItems": 3},
    "allow_partial": _SWITCH,
    "zones": _map(_POLYGON),
    "ignore": _list(_POLYGON),
}


def _options(as_text: bool) -> Schema:
    described = {}
    for name, option in Options.__dataclass_fields__.items():
        schema, text = _OPTIONS[name], option.metadata["help"]
        if schema["type"] in ("array", "object"):
            schema = _TEXT if as_text else _either(schema, _TEXT)
            text += f" Give {KINDS[name].form}."
        described[name] = schema | {"description": text}
    return described


def _operation(
    name: str,
    summary: str,
    reply: Schema,
    failure: Schema,
    body: Schema | None = None,
    query: Schema | None = None,
    path: str = "",
) -> Schema:
    parameters = [
        {"name": word, "in": "path", "required": True, "schema": _TEXT}
        for word in ("model", "version")
        if f"{{{word}}}" in path
    ]
    parameters += [{"name": n, "in": "query", "schema": s} for n, s in (query or {}).items()]
    responses = {"200": {"description": summary, "content": reply}}
    responses |= {
        code: {"description": s, "content": _json(failure)} for code, s in _STATUSES.items()
    }
    described: Schema = {"operationId": name, "summary": summary, "parameters": parameters}
    described["responses"] = responses
    return described | ({"requestBody": {"required": True, "content": body}} if body else {})


def _named_schemas() -> Schema:
    error = {"code": {"enum": [*ErrorCode]}, "message": _TEXT, "retryable": _SWITCH}
    detection = _object(
        {"label": _TEXT, "class_id": _WHOLE, "score": _NUMBER, "box": _list(_NUMBER, 4)},
        {"region": _TEXT, "keypoints": _list(_list(_NUMBER, 2)), "zones": _list(_TEXT)},
    )
    found = {"id": _TEXT, "width": _WHOLE, "height": _WHOLE, "partial": _SWITCH}
    found |= {"model": _TEXT, "model_version": _TEXT, "detections": _list(_named("Detection"))}
    model = {"name": _TEXT, "version": _TEXT, "engine": _TEXT, "defaults": {"type": "object"}}
    model |= {"labels": _list(_TEXT), "class_ids": _list(_WHOLE)}
    return {
        "Error": _object(error),
        "Failure": _object({"error": _named("Error")}, {"results": _list(_named("Result"))}),
        "Options": _object({}, _options(as_text=False)),
        "Detection": detection | {"description": "In pixels of the upright image: x1, y1, x2, y2."},
        "Result": _either(_object(found), _object({"id": _TEXT, "error": _named("Error")})),
        "Model": _object(model | {"input_width": _WHOLE, "input_height": _WHOLE}),
        "Limits": msgspec.json.schema(Limits)["$defs"]["Limits"],
    }


def _our_paths() -> Schema:
    call = {"model": _TEXT, "id": _TEXT, "timeout_ms": _NUMBER}
    image = _object({"encoded": _BASE64}, {"id": _TEXT, "options": _named("Options")})
    images = {"image": _BASE64, "images": _list(_either(_BASE64, image))}
    parameters = call | _options(as_text=True)
    body = {
        "multipart/form-data": {"schema": _object({"image": _list(_FILE)}, parameters)},
        **_json(_object({}, images | call | {"options": _named("Options")})),
        "application/octet-stream": {"schema": _FILE},
    }
    reply = {"id": _TEXT, "model": _TEXT, "model_version": _TEXT}
    reply["results"] = _list(_named("Result"))
    reply["timing"] = _object({f"{stage}_ms": _NUMBER for stage in STAGES})
    info = {
        "models": _list(_named("Model")),
        "default_model": {"type": ["string", "null"]},
        "device": _TEXT,
        "limits": _named("Limits"),
        "server_version": _TEXT,
        "load_failures": _list(_object({"model": _TEXT, "message": _TEXT})),
        "grpc_port": _WHOLE,
    }
    failure = _named("Failure")
    detect = _operation(
        "detect", "Detect objects", _json(_object(reply)), failure, body, parameters
    )
    paths = {
        "/v1/detect": {"post": detect},
        "/v1/models": {
            "get": _operation("models", "List the models", _json(_object(info)), failure)
        },
    }
    for state in ("live", "ready"):
        probe = _operation(state, f"Is it {state}?", _json(_object({state: _SWITCH})), failure)
        paths[f"/health/{state}"] = {"get": probe | {"security": []}}
    return paths


def _deepstack_paths() -> Schema:
    failure = _object({"success": {"const": False}, "error": _TEXT})
    edges = dict.fromkeys(("x_min", "y_min", "x_max", "y_max"), _WHOLE)
    more = {"keypoints": _list(_list(_NUMBER, 2)), "zones": _list(_TEXT)}
    prediction = _object({"label": _TEXT, "confidence": _NUMBER, **edges}, more)
    found = _json(_object({"success": _SWITCH, "predictions": _list(prediction), "count": _WHOLE}))
    options = {"min_confidence": _SHARE, **_options(as_text=True)}
    form = {
        "multipart/form-data": {"schema": _object({"image": _FILE}, {"api_key": _TEXT, **options})}
    }
    names = _json(_object({"success": _SWITCH, "models": _list(_TEXT)}))
    routes = {"/v1/vision/detection": "deepstack", "/v1/vision/custom/{model}": "deepstack_custom"}
    return {
        path: {
            "post": _operation(name, "Detect, as DeepStack", found, failure, form, options, path)
        }
        for path, name in routes.items()
    } | {
        "/v1/vision/custom/list": {
            "get": _operation("deepstack_models", "List the models' names", names, failure)
        }
    }


def _kserve_paths() -> Schema:
    ready = _object({"ready": _SWITCH})
    failure = _either(_object({"error": _TEXT}), ready)
    parameters = {"parameters": {"type": "object"}}
    tensor = {"name": _TEXT, "datatype": _TEXT, "shape": _list(_WHOLE)}
    data = {"data": _list({})}
    images = tensor | {"name": {"const": INPUT}, "datatype": {"enum": ["BYTES", "UINT8"]}}
    outputs = _list(_object({"name": {"enum": [*OUTPUTS]}}, parameters))
    inputs = {"inputs": _list(_object(images, data | parameters), 1)}
    body = _json(_object(inputs, {"id": _TEXT, "outputs": outputs, **parameters}))
    answer = {"model_name": _TEXT, "model_version": _TEXT, "id": _TEXT}
    reply = _json(_object(answer | {"outputs": _list(_object(tensor, data | parameters))}))
    reply["application/octet-stream"] = {"schema": _FILE}
    model = {"name": _TEXT, "versions": _list(_TEXT), "platform": _TEXT}
    model |= dict.fromkeys(("inputs", "outputs"), _list(_object(tensor)))
    config = _object({"name": _TEXT, "max_batch_size": _WHOLE})
    questions = {
        "/v2": ("metadata", _object({"name": _TEXT, "version": _TEXT, "extensions": _list(_TEXT)})),
        "/v2/health/live": ("live", _object({"live": _SWITCH})),
        "/v2/health/ready": ("ready", ready),
    }
    index = _json(_list(_object({"name": _TEXT, "version": _TEXT, "state": _TEXT})))
    paths = {"/v2/repository/index": {"post": _kserve("index", index, failure)}}
    for path, name in zip(MODEL_PATHS, ("model", "version"), strict=True):
        questions[path] = f"{name}_metadata", _object(model)
        questions[f"{path}/ready"] = f"{name}_ready", ready
        questions[f"{path}/config"] = f"{name}_config", config
        paths[f"{path}/infer"] = {"post": _kserve(f"{name}_infer", reply, failure, path, body)}
    for path, (name, schema) in questions.items():
        paths[path] = {"get": _kserve(name, _json(schema), failure, path)}
    return paths


def _kserve(
    name: str, reply: Schema, failure: Schema, path: str = "", body: Schema | None = None
) -> Schema:
    summary = f"Open Inference Protocol: {name.replace('_', ' ')}"
    operation = _operation(f"kserve_{name}", summary, reply, failure, body, path=path)
    return operation | ({"security": []} if "/health/" in path else {})

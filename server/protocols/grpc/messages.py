"""Between `ssdserve.v1` messages and the internal call."""

import struct
from dataclasses import asdict
from functools import lru_cache
from typing import Any

from ssdserve.errors import DetectError
from ssdserve.info import ServerInfo
from ssdserve.inputs import Image, RawPixels
from ssdserve.options import NO_OPTIONS
from ssdserve.proto import detector_pb2 as pb
from ssdserve.proto.options import options_from, options_message
from ssdserve.proto.wire import Files, detection_template
from ssdserve.server.frontend.call import Call, Content, Outcome, Reply
from ssdserve.server.ipc.pool_state import ServedModel

_FORMATS: dict[int, Any] = {
    number: name.removeprefix("PIXEL_FORMAT_").lower() for name, number in pb.PixelFormat.items()
}


def call_of(request: pb.DetectRequest, files: Files, timeout: float | None) -> Call:
    """`files` were left out of the message. `timeout` is what is left of the gRPC deadline."""
    if request.HasField("timeout_ms") and (timeout is None or request.timeout_ms < timeout * 1e3):
        timeout = request.timeout_ms / 1e3
    options = options_from(request.options) if request.HasField("options") else NO_OPTIONS
    images = [_image_of(image, files.get(index)) for index, image in enumerate(request.images)]
    return Call(images, options, request.model, timeout, request.id)


def response_of(request_id: str, reply: Reply) -> pb.DetectResponse:
    model, timing = reply.model, reply.timing
    response = pb.DetectResponse(
        id=request_id,
        model=model.manifest.name,
        model_version=model.version,
        timing=pb.Timing(
            intake_ms=timing.intake * 1e3,
            queue_ms=timing.queue * 1e3,
            decode_ms=timing.decode * 1e3,
            network_ms=timing.network * 1e3,
            total_ms=timing.total * 1e3,
        ),
    )
    for outcome in reply.outcomes:
        _add_result(response, outcome, reply)
    return response


def error_of(error: DetectError) -> pb.Error:
    return pb.Error(code=error.code, message=error.message, retryable=error.retryable)


def models_of(info: ServerInfo) -> pb.ListModelsResponse:
    return pb.ListModelsResponse(
        models=[
            asdict(model) | {"defaults": options_message(model.defaults)} for model in info.models
        ],
        default_model=info.default_model,
        device=info.device,
        limits=asdict(info.limits),
        server_version=info.server_version,
        load_failures=[asdict(failure) for failure in info.load_failures],
    )


def _image_of(image: pb.Image, file: memoryview | None) -> Image[Content]:
    try:
        options = options_from(image.options) if image.HasField("options") else None
    except DetectError as error:
        return Image(DetectError(error.code, error.message), image.id)
    if file is not None:
        return Image(file, image.id, options)
    if not image.HasField("raw"):
        return Image(image.encoded, image.id, options)
    raw = image.raw
    pixels = RawPixels(raw.data, raw.width, raw.height, _FORMATS.get(raw.format, "unknown"))
    return Image(pixels, image.id, options)


def _add_result(response: pb.DetectResponse, outcome: Outcome, reply: Reply) -> None:
    result = response.results.add(
        id=outcome.id, width=outcome.width, height=outcome.height, partial=outcome.partial
    )
    if outcome.error is not None:
        result.error.CopyFrom(error_of(outcome.error))
    else:
        result.detections.MergeFromString(_encode_detections(outcome, reply.model))


def _encode_detections(outcome: Outcome, model: ServedModel) -> bytes:
    rows, regions = outcome.rows, outcome.regions or ("",)
    crops = rows["crop"].tolist() if outcome.regions else [0] * len(rows)
    found = zip(rows["column"].tolist(), crops, strict=True)
    templates = b"".join([_template(model, column, regions[crop]) for column, crop in found])
    return templates % _floats_of(len(rows)).unpack(rows.tobytes())


@lru_cache(maxsize=256)
def _floats_of(count: int) -> struct.Struct:
    """Of that many DETECTIONs, left as bytes."""
    return struct.Struct("4s4s4s4s4s4x" * count)


@lru_cache(maxsize=8192)
def _template(model: ServedModel, column: int, region: str) -> bytes:
    kind = model.manifest.classes[column]
    assert kind is not None  # such columns are barred by their thresholds
    return detection_template(kind.label, kind.id, region)

"""Between `ssdserve.v1` messages and the internal call."""

from dataclasses import asdict
from typing import Any

from ssdserve.errors import DetectError
from ssdserve.info import ServerInfo
from ssdserve.inputs import Image, RawPixels
from ssdserve.options import Options, Region, Tiles
from ssdserve.proto import detector_pb2 as pb
from ssdserve.server.frontend.call import NO_OPTIONS, Call, Content, Outcome, Reply
from ssdserve.server.protocols.grpc.wire import Files, encode_detections

_NMS_MODES = {number: name.removeprefix("NMS_MODE_").lower() for name, number in pb.NmsMode.items()}
_FORMATS: dict[int, Any] = {
    number: name.removeprefix("PIXEL_FORMAT_").lower() for name, number in pb.PixelFormat.items()
}


def call_of(request: pb.DetectRequest, files: Files, timeout: float | None) -> Call:
    """`files` were left out of the message. `timeout` is what is left of the gRPC deadline."""
    if request.HasField("timeout_ms") and (timeout is None or request.timeout_ms < timeout * 1e3):
        timeout = request.timeout_ms / 1e3
    options = _options_of(request.options) if request.HasField("options") else NO_OPTIONS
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
            asdict(model) | {"defaults": _defaults_of(model.defaults)} for model in info.models
        ],
        default_model=info.default_model,
        device=info.device,
        limits=asdict(info.limits),
        server_version=info.server_version,
        load_failures=[asdict(failure) for failure in info.load_failures],
    )


def _image_of(image: pb.Image, file: memoryview | None) -> Image[Content]:
    options = _options_of(image.options) if image.HasField("options") else None
    if file is not None:
        return Image(file, image.id, options)
    if not image.HasField("raw"):
        return Image(image.encoded, image.id, options)
    raw = image.raw
    pixels = RawPixels(raw.data, raw.width, raw.height, _FORMATS.get(raw.format, "unknown"))
    return Image(pixels, image.id, options)


def _options_of(message: pb.Options) -> Options:
    given = {field.name: value for field, value in message.ListFields()}
    if "nms" in given:  # an unknown number is left for the checks, which list the modes
        given["nms"] = _NMS_MODES.get(message.nms, message.nms) if message.nms else None
    if "labels" in given:
        given["labels"] = message.labels.labels
    if "label_min_scores" in given:
        given["label_min_scores"] = message.label_min_scores.scores
    if "regions" in given:
        given["regions"] = [
            Region(region.name, region.box.x1, region.box.y1, region.box.x2, region.box.y2)
            for region in message.regions.regions
        ]
    if "tiles" in given:
        tiles = Tiles(message.tiles.rows, message.tiles.columns)
        has_overlap = message.tiles.HasField("overlap")
        given["tiles"] = tiles._replace(overlap=message.tiles.overlap) if has_overlap else tiles
    return Options(**given)


def _defaults_of(defaults: Options) -> pb.Options:
    given = asdict(defaults)
    given["nms"] = f"NMS_MODE_{str(defaults.nms).upper()}"
    return pb.Options(**given)


def _add_result(response: pb.DetectResponse, outcome: Outcome, reply: Reply) -> None:
    result = response.results.add(
        id=outcome.id, width=outcome.width, height=outcome.height, partial=outcome.partial
    )
    if outcome.error is not None:
        result.error.CopyFrom(error_of(outcome.error))
    else:
        result.detections.MergeFromString(encode_detections(outcome, reply.model))

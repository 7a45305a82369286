"""Between the client's types and the API's messages."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import fields
from operator import attrgetter
from typing import TYPE_CHECKING, Any

import grpc

from ssdserve.errors import CODE_TRAILER, DetectError, ErrorCode, invalid
from ssdserve.info import LoadFailure, ModelInfo, ServerInfo
from ssdserve.inputs import Image, RawPixels
from ssdserve.limits import Limits
from ssdserve.options import Options
from ssdserve.proto import detector_pb2 as pb
from ssdserve.proto.options import options_from, options_message
from ssdserve.proto.wire import delimited
from ssdserve.results import Box, Detection, LazyDetections, Point, Result

if TYPE_CHECKING:
    import numpy as np

IMAGE_OVERHEAD = 32  # bytes of framing around an image's content, at most

# For failures that name no code: gRPC's own, a proxy's, or a newer server's.
_STATUS_CODES = {
    grpc.StatusCode.INVALID_ARGUMENT: ErrorCode.INVALID_ARGUMENT,
    grpc.StatusCode.NOT_FOUND: ErrorCode.UNKNOWN_MODEL,
    grpc.StatusCode.UNAUTHENTICATED: ErrorCode.UNAUTHENTICATED,
    grpc.StatusCode.PERMISSION_DENIED: ErrorCode.UNAUTHENTICATED,
    grpc.StatusCode.RESOURCE_EXHAUSTED: ErrorCode.OVERLOADED,
    grpc.StatusCode.UNAVAILABLE: ErrorCode.UNAVAILABLE,
    grpc.StatusCode.CANCELLED: ErrorCode.OVERLOADED,  # how gRPC turns away what finds its line full
    # Ours always name their code. One that does not is a proxy's, such as Ray's for a dead node.
    grpc.StatusCode.INTERNAL: ErrorCode.UNAVAILABLE,
    grpc.StatusCode.DEADLINE_EXCEEDED: ErrorCode.DEADLINE_EXCEEDED,
}
_KNOWN_CODES = frozenset(ErrorCode)
_edges = attrgetter("x1", "y1", "x2", "y2")


def request_template(model: str | None, arguments: dict[str, Any]) -> pb.DetectRequest:
    """A request with all but its images."""
    try:
        return pb.DetectRequest(model=model, options=options_message(Options.of(arguments)))
    except (TypeError, ValueError) as error:
        raise invalid(f"cannot send model={model!r}: {error}") from error


def request_for(template: pb.DetectRequest, images: Sequence[Image]) -> bytes:
    """A serialised request. Ids stay here: results come in order, and paths are private.

    Protobuf would copy each image several times, into buffers that it keeps regrowing, and that
    costs more than all else a client does. So it writes only the small fields, and each image's
    bytes are framed here and copied once.
    """
    parts = [template.SerializeToString()]
    for image in images:
        content = image.content
        if isinstance(content, RawPixels):
            format = getattr(pb, f"PIXEL_FORMAT_{content.format.upper()}")
            shape = pb.RawPixels(width=content.width, height=content.height, format=format)
            pixels = delimited(pb.RawPixels.DATA_FIELD_NUMBER, content.data)
            body = delimited(pb.Image.RAW_FIELD_NUMBER, shape.SerializeToString(), *pixels)
        else:
            body = delimited(pb.Image.ENCODED_FIELD_NUMBER, content)
        if image.options is not None:
            body.append(pb.Image(options=options_message(image.options)).SerializeToString())
        parts += delimited(pb.DetectRequest.IMAGES_FIELD_NUMBER, *body)
    return b"".join(parts)


def results_of(response: pb.DetectResponse, ids: Sequence[str]) -> list[Result]:
    if len(response.results) != len(ids):
        raise DetectError(
            ErrorCode.INTERNAL, f"the server gave {len(response.results)} results for {len(ids)}"
        )
    model, version = response.model, response.model_version
    results = []
    for name, result in zip(ids, response.results, strict=True):
        found = _Detections(result.detections)
        error = None if result.HasField("detections") else error_of(result.error)
        results.append(
            Result(name, result.width, result.height, found, error, result.partial, model, version)
        )
    return results


class _Detections(LazyDetections):
    __slots__ = ("_message",)

    def __init__(self, message: pb.DetectionList) -> None:
        self._message = message

    def __len__(self) -> int:
        return len(self._message.detections)

    def __iter__(self) -> Iterator[Detection]:
        for found in self._message.detections:
            edges, points = found.box, found.keypoints
            yield Detection(
                found.label,
                found.class_id,
                found.score,
                Box(edges.x1, edges.y1, edges.x2, edges.y2),
                found.region or None,
                tuple([Point(point.x, point.y) for point in points]) if points else (),
                tuple(found.zones),
            )

    def array(self, name: str) -> "np.ndarray":
        import numpy as np  # only here: a client that wants no arrays starts faster without it

        values = [getattr(found, name) for found in self._message.detections]
        if name == "box":
            return np.array(list(map(_edges, values)), "float32").reshape(-1, 4)
        return np.array(values, "int32" if name == "class_id" else "float32")


def error_of(message: pb.Error) -> DetectError:
    fallback = ErrorCode.UNAVAILABLE if message.retryable else ErrorCode.INTERNAL
    return _coded(message.code, message.message or "the server gave no answer", fallback)


def _coded(code: str, text: str, fallback: ErrorCode) -> DetectError:
    if code in _KNOWN_CODES:
        return DetectError(ErrorCode(code), text)
    return DetectError(fallback, f"{code}: {text}" if code else text)


def _named_code(failure: Any) -> str:
    return next((v for key, v in failure.trailing_metadata() or () if key == CODE_TRAILER), "")


def is_lost_connection(failure: Any) -> bool:
    """As opposed to a refusal by a server that is there."""
    return _STATUS_CODES.get(failure.code()) == ErrorCode.UNAVAILABLE and not _named_code(failure)


def is_too_large_for_proxy(failure: Any) -> bool:
    """gRPC has no status for HTTP's 413, and names it only in its own words."""
    return not _named_code(failure) and bool(re.search(r"status:? 413\b", failure.details() or ""))


def error_of_call(failure: Any, address: str) -> DetectError:
    status, text = failure.code(), failure.details() or failure.code().name
    code = _STATUS_CODES.get(status, ErrorCode.INTERNAL)
    if is_too_large_for_proxy(failure):
        code = ErrorCode.TOO_LARGE
        text = (
            f"a proxy at {address} refuses a request of this size (HTTP 413); "
            "in nginx, raise client_max_body_size"
        )
    elif is_lost_connection(failure):
        cause = re.sub(r"^.*last error: [A-Z_]+: (ipv\S+: )?", "", text)
        text = (
            f"cannot reach a server at {address}: {cause}. "
            "Check that one runs there, and that both sides agree on TLS"
        )
    elif status == grpc.StatusCode.UNIMPLEMENTED:
        text = f"the gRPC server at {address} is not ssdserve: {text}"
    elif status == grpc.StatusCode.CANCELLED:
        text = f"the server at {address} turned the call away, most likely as too busy: {text}"
    elif code == ErrorCode.OVERLOADED and "larger than max" in text:
        code = ErrorCode.TOO_LARGE
    return _coded(_named_code(failure), text, code)


def info_of(response: pb.ListModelsResponse) -> ServerInfo:
    limits = {field.name: getattr(response.limits, field.name, 0) for field in fields(Limits)}
    return ServerInfo(
        models=tuple(_model_of(model) for model in response.models),
        default_model=response.default_model or None,
        device=response.device,
        limits=Limits(**{name: value for name, value in limits.items() if value}),
        server_version=response.server_version,
        load_failures=tuple(LoadFailure(f.model, f.message) for f in response.load_failures),
    )


def _model_of(model: pb.Model) -> ModelInfo:
    return ModelInfo(
        name=model.name,
        version=model.version,
        labels=tuple(model.labels),
        class_ids=tuple(model.class_ids),
        input_width=model.input_width,
        input_height=model.input_height,
        defaults=options_from(model.defaults),
        engine=model.engine,
    )

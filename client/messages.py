"""Between the client's types and the API's messages."""

import io
import re
from collections.abc import Iterable, Sequence
from dataclasses import fields
from functools import lru_cache
from operator import attrgetter
from typing import Any

import grpc
import numpy as np

from ssdserve.calls.batching import ImageBatch
from ssdserve.errors import CODE_TRAILER, DetectError, ErrorCode, invalid
from ssdserve.info import LoadFailure, ModelInfo, ServerInfo
from ssdserve.inputs import RawPixels
from ssdserve.limits import MIB, Limits
from ssdserve.options import Options
from ssdserve.proto import detector_pb2 as pb
from ssdserve.proto.options import options_from, options_message
from ssdserve.proto.packed import unpacked
from ssdserve.proto.wire import delimited
from ssdserve.results import ResultBatch
from ssdserve.schema.rows import Classes, Place, row_dtype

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
_ZEROS = bytes(1 << 16)
_KNOWN_CODES = frozenset(ErrorCode)
_edges, _point = attrgetter("x1", "y1", "x2", "y2"), attrgetter("x", "y")
_size, _class = attrgetter("width", "height"), attrgetter("label", "class_id")


@lru_cache(maxsize=256)
def request_head(model: str, options: Options) -> bytes:
    """A serialised request with all but its images."""
    try:
        request = pb.DetectRequest(model=model, options=options_message(options), packed=True)
        return request.SerializeToString()
    except (TypeError, ValueError) as error:
        raise invalid(f"cannot send model={model!r}: {error}") from error


def request_for(head: bytes, images: ImageBatch, indexes: Iterable[int]) -> bytes:
    """A serialised request. Ids stay here: results come in order, and paths are private.

    Protobuf would copy each image several times, into buffers that it keeps regrowing, and that
    costs more than all else a client does. So it writes only the small fields, and each image's
    bytes are framed here and copied once.
    """
    parts: list[Any] = [head]
    for index in indexes:
        content = images.contents[index]
        if isinstance(content, RawPixels):
            format = getattr(pb, f"PIXEL_FORMAT_{content.format.upper()}")
            shape = pb.RawPixels(width=content.width, height=content.height, format=format)
            pixels = delimited(pb.RawPixels.DATA_FIELD_NUMBER, content.data)
            body = delimited(pb.Image.RAW_FIELD_NUMBER, shape.SerializeToString(), *pixels)
        else:
            body = delimited(pb.Image.ENCODED_FIELD_NUMBER, content)
        if index in images.options:
            body.append(own_options(images.options[index]))
        parts += delimited(pb.DetectRequest.IMAGES_FIELD_NUMBER, *body)
    return joined(parts)


def joined(parts: Sequence[bytes | memoryview]) -> bytes:
    """`b"".join`, with the GIL released. Python releases it only if every part is `bytes`, so for
    views it joins zeros, and NumPy copies over them. `BytesIO` makes no copy of its own."""
    if memoryview not in map(type, parts) or (size := sum(map(len, parts))) < MIB:
        return b"".join(parts)
    count, rest = divmod(size, len(_ZEROS))
    whole = io.BytesIO(b"".join([_ZEROS] * count + [bytes(rest)]))
    with whole.getbuffer() as target:
        arrays = [np.frombuffer(part, np.uint8) for part in parts]
        np.concatenate(arrays, out=np.frombuffer(target, np.uint8))
    return whole.getvalue()


@lru_cache(maxsize=256)
def own_options(options: Options) -> bytes:
    return pb.Image(options=options_message(options)).SerializeToString()


def results_of(response: pb.DetectResponse, ids: Sequence[str]) -> ResultBatch:
    if response.HasField("packed"):
        return unpacked(response, ids, error_of)
    results = list(response.results)
    if len(results) != len(ids):
        message = f"the server gave {len(results)} results for {len(ids)}"
        raise DetectError(ErrorCode.INTERNAL, message)
    found: list[pb.Detection] = []
    offsets, errors = [0], {}
    for index, result in enumerate(results):
        if result.HasField("detections"):
            found += result.detections.detections
        else:
            errors[index] = error_of(result.error)
        offsets.append(len(found))
    return ResultBatch(
        ids,
        np.array(list(map(_size, results)), np.int32).reshape(-1, 2),
        np.array(offsets),
        *_rows_of(found),
        [(response.model, response.model_version)] * len(ids),
        errors,
        {index for index, result in enumerate(results) if result.partial},
        _places_of(found),
    )


def _rows_of(found: list[pb.Detection]) -> tuple[np.ndarray, Classes]:
    rows = np.zeros(len(found), row_dtype(len(found[0].keypoints) if found else 0))
    numbers: dict[tuple[str, int], int] = {}
    if found:
        rows["box"] = [_edges(each.box) for each in found]
        rows["score"] = [each.score for each in found]
        rows["column"] = [numbers.setdefault(pair, len(numbers)) for pair in map(_class, found)]
        if found[0].keypoints:
            rows["keypoints"] = [list(map(_point, each.keypoints)) for each in found]
    return rows, Classes(numbers)


def _places_of(found: list[pb.Detection]) -> list[Place]:
    if not any(each.region or each.zones for each in found):
        return []
    return [Place(each.region or None, tuple(each.zones)) for each in found]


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
        precision=model.precision,
        digest=model.digest,
    )

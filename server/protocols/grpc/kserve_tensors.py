"""Between Open Inference tensors and the internal call."""

import math
import struct
from collections.abc import Iterable, Iterator

import numpy as np

from ssdserve.errors import DetectError, invalid, quoted
from ssdserve.inputs import Image
from ssdserve.proto import inference_pb2 as pb
from ssdserve.server.frontend.call import Call, Reply
from ssdserve.server.frontend.service import Service
from ssdserve.server.protocols.parameters import Value, amount_of, options_of

INPUT = "images"
# Datatype and shape. The first axis is the images, and a second -1 is their longest answer.
OUTPUTS = {
    "boxes": ("FP32", (-1, -1, 4)),
    "scores": ("FP32", (-1, -1)),
    "classes": ("INT32", (-1, -1)),
    "labels": ("BYTES", (-1, -1)),
    "counts": ("INT32", (-1,)),
    "errors": ("BYTES", (-1,)),
    "sizes": ("INT32", (-1, 2)),
    "regions": ("BYTES", (-1, -1)),
    "partial": ("BOOL", (-1,)),
}

_LENGTH = struct.Struct("<I")  # before each element of a raw BYTES tensor
_TRITONS_OWN = ("sequence_id", "sequence_start", "sequence_end", "priority")  # hints, all ignored


def call_of(request: pb.ModelInferRequest, timeout: float | None, service: Service) -> Call:
    """`timeout` is what is left of the gRPC deadline."""
    parameters: dict[str, Value] = {
        name: getattr(value, value.WhichOneof("choice") or "string_param")
        for name, value in request.parameters.items()
        if name not in _TRITONS_OWN and not name.startswith("triton_")
    }
    if microseconds := amount_of("timeout", parameters.pop("timeout", 0)):
        timeout = min(microseconds / 1e6, math.inf if timeout is None else timeout)
    images = [Image(file, str(index)) for index, file in enumerate(_files(request, service))]
    return Call(images, options_of(parameters), request.model_name, timeout, request.id)


def wanted_outputs(request: pb.ModelInferRequest) -> list[str]:
    for output in request.outputs:
        if output.name not in OUTPUTS:
            raise invalid(f"unknown output {quoted(output.name)}; there are {', '.join(OUTPUTS)}")
        _refuse_shared_memory(output.parameters)
    return list(dict.fromkeys(output.name for output in request.outputs) or OUTPUTS)


def response_of(request_id: str, reply: Reply, wanted: list[str]) -> pb.ModelInferResponse:
    """Raises an image's error if the outputs would hide it, or have nothing else to tell."""
    results = reply.results()
    failed = [result for result in results if result.error is not None]
    if failed and (len(failed) == len(results) or not {"counts", "errors"} & {*wanted}):
        first = failed[0]
        assert first.error is not None
        raise DetectError(first.error.code, f"image {first.id}: {first.error.message}")
    model, tensors = reply.model, _tensors(reply)
    response = pb.ModelInferResponse(
        model_name=model.manifest.name, model_version=model.version, id=request_id
    )
    for name in wanted:
        tensor = tensors[name]
        response.outputs.add(name=name, datatype=OUTPUTS[name][0], shape=tensor.shape)
        # Always raw: tritonclient does not read numbers from `contents`.
        raw = b"".join(tensor.ravel().tolist()) if tensor.dtype == object else tensor.tobytes()
        response.raw_output_contents.append(raw)
    return response


def _files(request: pb.ModelInferRequest, service: Service) -> list[bytes]:
    if [(tensor.name, tensor.datatype) for tensor in request.inputs[:2]] != [(INPUT, "BYTES")]:
        given = [f"{tensor.name}: {tensor.datatype}" for tensor in request.inputs[:8]]
        raise invalid(f"send one input, {INPUT!r}, of datatype BYTES; not {quoted(given)}")
    tensor, raw = request.inputs[0], request.raw_input_contents
    _refuse_shared_memory(tensor.parameters)
    shape = tensor.shape[:3]
    if not shape or shape[0] < 0 or shape[1:] not in ([], [1]):
        raise invalid(f"{INPUT!r} has shape {quoted(tensor.shape[:8])}; send [N] or [N, 1]")
    count = shape[0]
    service.admission.check_size(count, 0)  # before an object is made for each
    listed = tensor.contents.bytes_contents
    if len(raw) > 1 or (raw and listed):
        raise invalid("send the images in one raw_input_contents entry, or in bytes_contents")
    files = list(_unpack(raw[0], count + 1)) if raw else listed[: count + 1]
    if len(files) != count:
        held = "more" if len(files) > count else len(files)
        raise invalid(f"the shape of {INPUT!r} says {count} elements, but it holds {held}")
    return files


def _unpack(raw: bytes, most: int) -> Iterator[bytes]:
    end = 0
    for _ in range(most):
        if end == len(raw):
            return
        start = end + _LENGTH.size
        end = start + int.from_bytes(raw[end:start], "little")
        if end > len(raw):
            raise invalid(
                f"an element of {INPUT!r} runs past the tensor's end; in raw BYTES each file "
                "follows its length, as 4 little-endian bytes"
            )
        yield raw[start:end]


def _refuse_shared_memory(parameters: Iterable[str]) -> None:
    if "shared_memory_region" in parameters:
        raise invalid("Triton's shared memory is not supported; send the tensors in the request")


def _tensors(reply: Reply) -> dict[str, np.ndarray]:
    """Padded with zeros, class -1 and empty text. BYTES elements already bear their lengths."""
    results = reply.results()
    found = [[] if result.error else result.detections for result in results]
    shape = len(results), max(map(len, found), default=0)
    boxes, scores = np.zeros((*shape, 4), "<f4"), np.zeros(shape, "<f4")
    classes = np.full(shape, -1, "<i4")
    labels, regions = np.full((2, *shape), _texts([""]), object)
    for index, detections in enumerate(found):
        if detections:
            row, result = (index, slice(len(detections))), results[index]
            boxes[row], scores[row], classes[row] = result.boxes, result.scores, result.class_ids
            labels[row] = _texts(each.label for each in detections)
            regions[row] = _texts(each.region or "" for each in detections)
    return {
        "boxes": boxes,
        "scores": scores,
        "classes": classes,
        "labels": labels,
        "counts": np.array(
            [-1 if r.error else len(f) for r, f in zip(results, found, strict=True)], "<i4"
        ),
        "errors": _texts(f"{r.error.code}: {r.error.message}" if r.error else "" for r in results),
        "sizes": np.array([(r.width, r.height) for r in results], "<i4").reshape(-1, 2),
        "regions": regions,
        "partial": np.array([r.partial for r in results], bool),
    }


def _texts(texts: Iterable[str]) -> np.ndarray:
    return np.array([_LENGTH.pack(len(data)) + data for data in map(str.encode, texts)], object)

"""How each protocol carries the harness's requests, and how its replies are made comparable.

Every reply that has not been seen before is turned into a `DetectResponse`, so that one checker
judges them all.
"""

import json
import struct
from collections.abc import Callable, Sequence
from operator import attrgetter
from typing import Any, Protocol
from urllib.parse import urlencode

import msgspec
import numpy as np

from ssdserve.proto import detector_pb2 as pb
from ssdserve.proto import inference_pb2
from ssdserve.server.telemetry.recorder import STAGES

_BOUNDARY = "------------------------ssdserveLoadTest4Zq7Xw"  # in the form of curl's
_TIMING = b',"timing":'
_EDGES = "x1", "y1", "x2", "y2"
_STAGE_NAMES = [f"{stage}_ms" for stage in STAGES]
_stage_times = attrgetter(*_STAGE_NAMES)


class WireFormat(Protocol):
    path: str

    def payload(self, request: pb.DetectRequest) -> bytes: ...

    def split(self, reply: bytes) -> tuple[bytes, Sequence[float]]:
        """What two right replies to one request share, and the server's time in each stage."""

    def response(self, body: bytes, ids: Sequence[str]) -> pb.DetectResponse:
        """`ids` are the images', for a protocol that has none."""


class OwnFormat:
    path = "/ssdserve.v1.Detector/Detect"

    def __init__(self, options: dict[str, Any], model: str | None) -> None:
        """The request has both."""

    def payload(self, request: pb.DetectRequest) -> bytes:
        return request.SerializeToString()

    def split(self, reply: bytes) -> tuple[bytes, Sequence[float]]:
        response = pb.DetectResponse.FromString(reply)
        stages = _stage_times(response.timing)
        response.ClearField("timing")
        return response.SerializeToString(), stages

    def response(self, body: bytes, ids: Sequence[str]) -> pb.DetectResponse:
        return pb.DetectResponse.FromString(body)


class OpenInferenceFormat:
    """As tritonclient sends it, asking for all the outputs."""

    path = "/inference.GRPCInferenceService/ModelInfer"

    def __init__(self, options: dict[str, Any], model: str | None) -> None:
        self._parameters = {
            n: inference_pb2.Parameter(string_param=v) for n, v in _as_text(options)
        }

    def payload(self, request: pb.DetectRequest) -> bytes:
        files = [image.encoded for image in request.images]
        return inference_pb2.ModelInferRequest(
            model_name=request.model,
            id=request.id,
            parameters=self._parameters,
            inputs=[{"name": "images", "datatype": "BYTES", "shape": [len(files)]}],
            raw_input_contents=[b"".join(struct.pack("<I", len(file)) + file for file in files)],
        ).SerializeToString()

    def split(self, reply: bytes) -> tuple[bytes, Sequence[float]]:
        return reply, ()

    def response(self, body: bytes, ids: Sequence[str]) -> pb.DetectResponse:
        reply = inference_pb2.ModelInferResponse.FromString(body)
        tensors = {
            output.name: np.frombuffer(raw, kind).reshape(output.shape).tolist()
            for output, raw in zip(reply.outputs, reply.raw_output_contents, strict=True)
            if (kind := {"FP32": "<f4", "INT32": "<i4"}.get(output.datatype))
        }
        response = pb.DetectResponse(id=reply.id, model_version=reply.model_version)
        names = "counts", "sizes", "classes", "scores", "boxes"
        for id_, count, size, *columns in zip(ids, *map(tensors.__getitem__, names), strict=True):
            found = list(zip(*columns, strict=True))[:count]
            response.results.append(_result(id_, size, found) if count >= 0 else pb.Result(id=id_))
        return response


class HttpFormat:
    """A form, as `curl -F` sends it."""

    content_type = f"multipart/form-data; boundary={_BOUNDARY}"

    def __init__(self, options: dict[str, Any], model: str | None) -> None:
        self.path = "/v1/detect?" + urlencode([*_as_text(options), ("model", model or "")])

    def payload(self, request: pb.DetectRequest) -> bytes:
        parts = [('name="id"', request.id.encode())]
        parts += [(f'name="image"; filename="{i.id}"', i.encoded) for i in request.images]
        head = f"--{_BOUNDARY}\r\nContent-Disposition: form-data; %s\r\n\r\n"
        body = b"".join((head % names).encode() + data + b"\r\n" for names, data in parts)
        return body + f"--{_BOUNDARY}--\r\n".encode()

    def split(self, reply: bytes) -> tuple[bytes, Sequence[float]]:
        body, _, rest = reply.rpartition(_TIMING)
        timing = msgspec.json.decode(rest[:-1])
        return body + b"}", [timing[name] for name in _STAGE_NAMES]

    def response(self, body: bytes, ids: Sequence[str]) -> pb.DetectResponse:
        reply = msgspec.json.decode(body)
        response = pb.DetectResponse(id=reply["id"], model_version=reply["model_version"])
        for result in reply["results"]:
            if "error" in result:
                response.results.add(id=result["id"], error=result["error"])
            else:
                found = [(d["class_id"], d["score"], d["box"]) for d in result["detections"]]
                size = result["width"], result["height"]
                response.results.append(_result(result["id"], size, found))
        return response


FORMATS: dict[str, Callable[..., WireFormat]] = {
    "grpc": OwnFormat,
    "open inference": OpenInferenceFormat,
    "http": HttpFormat,
}


def _as_text(options: dict[str, Any]) -> list[tuple[str, str]]:
    return [(name, v if isinstance(v, str) else json.dumps(v)) for name, v in options.items()]


def _result(id_: str, size: Sequence[int], found: list[Any]) -> pb.Result:
    width, height = size
    detections = [
        pb.Detection(class_id=class_id, score=score, box=dict(zip(_EDGES, box, strict=True)))
        for class_id, score, box in found
    ]
    return pb.Result(id=id_, width=width, height=height, detections={"detections": detections})

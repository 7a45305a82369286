"""Writes the replies of `ssdserve.v1`.

Setting a detection's fields one by one in protobuf costs more than the GPU spends on it. So
protobuf serialises one blank detection for each class, and the rows' own bytes are filled into it.
"""

import struct
from collections.abc import Iterator
from dataclasses import asdict
from functools import lru_cache
from typing import Any

import numpy as np

from ssdserve.errors import DetectError
from ssdserve.info import ServerInfo
from ssdserve.proto import detector_pb2 as pb
from ssdserve.proto.options import options_message
from ssdserve.proto.packed import is_worth_packing, packed_of
from ssdserve.proto.wire import DELIMITED, field_head
from ssdserve.results import ResultBatch
from ssdserve.schema.rows import NOWHERE, Classes, Place
from ssdserve.server.frontend.call import Reply

_RESULTS = pb.DetectResponse.RESULTS_FIELD_NUMBER << 3 | DELIMITED
_ID = pb.Result.ID_FIELD_NUMBER << 3 | DELIMITED
_DETECTIONS = pb.Result.DETECTIONS_FIELD_NUMBER << 3 | DELIMITED
_DETECTION = pb.DetectionList.DETECTIONS_FIELD_NUMBER << 3 | DELIMITED
_PARTIAL = pb.Result(partial=True).SerializeToString()
_BLANK = 1.0  # stands for each number in a blank detection
_BLANK_BYTES = struct.pack("<f", _BLANK)
_MOST_FORMS = 1024
_head = lru_cache(maxsize=4096)(field_head)


def response_of(request_id: str, packed: bool, reply: Reply) -> bytes:
    """A serialised DetectResponse. Messages that are joined end to end are read as one."""
    results, timing = reply.results, reply.timing
    rest = pb.DetectResponse(
        id=request_id, model=reply.model.manifest.name, model_version=reply.model.version
    )
    stages = rest.timing
    stages.intake_ms, stages.queue_ms = timing.intake * 1e3, timing.queue * 1e3
    stages.decode_ms, stages.network_ms = timing.decode * 1e3, timing.network * 1e3
    stages.total_ms = timing.total * 1e3
    if packed and is_worth_packing(results):
        return rest.SerializeToString() + packed_of(results)
    return b"".join([rest.SerializeToString(), *_results(results)])


def _results(results: ResultBatch) -> Iterator[bytes]:
    detections, offsets = _detections(results), results.offsets.tolist()
    for index, (id_, size) in enumerate(zip(results.ids, results.sizes.tolist(), strict=True)):
        if index in results.errors:
            result = pb.Result(id=id_, error=results.errors[index].to_dict()).SerializeToString()
        else:
            name, found = id_.encode(), b"".join(detections[offsets[index] : offsets[index + 1]])
            partial = _PARTIAL if index in results.partial else b""
            parts = _head(_ID, len(name)), name, _size(*size), _head(_DETECTIONS, len(found))
            result = b"".join([*parts, found, partial])
        yield _head(_RESULTS, len(result))
        yield result


@lru_cache(maxsize=4096)
def _size(width: int, height: int) -> bytes:
    return pb.Result(width=width, height=height).SerializeToString()


def _detections(results: ResultBatch) -> list[bytes]:
    """Each row as a serialised entry of a DetectionList."""
    rows = results.rows
    forms = _forms_of(results.classes, rows.dtype)
    keys: Any = rows["column"].tolist()
    if results.places:
        keys = zip(keys, results.places, strict=True)
    numbers = forms.numbers.iter_unpack(rows.tobytes())
    return list(map(bytes.__mod__, map(forms.__getitem__, keys), numbers))


class _Forms(dict[int | tuple[int, Place], bytes]):
    """For a row's column, or its column and place: its serialised detection, with `%b` in place of
    each float. `numbers` picks those floats' bytes out of the row, in the same order."""

    def __init__(self, classes: Classes, row: np.dtype) -> None:
        self._classes = classes
        codes, self._blank = "", b""
        for name in row.names or ():
            field = row[name]
            if field.base != np.float32:
                codes += f"{field.itemsize}x"
                continue
            codes += "4s" * (field.itemsize // 4)
            self._blank += pb.Detection(**{name: _blank(name, field.shape)}).SerializeToString()
        self.numbers = struct.Struct(codes)

    def __missing__(self, key: int | tuple[int, Place]) -> bytes:
        column, place = key if isinstance(key, tuple) else (key, NOWHERE)
        label, class_id = self._classes.pairs[column]
        named = pb.Detection(label=label, class_id=class_id, region=place.region, zones=place.zones)
        names = named.SerializeToString()
        names = field_head(_DETECTION, len(names) + len(self._blank)) + names
        numbers = self._blank.replace(b"%", b"%%").replace(_BLANK_BYTES, b"%b")
        if len(self) > _MOST_FORMS + len(self._classes.pairs):  # places are up to the callers
            self.clear()
        self[key] = form = names.replace(b"%", b"%%") + numbers
        return form


_forms_of = lru_cache(maxsize=64)(_Forms)


def _blank(name: str, shape: tuple[int, ...]) -> Any:
    if name == "box":
        return pb.Box(x1=_BLANK, y1=_BLANK, x2=_BLANK, y2=_BLANK)
    return [pb.Point(x=_BLANK, y=_BLANK)] * shape[0] if name == "keypoints" else _BLANK


def failure_of(request_id: str, error: DetectError) -> pb.DetectResponse:
    """For a stream, which goes on after a failed request."""
    return pb.DetectResponse(id=request_id, error=error.to_dict())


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

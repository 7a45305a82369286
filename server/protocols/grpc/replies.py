"""Writes the replies of `ssdserve.v1`.

Setting a detection's fields one by one in protobuf costs more than the GPU spends on it. Messages
that are joined end to end are read as one, so each is put together from parts: protobuf serialises
a class's names once, and NumPy fills all the rows' numbers into copies of a blank detection.
"""

import re
import struct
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

_ID = pb.Result.ID_FIELD_NUMBER << 3 | DELIMITED  # a DetectResponse's has the same number
_RESULTS = pb.DetectResponse.RESULTS_FIELD_NUMBER << 3 | DELIMITED
_DETECTIONS = pb.Result.DETECTIONS_FIELD_NUMBER << 3 | DELIMITED
_DETECTION = pb.DetectionList.DETECTIONS_FIELD_NUMBER << 3 | DELIMITED
_PARTIAL = pb.Result(partial=True).SerializeToString()
_BLANK = 1.0  # stands for each number in a blank message
_BLANK_BYTES = struct.pack("<f", _BLANK)
_BLANK_TIMING = dict.fromkeys(pb.Timing.DESCRIPTOR.fields_by_name, _BLANK)
# What comes before each of its numbers.
_INTAKE, _QUEUE, _DECODE, _NETWORK, _TOTAL, _ = (
    pb.DetectResponse(timing=_BLANK_TIMING).SerializeToString().split(_BLANK_BYTES)
)
_pack_timing = struct.Struct(f"<{len(_INTAKE)}sf" + "sf" * 4).pack
_MOST_FORMS = 1024
_head = lru_cache(maxsize=4096)(field_head)


def response_of(request_id: str, packed: bool, reply: Reply) -> bytes:
    """A serialised DetectResponse."""
    results, took, name = reply.results, reply.timing, request_id.encode()
    timing = _pack_timing(
        *(_INTAKE, took.intake * 1e3, _QUEUE, took.queue * 1e3, _DECODE, took.decode * 1e3),
        *(_NETWORK, took.network * 1e3, _TOTAL, took.total * 1e3),
    )
    model = _model(reply.model.manifest.name, reply.model.version)
    parts = [_head(_ID, len(name)), name, model, timing]
    if packed and is_worth_packing(results):
        parts.append(packed_of(results))
    else:
        _add_results(parts, results)
    return b"".join(parts)


def _add_results(parts: list[bytes], results: ResultBatch) -> None:
    halves = _forms_of(results.classes, results.rows.dtype).detections(results)
    offsets, sizes = results.offsets.tolist(), results.sizes.tolist()
    for index, id_ in enumerate(results.ids):
        if index in results.errors:
            failed = pb.Result(id=id_, error=results.errors[index].to_dict())
            parts.append(pb.DetectResponse(results=[failed]).SerializeToString())
            continue
        name, found = id_.encode(), b"".join(halves[2 * offsets[index] : 2 * offsets[index + 1]])
        head = _head(_ID, len(name)) + name + _size(*sizes[index]) + _head(_DETECTIONS, len(found))
        if index in results.partial:
            head = _PARTIAL + head
        parts += _head(_RESULTS, len(head) + len(found)), head, found


@lru_cache(maxsize=64)
def _model(name: str, version: str) -> bytes:
    return pb.DetectResponse(model=name, model_version=version).SerializeToString()


@lru_cache(maxsize=4096)
def _size(width: int, height: int) -> bytes:
    return pb.Result(width=width, height=height).SerializeToString()


class _DetectionForms(dict[int | tuple[int, Place], bytes]):
    """For a row's column, or its column and place: the start of its entry in a DetectionList,
    which is all but the numbers."""

    def __init__(self, classes: Classes, row: np.dtype) -> None:
        self._classes = classes
        self._blank = b""
        self._fields = []  # each one's name, and the offset and strides of its numbers in the blank
        for name in row.names or ():
            if row[name].base == np.float32:
                blank, shape = _blank(name, row[name].shape), row[name].shape
                at = [match.start() for match in re.finditer(re.escape(_BLANK_BYTES), blank)]
                places = len(self._blank) + np.reshape(at, shape)
                strides = [
                    int(np.diff(places, axis=axis).max(initial=0)) for axis in range(len(shape))
                ]
                self._fields.append((name, int(places.min()), strides))
                self._blank += blank
        self._numbers = np.dtype(f"V{len(self._blank)}")

    def detections(self, results: ResultBatch) -> list[bytes]:
        """Each row's entry, in two halves."""
        if not (count := len(rows := results.rows)):
            return []
        numbers, size = bytearray(self._blank * count), len(self._blank)
        for name, offset, strides in self._fields:
            field = rows[name]
            np.ndarray(field.shape, field.dtype, numbers, offset, (size, *strides))[...] = field
        keys: Any = rows["column"].tolist()
        if results.places:
            keys = zip(keys, results.places, strict=True)
        halves = [b""] * (2 * count)
        halves[::2] = map(self.__getitem__, keys)
        halves[1::2] = np.ndarray(count, self._numbers, numbers).tolist()
        return halves

    def __missing__(self, key: int | tuple[int, Place]) -> bytes:
        column, place = key if isinstance(key, tuple) else (key, NOWHERE)
        label, class_id = self._classes.pairs[column]
        named = pb.Detection(label=label, class_id=class_id, region=place.region, zones=place.zones)
        names = named.SerializeToString()
        if len(self) > _MOST_FORMS + len(self._classes.pairs):  # places are up to the callers
            self.clear()
        self[key] = form = field_head(_DETECTION, len(names) + len(self._blank)) + names
        return form


_forms_of = lru_cache(maxsize=64)(_DetectionForms)


def _blank(name: str, shape: tuple[int, ...]) -> bytes:
    value: Any = _BLANK
    if name == "box":
        value = pb.Box(x1=_BLANK, y1=_BLANK, x2=_BLANK, y2=_BLANK)
    elif name == "keypoints":
        value = [pb.Point(x=_BLANK, y=_BLANK)] * shape[0]
    return pb.Detection(**{name: value}).SerializeToString()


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

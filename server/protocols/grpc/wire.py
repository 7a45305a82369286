"""The server's hand-written protobuf, with wire.c.

protobuf would copy each file twice, into its message and out again, and setting a detection's
fields one by one costs more than the GPU spends on it. So files are found, and results written,
here; protobuf handles everything around them. The buffers serve one thread, the event loop's.
"""

import struct
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np

from ssdserve.errors import DetectError
from ssdserve.gpu.structs import CStruct
from ssdserve.limits import MIB
from ssdserve.native.library import Library, output
from ssdserve.native.spans import SPAN, address_of, spans_of
from ssdserve.proto import detector_pb2 as pb
from ssdserve.proto.wire import parse
from ssdserve.server.frontend.call import Reply
from ssdserve.server.ipc.items import RowTable
from ssdserve.server.ipc.pool_state import ServedModel

_MOST_FILES = 1024
_SPLIT = CStruct("Split", count="i8", with_options="i8", edges=f"({_MOST_FILES},2)i8")
_ANSWER = CStruct(
    "Answer",
    extras="u8",  # 0, or a Span for each row: its region and zones, serialised
    width="i4",
    height="i4",
    partial="i4",
    failed="i4",
)


def _tags(**messages: Any) -> dict[str, int]:
    """Such as RESULT_ID, for the first byte of `Result.id`."""
    return {
        f"{prefix}_{field.name}".upper(): field.number << 3
        | (2 if field.type in (field.TYPE_MESSAGE, field.TYPE_STRING, field.TYPE_BYTES) else 0)
        for prefix, message in messages.items()
        for field in message.DESCRIPTOR.fields
    }


_LIBRARY = Library(
    Path(__file__).with_suffix(".c"),
    [SPAN, _SPLIT, _ANSWER],
    {
        "MOST_FILES": _MOST_FILES,
        "REST_BYTES": MIB,
        **_tags(request=pb.DetectRequest, image=pb.Image, response=pb.DetectResponse),
        **_tags(result=pb.Result, list=pb.DetectionList, detection=pb.Detection),
    },
)
_split_request = _LIBRARY.function("split_request", "pipp", brief=True)
_write_results = _LIBRARY.function("write_results", "ppipipi", brief=True)
_split, _to_split = output(_SPLIT.size)
_bytes, _to_bytes = output(MIB)
_split_numbers, _scratch = memoryview(_split).cast("q"), memoryview(_bytes)
# DetectResponse.timing: its tag and length, then each float's tag and value.
_pack_timing = struct.Struct("<2s" + "cf" * 5).pack


def read_request(data: bytes) -> tuple[pb.DetectRequest, list[memoryview] | None, bool]:
    """The message without its files, those as views of `data`, and whether any image may have
    options. With None, the message is whole."""
    size = _split_request(data, len(data), _to_split, _to_bytes)
    # The views keep all of `data` alive, and only they count towards the queue's limit.
    if not 0 <= 2 * size < len(data):
        return parse(data, pb.DetectRequest), None, True
    view, edges = memoryview(data), iter(_split_numbers[2 : 2 + 2 * _split_numbers[0]])
    files = [view[start:end] for start, end in zip(edges, edges, strict=True)]
    return parse(_scratch[:size].tobytes(), pb.DetectRequest), files, bool(_split_numbers[1])


def error_of(error: DetectError) -> pb.Error:
    return pb.Error(code=error.code, message=error.message, retryable=error.retryable)


def response_of(request_id: str, reply: Reply) -> bytes:
    """A serialised DetectResponse."""
    answers, alive, pack = [], [], _ANSWER.flat.pack
    parts: list[bytes] = []
    for index, (id_, answer) in enumerate(zip(reply.ids, reply.answers, strict=True)):
        if type(answer) is not tuple:
            parts += id_.encode(), error_of(answer).SerializeToString()
            answers.append(pack(0, 0, 0, False, True))
            continue
        (view_plan, rows), extras = answer, 0
        if view_plan.plan.table.regions or reply.zones:
            texts = _extras(view_plan.plan.table, rows, reply.zones.get(index))
            alive.append((texts, spans := spans_of(texts)))
            extras = address_of(spans)
        parts += id_.encode(), rows
        answers.append(
            pack(extras, view_plan.width, view_plan.height, index in reply.partial, False)
        )
    model, classes, _ = _model_parts(reply.model)
    keypoints = reply.model.manifest.head.keypoints
    given = b"".join(answers), spans_of(parts), len(answers), classes, keypoints
    results, size = _scratch, _write_results(*given, _to_bytes, MIB)
    if size > MIB:
        larger, to_larger = output(size)
        results, size = memoryview(larger), _write_results(*given, to_larger, size)
    t = reply.timing
    timing = _pack_timing(
        *(b"\x32\x19", b"\x0d", t.intake * 1e3, b"\x15", t.queue * 1e3, b"\x1d", t.decode * 1e3),
        *(b"\x25", t.network * 1e3, b"\x2d", t.total * 1e3),
    )
    head = pb.DetectResponse(id=request_id).SerializeToString() if request_id else b""
    return b"".join([head, model, results[:size], timing])


def _extras(table: RowTable, rows: bytes, zones: list[tuple[str, ...]] | None) -> list[bytes]:
    crops = np.frombuffer(rows, table.dtype)["crop"].tolist()
    return [
        _extra(table.regions[crop] if table.regions else "", zones[row] if zones else ())
        for row, crop in enumerate(crops)
    ]


@lru_cache(maxsize=1024)
def _extra(region: str, zones: tuple[str, ...]) -> bytes:
    return pb.Detection(region=region, zones=zones).SerializeToString()


@lru_cache(maxsize=64)
def _model_parts(model: ServedModel) -> tuple[bytes, bytes, list[bytes]]:
    """Its name and version; and spans of each column's label and id, with what they point to."""
    classes = [
        pb.Detection(label=kind.label, class_id=kind.id).SerializeToString() if kind else b""
        for kind in model.manifest.classes
    ]
    named = pb.DetectResponse(model=model.manifest.name, model_version=model.version)
    return named.SerializeToString(), spans_of(classes), classes

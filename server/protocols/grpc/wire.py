"""Parses messages, and walks their fields on the wire where parsing alone would cost too much."""

import struct
from functools import lru_cache
from typing import Any, TypeVar

from google.protobuf.message import DecodeError, Message

from ssdserve.errors import DetectError, ErrorCode
from ssdserve.limits import MIB
from ssdserve.proto import detector_pb2 as pb
from ssdserve.server.frontend.call import Outcome
from ssdserve.server.ipc.pool_state import ServedModel

M = TypeVar("M", bound=Message)

_VARINT, DELIMITED = 0, 2  # wire types
_GROUP_MARKS = 3, 4
_FIXED_BYTES = {1: 8, 5: 4}
_BEYOND = 1 << 62  # any message's end
_COUNTED_FROM_BYTES = 8 * MIB  # below this the worst is bearable, and the walk is not free
_MOST_FIELDS = 250_000


def parse(data: bytes, kind: type[M]) -> M:
    if len(data) > _COUNTED_FROM_BYTES:
        check_field_count(data, kind.DESCRIPTOR)
    try:
        return kind.FromString(data)
    except DecodeError:
        message = f"the bytes sent are not a {kind.DESCRIPTOR.name}"
        raise DetectError(ErrorCode.INVALID_ARGUMENT, message) from None


def varint(data: bytes, at: int) -> tuple[int, int]:
    """Its value, and where it ends. One that is cut short or too long ends beyond the data."""
    value = shift = 0
    for byte in data[at : at + 10]:
        at += 1
        value |= (byte & 0x7F) << shift
        if byte < 0x80:
            return value, at
        shift += 7
    return 0, _BEYOND


def skip_value(data: bytes, tag: int, at: int) -> int:
    """Where the field ends. A group, which no message of ours has, ends beyond the data."""
    if tag & 7 == _VARINT:
        return varint(data, at)[1]
    if tag & 7 == DELIMITED:
        return sum(varint(data, at))
    return at + _FIXED_BYTES.get(tag & 7, _BEYOND)


def delimited(tag: int, body: bytes) -> bytes:
    """A whole field, for a tag of one byte."""
    head, length = [tag], len(body)
    while length >= 0x80:
        head.append(length & 0x7F | 0x80)
        length >>= 7
    return bytes([*head, length]) + body


def check_field_count(data: bytes, kind: Any) -> None:
    """A field can take two bytes on the wire and fifty once parsed, so a message of empty images
    or labels would spend gigabytes before any limit on their number was looked at.

    `kind` is a message descriptor. Bytes that are no message pass, for the parser to refuse.
    """
    left, waiting = _MOST_FIELDS, [(kind, 0, len(data))]
    while waiting:
        kind, at, end = waiting.pop()
        while at < end:
            tag, at = varint(data, at)
            left -= 1
            if tag & 7 == DELIMITED:
                length, at = varint(data, at)
                field = kind.fields_by_number.get(tag >> 3)
                if field and field.message_type:
                    waiting.append((field.message_type, at, min(at + length, end)))
                elif field and field.type not in (field.TYPE_BYTES, field.TYPE_STRING):
                    left -= length  # packed numbers, of a byte each at least
                at += length
            elif tag & 7 not in _GROUP_MARKS:  # the parser passes over a group, and so must this
                at = skip_value(data, tag, at)
            if left < 0:
                message = f"the request has over {_MOST_FIELDS:,} images, labels and other fields"
                raise DetectError(ErrorCode.TOO_LARGE, message)


_IMAGES = pb.DetectRequest.IMAGES_FIELD_NUMBER << 3 | DELIMITED
_ID, _ENCODED, _OPTIONS = (
    pb.Image.DESCRIPTOR.fields_by_name[name].number << 3 | DELIMITED
    for name in ("id", "encoded", "options")
)
_MOST_FIELDS = 1024  # walked here, where a field costs a hundred times what it does in protobuf

Files = dict[int, memoryview]  # by the index of their image


def read_request(data: bytes) -> tuple[pb.DetectRequest, Files]:
    """The message without the files, which are views of `data`. Any may stay in the message."""
    parts, files = _split(data)
    # The views keep all of `data` alive, and only they count towards the queue's limit.
    if 2 * sum(map(len, files.values())) <= len(data):
        return parse(data, pb.DetectRequest), {}
    return parse(b"".join(parts), pb.DetectRequest), files


def _split(data: bytes) -> tuple[list[memoryview | bytes], Files]:
    view, size = memoryview(data), len(data)
    parts: list[memoryview | bytes] = []
    files: Files = {}
    kept = at = index = 0  # `parts` stands for data[:kept]
    for _ in range(_MOST_FIELDS):
        field = at
        tag, at = varint(data, at)
        if tag != _IMAGES:
            at = skip_value(data, tag, at)
        else:
            length, start = varint(data, at)
            at = start + length
            if at <= size and (spans := _file_of(data, start, at)):
                before, first, last = spans
                if kept < field:
                    parts.append(view[kept:field])
                parts.append(delimited(_IMAGES, data[start:before] + data[last:at]))
                files[index], kept = view[first:last], at
            index += 1
        if at >= size:
            break
    return [*parts, view[kept:]], files


def _file_of(data: bytes, at: int, end: int) -> tuple[int, int, int] | None:
    """Where an image's `encoded` field starts, and where its bytes start and end. Only for the
    order that protobuf writes: any id, the file, any options."""
    if at < end and data[at] == _ID:
        at = sum(varint(data, at + 1))
    if at >= end or data[at] != _ENCODED:
        return None
    length, first = varint(data, at + 1)
    after = last = first + length
    if last < end and data[last] == _OPTIONS:
        after = sum(varint(data, last + 1))
    return (at, first, last) if after == end else None


# Detection.box with its four fields, then Detection.score: each a tag and four bytes.
_FLOATS = b"\x22\x14\x0d%b\x15%b\x1d%b%%%b\x1d%b"  # the tag 0x25 is "%"
_PLACEHOLDER = _FLOATS % ((struct.pack("<f", 1),) * 5)


def encode_detections(outcome: Outcome, model: ServedModel) -> bytes:
    rows, regions = outcome.rows, outcome.regions
    columns = rows["column"].tolist()
    if regions:
        crops = zip(columns, rows["crop"].tolist(), strict=True)
        templates = [_template(model, column, regions[crop]) for column, crop in crops]
    else:
        templates = list(map(_plain_templates(model).__getitem__, columns))
    return b"".join(templates) % _floats_of(len(rows)).unpack(rows.tobytes())


@lru_cache(maxsize=256)
def _floats_of(count: int) -> struct.Struct:
    """Of that many DETECTIONs, left as bytes."""
    return struct.Struct("4s4s4s4s4s4x" * count)


@lru_cache(maxsize=64)
def _plain_templates(model: ServedModel) -> list[bytes]:
    """By column, with no region."""
    classes = enumerate(model.manifest.classes)
    return [_template(model, column, "") if kind else b"" for column, kind in classes]


@lru_cache(maxsize=8192)
def _template(model: ServedModel, column: int, region: str) -> bytes:
    kind = model.manifest.classes[column]
    assert kind is not None  # such columns are barred by their thresholds
    detection = pb.Detection(label=kind.label, class_id=kind.id, region=region)
    words = detection.SerializeToString()
    detection.MergeFromString(_PLACEHOLDER)
    entry = pb.DetectionList(detections=[detection]).SerializeToString()
    tag_and_length = entry[: -detection.ByteSize()]
    return (tag_and_length + words).replace(b"%", b"%%") + _FLOATS

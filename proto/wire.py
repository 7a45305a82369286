"""All the protobuf that is read or written by hand.

protobuf would copy each file twice, into its message and out again, and setting a detection's
fields one by one costs more than the GPU spends on it. So files are framed and found here, and
detections filled into templates; protobuf handles everything around them.
"""

from typing import Any, TypeVar

from google.protobuf.message import DecodeError, Message

from ssdserve.errors import DetectError, ErrorCode
from ssdserve.limits import MIB
from ssdserve.proto import detector_pb2 as pb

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


def field_head(tag: int, length: int) -> bytes:
    """What comes before the body of a delimited field, for a tag of one byte."""
    head = [tag]
    while length >= 0x80:
        head.append(length & 0x7F | 0x80)
        length >>= 7
    return bytes([*head, length])


def delimited(number: int, *parts: bytes) -> list[bytes]:
    """A whole field, left in parts so that a file is copied only when the message is joined."""
    return [field_head(number << 3 | DELIMITED, sum(map(len, parts))), *parts]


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
                parts += delimited(_IMAGES >> 3, data[start:before], data[last:at])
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
_DETECTIONS = pb.DetectionList.DETECTIONS_FIELD_NUMBER << 3 | DELIMITED


def detection_template(label: str, class_id: int, region: str) -> bytes:
    """One entry of a DetectionList, with `%b` for each of its five floats."""
    words = pb.Detection(label=label, class_id=class_id, region=region).SerializeToString()
    head = field_head(_DETECTIONS, len(words) + len(_FLOATS % ((bytes(4),) * 5)))
    return (head + words).replace(b"%", b"%%") + _FLOATS

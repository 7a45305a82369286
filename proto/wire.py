"""Frames a file as a field without copying it, and parses a message only if that is affordable."""

from typing import Any, TypeVar

from google.protobuf.message import DecodeError, Message

from ssdserve.errors import DetectError, ErrorCode
from ssdserve.limits import MIB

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


def varint(data: bytes | memoryview, at: int) -> tuple[int, int]:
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


def delimited(number: int, *parts: bytes | memoryview) -> list[bytes | memoryview]:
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

"""Counts a large message's fields before it is parsed.

A field can take two bytes on the wire and fifty once parsed, so a message of empty images or
labels would spend gigabytes before any limit on their number was looked at.
"""

from typing import Any

from ssdserve.errors import DetectError, ErrorCode
from ssdserve.limits import MIB

COUNTED_FROM_BYTES = 8 * MIB  # below this the worst is bearable, and the walk is not free
_MOST_FIELDS = 250_000
_VARINT, _DELIMITED = 0, 2
_FIXED_BYTES = {1: 8, 5: 4}  # by wire type; the marks around a group have none


def check_field_count(data: bytes, kind: Any) -> None:
    """`kind` is a message descriptor. Bytes that are no message pass, for the parser to refuse."""
    left, waiting = _MOST_FIELDS, [(kind, 0, len(data))]
    while waiting:
        kind, at, end = waiting.pop()
        while at < end:
            tag, at = _varint(data, at)
            left -= 1
            if tag & 7 == _VARINT:
                _, at = _varint(data, at)
            elif tag & 7 == _DELIMITED:
                length, at = _varint(data, at)
                field = kind.fields_by_number.get(tag >> 3)
                if field and field.message_type:
                    waiting.append((field.message_type, at, min(at + length, end)))
                elif field and field.type not in (field.TYPE_BYTES, field.TYPE_STRING):
                    left -= length  # packed numbers, of a byte each at least
                at += length
            else:
                at += _FIXED_BYTES.get(tag & 7, 0)
            if left < 0:
                message = f"the request has over {_MOST_FIELDS:,} images, labels and other fields"
                raise DetectError(ErrorCode.TOO_LARGE, message)


def _varint(data: bytes, at: int) -> tuple[int, int]:
    value = length = 0
    for length, byte in enumerate(data[at : at + 10], 1):
        value |= (byte & 0x7F) << 7 * (length - 1)
        if byte < 0x80:
            break
    return value & 0xFFFF_FFFF, at + length

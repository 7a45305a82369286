"""Reads JSON bodies, and the base64 in them."""

import binascii
import codecs
from typing import Any

import msgspec

from ssdserve.errors import DetectError, ErrorCode, invalid

# Parsed, a value of two bytes takes up to seventy, so they are counted first.
_MOST_VALUES = 4_000_000
_MOST_CONTAINERS = 1_000_000
_URL_SAFE = bytes.maketrans(b"-_", b"+/")


def parse_json(text: bytes, kind: Any) -> Any:
    if len(text) > _MOST_CONTAINERS and (
        text.count(b",") > _MOST_VALUES or text.count(b"[") + text.count(b"{") > _MOST_CONTAINERS
    ):
        message = "the JSON has too many values; send images as base64, or in binary"
        raise DetectError(ErrorCode.TOO_LARGE, message)
    try:
        return msgspec.json.decode(text.removeprefix(codecs.BOM_UTF8), type=kind)
    except (msgspec.MsgspecError, UnicodeError, RecursionError) as error:
        raise invalid(f"the JSON is not valid: {error!s:.200}") from None


def from_base64(text: str) -> bytes | DetectError:
    """In either alphabet, wrapped or not, bare or as a `data:` URL. A bad image fails alone."""
    if text.startswith("data:"):
        text = text.partition(",")[2]
    try:
        data = text.encode().translate(_URL_SAFE, b" \t\r\n")
        return binascii.a2b_base64(data + b"=" * (-len(data) % 4), strict_mode=True)
    except ValueError as error:
        return invalid(f"the image is not base64: {error}")

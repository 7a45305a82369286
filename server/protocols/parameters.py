"""Flat names and values: an HTTP query or form, or Open Inference parameters."""

import sys
from collections.abc import Mapping
from typing import Any

from ssdserve.errors import DetectError, ErrorCode
from ssdserve.options import NO_OPTIONS, Options, number

Value = Any  # text to be read, or as JSON or protobuf typed it

_MOST_CHARACTERS = 1 << 20  # a list, once parsed, is many times the size of its text
_AMOUNT = number(0, sys.float_info.max, "a number, 0 or more")


def options_of(parameters: Mapping[str, Value]) -> Options:
    for name, value in parameters.items():
        if isinstance(value, str) and len(value) > _MOST_CHARACTERS:
            message = f"{name:.80} is over {_MOST_CHARACTERS:,} characters"
            raise DetectError(ErrorCode.TOO_LARGE, message)
    return Options.of(parameters, text=True) if parameters else NO_OPTIONS


def amount_of(name: str, value: Value) -> float:
    """A parameter that is not an option, such as a time-out."""
    return _AMOUNT.read(name, value, text=isinstance(value, str))

"""Options as flat names and values: an HTTP query or form, or Open Inference parameters.

Only the spelling is checked here. Whether a value makes sense is the planner's to say.
"""

import math
import re
from collections.abc import Callable, Mapping
from typing import Any

import msgspec

from ssdserve.errors import DetectError, ErrorCode, invalid, quoted
from ssdserve.options import Options, Tiles
from ssdserve.server.frontend.call import NO_OPTIONS

Value = str | bool | int | float

_MOST_CHARACTERS = 1 << 20  # a list, once parsed, is many times the size of its text
_TILES = re.compile(r"(\d{1,9})[xX×](\d{1,9})(?::(\d*\.?\d+))?")


def options_of(parameters: Mapping[str, Value]) -> Options:
    if not parameters:
        return NO_OPTIONS
    for name in parameters.keys() - _OPTIONS.keys():
        raise invalid(f"unknown parameter {quoted(name)}; the options are {', '.join(_OPTIONS)}")
    return Options(**{name: _read(name, v, *_OPTIONS[name]) for name, v in parameters.items()})


def amount_of(name: str, value: Value) -> float:
    """A parameter that is not an option, such as a time-out."""
    return _read(name, value, _amount, "a number, 0 or more")


def _read(name: str, value: Value, parse: Callable[[Any], Any], form: str) -> Any:
    if isinstance(value, str) and len(value) > _MOST_CHARACTERS:
        raise DetectError(ErrorCode.TOO_LARGE, f"{name} is over {_MOST_CHARACTERS:,} characters")
    try:
        return parse(value)
    except (msgspec.MsgspecError, TypeError, ValueError):
        raise invalid(f"{name} is {quoted(value)}; it must be {form}") from None


def _scalar(kind: Any) -> Callable[[Value], Any]:
    return lambda value: msgspec.convert(value, kind, strict=False)


def _number(value: Value) -> float:
    if isinstance(value, bool):
        raise TypeError
    return float(value)  # which, unlike JSON, takes ".5"


def _amount(value: Value) -> float:
    if not 0 <= (number := _number(value)) < math.inf:
        raise ValueError
    return number


def _labels(value: Value) -> list[str]:
    text = msgspec.convert(value, str)
    if text.lstrip().startswith("["):  # for labels that hold a comma
        return msgspec.json.decode(text, type=list[str])
    return [label.strip() for label in text.split(",") if label.strip()]


def _tiles(text: str) -> Tiles:
    if not (match := _TILES.fullmatch(text)):
        raise ValueError
    tiles = Tiles(int(match[1]), int(match[2]))
    return tiles._replace(overlap=float(match[3])) if match[3] else tiles


_NUMBER = _number, "a number"
_WHOLE = _scalar(int), "a whole number"
_SWITCH = _scalar(bool), "true or false"

_OPTIONS: dict[str, tuple[Callable[[Any], Any], str]] = {
    "min_score": _NUMBER,
    "max_detections": _WHOLE,
    "iou_threshold": _NUMBER,
    "labels": (_labels, 'names with commas, or JSON such as ["person", "car"]'),
    "nms": (_scalar(str), "the name of a mode"),
    "force_suppress": _SWITCH,
    "nms_topk": _WHOLE,
    "label_min_scores": (
        msgspec.json.Decoder(dict[str, float]).decode,
        'JSON such as {"person": 0.6}',
    ),
    "flip_horizontal": _SWITCH,
    "flip_vertical": _SWITCH,
    "regions": (
        msgspec.json.Decoder(dict[str, tuple[float, float, float, float]]).decode,
        'JSON such as {"door": [0.1, 0, 0.5, 1]}',
    ),
    "tiles": (_tiles, "rows and columns such as 2x3, or with an overlap 2x3:0.25"),
    "allow_partial": _SWITCH,
}

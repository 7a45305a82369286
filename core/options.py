"""What a caller may ask for, and how each option is checked and written as text.

A new option is one field of `Options` and one of `Options` in detector.proto. The clients, the
protocols and the flags all follow from those two.
"""

import json
import re
from collections.abc import Callable, Mapping
from copy import copy
from dataclasses import dataclass, field, fields
from itertools import islice
from numbers import Real
from typing import Any, Literal, NamedTuple, get_args

from ssdserve.errors import DetectError, invalid, quoted

NmsMode = Literal["per_class", "best_class", "agnostic", "weighted"]

MOST_DETECTIONS = 1000  # what the kernels can keep
_MOST_NAME = 256
# Entries are counted before they are checked, which takes microseconds for each. A server has
# lower limits of its own for regions and labels.
_MOST_REGIONS, _MOST_LABELS = 1024, 1 << 16
MOST_POLYGONS, _MOST_CORNERS = 32, 64
_MOST_OVERLAP = 0.9
_TILES = re.compile(r"(\d{1,9})[xX×](\d{1,9})(?::(\d*\.?\d+))?")


class Region(NamedTuple):
    """A named rectangle, in 0 to 1 of the upright image."""

    name: str
    x1: float
    y1: float
    x2: float
    y2: float


Polygon = tuple[tuple[float, float], ...]  # corners, in 0 to 1 of the upright image


class Zone(NamedTuple):
    name: str
    polygon: Polygon


class Tiles(NamedTuple):
    rows: int
    columns: int
    overlap: float = 0.2


@dataclass(frozen=True)
class OptionKind:
    """Both functions raise TypeError or ValueError for what is not of this kind."""

    form: str  # completes "it must be ..."
    check: Callable[[Any], Any]  # gives the value as it is stored
    parse: Callable[[str], Any]  # reads text, for `check`
    entry: str = ""  # of a collection: an example of one entry, as a flag takes it

    def read(self, name: str, value: Any, text: bool = False) -> Any:
        try:
            return self.check(self.parse(value) if text else value)
        except (TypeError, ValueError, OverflowError, RecursionError):
            raise invalid(f"{name} is {quoted(value)}; it must be {self.form}") from None


def number(least: float, most: float, form: str = "", whole: bool = False) -> OptionKind:
    def check(value: Any) -> float:
        if isinstance(value, bool) or not isinstance(value, Real):
            raise TypeError
        if not least <= (exact := float(value)) <= most or (whole and exact % 1):
            raise ValueError
        return int(exact) if whole else exact

    return OptionKind(form or f"a {'whole ' * whole}number from {least} to {most}", check, float)


def _one_of(values: Mapping[Any, Any]) -> Callable[[Any], Any]:
    def look_up(value: Any) -> Any:
        if value not in values:
            raise ValueError
        return values[value]

    return look_up


def _text(value: Any) -> str:
    if not isinstance(value, str):
        raise TypeError
    value.encode()  # a lone surrogate fits in no message
    return str(value)


def _labels(value: Any) -> tuple[str, ...]:
    return tuple(
        map(_text, [value] if isinstance(value, str) else _few("labels", value, _MOST_LABELS))
    )


def _parse_labels(text: str) -> Any:
    if text.lstrip().startswith("["):  # for labels that hold a comma
        return json.loads(text)
    return [label.strip() for label in text.split(",") if label.strip()]


def _label_scores(value: Any) -> tuple[tuple[str, float], ...]:
    pairs = _few("labels", value.items() if isinstance(value, Mapping) else value, _MOST_LABELS)
    scores = []
    for label, score in sorted(dict(pairs).items()):
        if not _is_share(score):
            score = _SHARE.read(f"the min_score of {quoted(label)}", score)
        scores.append((_text(label), score))
    return tuple(scores)


def _is_share(value: Any) -> bool:
    """A quick look that spares most values the full check."""
    return type(value) is float and 0 <= value <= 1


def _regions(value: Any) -> tuple[Region, ...]:
    if isinstance(value, Mapping):
        value = [(name, *box) for name, box in _few("regions", value.items(), _MOST_REGIONS)]
    return tuple(_region(Region(*region)) for region in _few("regions", value, _MOST_REGIONS))


def _region(given: Region) -> Region:
    name, (x1, y1, x2, y2) = _name(given.name, "region"), given[1:]
    if not all(map(_is_share, given[1:])):
        edges = zip(Region._fields[1:], given[1:], strict=True)
        x1, y1, x2, y2 = (_SHARE.read(f"{e} of region {quoted(name)}", at) for e, at in edges)
    if x1 >= x2 or y1 >= y2:
        raise invalid(f"region {quoted(name)} is empty; it needs x1 < x2 and y1 < y2")
    return Region(name, x1, y1, x2, y2)


def _name(name: Any, owner: str) -> str:
    if not (isinstance(name, str) and 0 < len(name) <= _MOST_NAME):
        raise invalid(f"a {owner} needs a name of 1 to {_MOST_NAME} characters")
    return _text(name)


def _polygon(name: str, corners: Any) -> Polygon:
    """From (x, y) pairs, or from x, y, x, y and so on."""
    corners = list(islice(corners, 2 * _MOST_CORNERS + 2))
    if all(isinstance(each, Real) for each in corners):
        corners = list(zip(corners[::2], corners[1::2], strict=True))
    if not 3 <= len(corners) <= _MOST_CORNERS:
        count = len(corners) if len(corners) < 3 else "too many"
        raise invalid(f"{name} has {count} corners; a polygon has 3 to {_MOST_CORNERS}")
    return tuple(
        [
            (x, y)
            if _is_share(x) and _is_share(y)
            else (_SHARE.read(f"x in {name}", x), _SHARE.read(f"y in {name}", y))
            for x, y in corners
        ]
    )


def _few(name: str, entries: Any, most: int) -> list[Any]:
    """Takes no more than it must from a lazy iterable."""
    if len(taken := list(islice(entries, most + 1))) > most:
        raise invalid(f"too many {name}; the limit is {most:,}")
    return taken


def _zones(value: Any) -> tuple[Zone, ...]:
    return tuple(
        Zone(
            _name(name, "zone"),
            _polygon(f"zone {quoted(name)}", rest[0] if len(rest) == 1 else rest),
        )
        for name, *rest in _few(
            "zones", value.items() if isinstance(value, Mapping) else value, MOST_POLYGONS
        )
    )


def _ignored(value: Any) -> tuple[Polygon, ...]:
    return tuple(
        _polygon("a polygon to ignore", corners)
        for corners in _few("polygons to ignore", value, MOST_POLYGONS)
    )


def _parse_polygons(text: str) -> Any:
    return json.loads(text) if text.lstrip().startswith("[") else [map(float, text.split(","))]


def _tiles(value: Any) -> Tiles:
    rows, columns, overlap = Tiles(*value)
    return Tiles(
        _COUNT.read("tiles.rows", rows),
        _COUNT.read("tiles.columns", columns),
        _OVERLAP.read("tiles.overlap", overlap),
    )


def _parse_tiles(text: str) -> list[float]:
    if not (match := _TILES.fullmatch(text)):
        raise ValueError
    return [float(part) for part in match.groups() if part]


_SHARE, _OVERLAP = number(0, 1), number(0, _MOST_OVERLAP)
_COUNT = number(1, 2**31 - 1, whole=True)
_TOP_K = number(-1, 2**31 - 1, whole=True)
_WORDS = _one_of({"true": True, "1": True, "false": False, "0": False})
SWITCH = OptionKind(
    "true or false", _one_of({0: False, 1: True}), lambda text: _WORDS(text.lower())
)
_MODES = {mode: mode for mode in get_args(NmsMode)}
_MODE = OptionKind(f"one of {', '.join(_MODES)}", _one_of(_MODES), str)
_LABELS = OptionKind('names, such as ["person", "car"]', _labels, _parse_labels, "A,B")
_SCORES = OptionKind(
    'a dict or JSON such as {"person": 0.6}', _label_scores, json.loads, "person=0.6"
)
_REGIONS = OptionKind(
    'a dict or JSON such as {"door": [0.1, 0, 0.5, 1]}', _regions, json.loads, "door=0.1,0,0.5,1"
)
_ZONES = OptionKind(
    'a dict or JSON such as {"door": [[0, 0], [1, 0], [0, 1]]}',
    _zones,
    json.loads,
    "door=0,0,1,0,0,1",
)
_POLYGONS = OptionKind(
    "a list such as [[[0, 0], [1, 0], [0, 1]]]", _ignored, _parse_polygons, "0,0,1,0,0,1"
)
_GRID = OptionKind(
    "(rows, columns), or as text 2x3 or with an overlap 2x3:0.25", _tiles, _parse_tiles
)


def _option(kind: OptionKind, help: str) -> Any:
    return field(default=None, metadata={"kind": kind, "help": help})


@dataclass(frozen=True)
class Options:
    """`None` means "not set here". Values take one form as they are set, lists and dicts becoming
    tuples, so equal options mean the same and work derived from them can be cached. A wrong value
    fails whatever it is used for, through `checked`."""

    min_score: float | None = _option(_SHARE, "Report boxes that score at least this.")
    max_detections: int | None = _option(
        number(1, MOST_DETECTIONS, whole=True), "The most boxes an image."
    )
    iou_threshold: float | None = _option(_SHARE, "The overlap at which NMS suppresses.")
    labels: tuple[str, ...] | None = _option(_LABELS, "Only these.")
    nms: NmsMode | None = _option(_MODE, f"How boxes compete: {', '.join(_MODES)}.")
    force_suppress: bool | None = _option(SWITCH, "In best_class mode, suppress across classes.")
    nms_topk: int | None = _option(_TOP_K, "Candidates that enter NMS; 0 means all.")
    label_min_scores: tuple[tuple[str, float], ...] | None = _option(
        _SCORES, "One label's own threshold."
    )
    flip_horizontal: bool | None = _option(SWITCH, "Mirror what the network sees.")
    flip_vertical: bool | None = _option(SWITCH, "Turn what the network sees upside down.")
    regions: tuple[Region, ...] | None = _option(_REGIONS, "Look only in x1,y1,x2,y2, in 0 to 1.")
    tiles: Tiles | None = _option(_GRID, "Also look in overlapping tiles: ROWSxCOLUMNS[:OVERLAP].")
    allow_partial: bool | None = _option(SWITCH, "Detect in what there is of a damaged file.")
    zones: tuple[Zone, ...] | None = _option(_ZONES, "Name the boxes that stand in this polygon.")
    ignore: tuple[Polygon, ...] | None = _option(
        _POLYGONS, "Drop boxes that stand in this polygon."
    )

    _fault = ""

    def __post_init__(self) -> None:
        try:
            for name, value in self.given().items():
                object.__setattr__(self, name, KINDS[name].read(name, value))
        except DetectError as error:
            object.__setattr__(self, "_fault", error.message)

    def checked(self) -> "Options":
        if self._fault:
            raise invalid(self._fault)
        return self

    @staticmethod
    def of(arguments: Mapping[str, Any], text: bool = False) -> "Options":
        """From keyword arguments. With `text`, strings are read as HTTP and flags spell them."""
        if unknown := arguments.keys() - KINDS.keys():
            known = ", ".join(KINDS)
            raise invalid(f"unknown option {quoted(min(unknown))}; the options are {known}")
        spelt = {name: v for name, v in arguments.items() if text and isinstance(v, str)}
        read = {name: KINDS[name].read(name, value, text=True) for name, value in spelt.items()}
        return Options(**{**arguments, **read}).checked()

    def given(self) -> dict[str, Any]:
        return {name: value for name in KINDS if (value := getattr(self, name)) is not None}

    def over(self, base: "Options") -> "Options":
        """These options, with whatever is unset taken from `base`."""
        merged = copy(base)  # both are checked already, and polygons are slow to check
        vars(merged).update(self.given(), _fault=self._fault or base._fault)
        return merged


KINDS: dict[str, OptionKind] = {option.name: option.metadata["kind"] for option in fields(Options)}
NO_OPTIONS = Options()


def is_tiled(options: Options) -> bool:
    return options.tiles is not None and options.tiles.rows * options.tiles.columns > 1

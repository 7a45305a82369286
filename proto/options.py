"""Between `Options` and its message. Only a field that is not a plain value needs an entry."""

from collections.abc import Callable, Iterator
from typing import Any

from ssdserve.options import Options, Polygon, Tiles
from ssdserve.proto import detector_pb2 as pb

_MODE_PREFIX = "NMS_MODE_"
_MODES = {n: name.removeprefix(_MODE_PREFIX).lower() for name, n in pb.NmsMode.items() if n}


def _tiles(message: pb.Tiles) -> Tiles:
    tiles = Tiles(message.rows, message.columns)
    return tiles._replace(overlap=message.overlap) if message.HasField("overlap") else tiles


def _polygon(corners: Polygon) -> pb.Polygon:
    return pb.Polygon(points=[pb.Point(x=x, y=y) for x, y in corners])


def _corners(message: pb.Polygon) -> Iterator[tuple[float, float]]:
    return ((point.x, point.y) for point in message.points)


# How a field is written, and how it is read: lazily, since too many entries are refused.
_FIELDS: dict[str, tuple[Callable[[Any], Any], Callable[[Any], Any]]] = {
    "nms": (lambda mode: _MODE_PREFIX + mode.upper(), lambda n: _MODES.get(n, n) or None),
    "labels": (lambda labels: {"labels": labels}, lambda message: message.labels),
    "label_min_scores": (lambda pairs: {"scores": dict(pairs)}, lambda message: message.scores),
    "regions": (
        lambda regions: {
            "regions": [
                {"name": r.name, "box": pb.Box(x1=r.x1, y1=r.y1, x2=r.x2, y2=r.y2)} for r in regions
            ]
        },
        lambda message: ((r.name, r.box.x1, r.box.y1, r.box.x2, r.box.y2) for r in message.regions),
    ),
    "tiles": (Tiles._asdict, _tiles),
    "zones": (
        lambda zones: {"zones": [{"name": z.name, "polygon": _polygon(z.polygon)} for z in zones]},
        lambda message: ((zone.name, _corners(zone.polygon)) for zone in message.zones),
    ),
    "ignore": (
        lambda polygons: {"polygons": list(map(_polygon, polygons))},
        lambda message: map(_corners, message.polygons),
    ),
}


def options_message(options: Options) -> pb.Options:
    given = options.given()
    return pb.Options(**{n: _FIELDS[n][0](v) if n in _FIELDS else v for n, v in given.items()})


def options_from(message: pb.Options) -> Options:
    given = {field.name: value for field, value in message.ListFields()}
    return Options.of({n: _FIELDS[n][1](v) if n in _FIELDS else v for n, v in given.items()})

"""A request's options as command-line flags."""

import re
from collections.abc import Callable
from functools import wraps
from typing import Any, get_args

import click

from ssdserve.options import NmsMode, OptionArguments, Region, Tiles

Values = tuple[str, ...]


def _labels(_context: Any, _flag: Any, values: Values) -> list[str] | None:
    return [label.strip() for value in values for label in value.split(",")] or None


def _label_scores(_context: Any, _flag: Any, values: Values) -> dict[str, float] | None:
    try:
        pairs = [value.rsplit("=", 1) for value in values]
        return {label.strip(): float(score) for label, score in pairs} or None
    except ValueError as error:
        raise click.BadParameter("write it as person=0.6") from error


def _regions(_context: Any, _flag: Any, values: Values) -> list[Region] | None:
    try:
        pairs = [value.rsplit("=", 1) for value in values]
        return [Region(name, *map(float, box.split(","))) for name, box in pairs] or None
    except (TypeError, ValueError) as error:
        raise click.BadParameter("write it as door=0.1,0,0.5,1") from error


def _tiles(_context: Any, _flag: Any, value: str | None) -> Tiles | None:
    if value is None:
        return None
    if not (match := re.fullmatch(r"(\d+)[xX×](\d+)(?::(\d*\.?\d+))?", value)):
        raise click.BadParameter("write it as 2x3, or with an overlap as 2x3:0.25")
    tiles = Tiles(int(match[1]), int(match[2]))
    return tiles._replace(overlap=float(match[3])) if match[3] else tiles


def _switch(name: str, text: str) -> Callable[[Any], Any]:
    return click.option(f"--{name}/--no-{name}", default=None, help=text)


_FLAGS = (
    click.option("--min-score", type=float, help="Report boxes that score at least this."),
    click.option("--max-detections", type=int, help="The most boxes an image."),
    click.option("--iou-threshold", type=float, help="The overlap at which NMS suppresses."),
    click.option("--labels", multiple=True, metavar="A,B", callback=_labels, help="Only these."),
    click.option(
        "--label-min-score",
        "label_min_scores",
        multiple=True,
        metavar="LABEL=SCORE",
        callback=_label_scores,
        help="One label's own threshold. Repeats.",
    ),
    click.option("--nms", type=click.Choice(get_args(NmsMode)), help="How boxes compete."),
    _switch("force-suppress", "In best_class mode, suppress across classes too."),
    click.option("--nms-topk", type=int, help="Candidates that enter NMS; 0 means all."),
    _switch("flip-horizontal", "Mirror what the network sees."),
    _switch("flip-vertical", "Turn what the network sees upside down."),
    click.option(
        "--region",
        "regions",
        multiple=True,
        metavar="NAME=X1,Y1,X2,Y2",
        callback=_regions,
        help="Look only here, in 0 to 1 of the image. Repeats.",
    ),
    click.option(
        "--tiles",
        metavar="ROWSxCOLUMNS[:OVERLAP]",
        callback=_tiles,
        help="Also look in overlapping tiles, for small objects.",
    ),
    _switch("allow-partial", "Detect in what there is of a file that was cut short."),
)


def option_flags(function: Callable[..., Any]) -> Callable[..., Any]:
    """Adds the flags to a click command, which gets those given as one argument, `options`."""

    @wraps(function)
    def with_options(**arguments: Any) -> Any:
        given = {name: arguments.pop(name) for name in OptionArguments.__annotations__}
        options = {name: value for name, value in given.items() if value is not None}
        return function(options=options, **arguments)

    for flag in reversed(_FLAGS):
        with_options = flag(with_options)
    return with_options

"""Refuses options that make no sense, saying what would."""

from collections.abc import Collection, Iterable
from numbers import Integral, Real
from typing import NoReturn, get_args

from ssdserve.errors import DetectError, ErrorCode, quoted
from ssdserve.limits import Limits
from ssdserve.options import NmsMode, Options, Region, Tiles, is_tiled

# Accepted options are cached, so their size must be bounded.
_SPARE_LABELS = 256  # for repeats
_MAX_REGION_NAME = 256
_MAX_OVERLAP = 0.9


def check_options(options: Options, labels: Collection[str], limits: Limits) -> None:
    """`options` has the model's defaults filled in."""
    _check_share("min_score", options.min_score)
    _check_share("iou_threshold", options.iou_threshold)
    _check_whole("max_detections", options.max_detections, 1, limits.max_detections)
    _check_whole("nms_topk", options.nms_topk, -1, 2**31 - 1)
    if options.nms not in get_args(NmsMode):
        _refuse(f"nms is {quoted(options.nms)}; the modes are {', '.join(get_args(NmsMode))}")
    if len(options.labels or ()) > len(labels) + _SPARE_LABELS:
        _refuse(f"labels has too many entries; the model's labels are {', '.join(labels)}")
    _check_labels(options.labels or (), labels)
    for label, score in options.label_min_scores or ():
        _check_labels([label], labels)
        _check_share(f"the min_score of {label!r}", score)
    if options.tiles is not None:
        _check_tiles(options.tiles, limits)
    if options.regions:
        if is_tiled(options):
            _refuse("give regions or tiles, not both")
        _check_regions(options.regions, limits)


def _check_labels(given: Iterable[str], known: Collection[str]) -> None:
    for label in given:
        if label not in known:
            _refuse(f"unknown label {quoted(label)}; the model's labels are {', '.join(known)}")


def _check_tiles(tiles: Tiles, limits: Limits) -> None:
    _check_whole("tiles.rows", tiles.rows, 1, 2**31 - 1)
    _check_whole("tiles.columns", tiles.columns, 1, 2**31 - 1)
    _check_share("tiles.overlap", tiles.overlap, _MAX_OVERLAP)
    if tiles.rows * tiles.columns > max(1, limits.max_crops - 1):
        _refuse(
            f"too many tiles: {tiles.rows} x {tiles.columns}, and the limit is "
            f"{limits.max_crops - 1} beside the whole frame (--max-crops)"
        )


def _check_regions(regions: tuple[Region, ...], limits: Limits) -> None:
    if len(regions) > limits.max_crops:
        _refuse(f"too many regions: {len(regions)}; the limit is {limits.max_crops} (--max-crops)")
    for region in regions:
        if not isinstance(region.name, str) or not 0 < len(region.name) <= _MAX_REGION_NAME:
            _refuse(f"a region needs a name of 1 to {_MAX_REGION_NAME} characters")
        for edge in ("x1", "y1", "x2", "y2"):
            _check_share(f"{edge} of region {quoted(region.name)}", getattr(region, edge))
        if region.x1 >= region.x2 or region.y1 >= region.y2:
            _refuse(f"region {quoted(region.name)} is empty; it needs x1 < x2 and y1 < y2")


def _check_share(name: str, value: object, most: float = 1) -> None:
    if not (isinstance(value, Real) and 0 <= float(value) <= most):
        _refuse(f"{name} is {quoted(value)}; it must be a number from 0 to {most}")


def _check_whole(name: str, value: object, least: int, most: int) -> None:
    if not (isinstance(value, Integral) and least <= int(value) <= most):
        _refuse(f"{name} is {quoted(value)}; it must be a whole number from {least} to {most}")


def _refuse(message: str) -> NoReturn:
    raise DetectError(ErrorCode.INVALID_ARGUMENT, message)

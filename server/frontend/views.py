"""Where an image's views lie, and the records that tell the kernels so."""

import numpy as np

from ssdserve.models.multibox.descriptors import RULE, Nms
from ssdserve.options import Options, Region, Tiles, is_tiled
from ssdserve.preprocess.descriptors import VIEW
from ssdserve.preprocess.network_input.views import (
    Rect,
    input_scratch_bytes,
    target_of,
    upright_size,
    view_record,
)
from ssdserve.schema.model_spec import InputSpec
from ssdserve.server.ipc.items import ViewPlan

_ITEM_SLACK = 4096  # of workspace, for descriptors and alignment


def view_plan_of(
    spec: InputSpec,
    options: Options,
    thresholds: bytes,
    stride: int,
    shape: tuple[int, int, int],
) -> ViewPlan:
    """`shape` is the image's width and height as stored, and its EXIF orientation."""
    width, height, orientation = shape
    upright = upright_size(width, height, orientation)
    flips = bool(options.flip_horizontal), bool(options.flip_vertical)
    nms = Nms[str(options.nms).upper()]
    if nms is Nms.BEST_CLASS and options.force_suppress:
        nms = Nms.AGNOSTIC
    suppression = nms, stride, max(0, options.nms_topk or 0), options.iou_threshold
    crops, views, rules = crops_of(options, *upright), b"", b""
    for crop in crops:
        target = target_of(spec, crop)
        views += view_record(upright, orientation, crop, flips, target)
        x = _back_to_pixels(crop.x, crop.width, target.x, target.width, spec.width, flips[0])
        y = _back_to_pixels(crop.y, crop.height, target.y, target.height, spec.height, flips[1])
        edges = crop.x, crop.y, crop.x + crop.width, crop.y + crop.height
        rules += RULE.flat.pack(*suppression, x[0], y[0], x[1], y[1], *edges)
    thresholds *= len(crops)
    scratch = input_scratch_bytes(spec, width, height, np.frombuffer(views, VIEW.dtype))
    scratch += len(views) + len(rules) + len(thresholds) + _ITEM_SLACK
    tiled = is_tiled(options)
    return ViewPlan(upright, len(crops), views, rules, thresholds, stride, tiled, scratch)


def _back_to_pixels(
    start: int, length: int, target_start: int, target_length: int, side: int, flipped: bool
) -> tuple[float, float]:
    """(origin, scale) that undo, on one axis, the way of a crop into the network's input."""
    step = length / target_length
    if flipped:
        return start + length + target_start * step, -side * step
    return start - target_start * step, side * step


def crops_of(options: Options, width: int, height: int) -> list[Rect]:
    """The regions; or the whole frame, followed by any tiles."""
    if options.regions:
        return [_region(region, width, height) for region in options.regions]
    whole = Rect(0, 0, width, height)
    if options.tiles is not None and is_tiled(options):
        return [whole, *_tiles(options.tiles, width, height)]
    return [whole]


def _region(region: Region, width: int, height: int) -> Rect:
    x, y = min(round(region.x1 * width), width - 1), min(round(region.y1 * height), height - 1)
    return Rect(x, y, max(1, round(region.x2 * width) - x), max(1, round(region.y2 * height) - y))


def _tiles(tiles: Tiles, width: int, height: int) -> list[Rect]:
    return [
        Rect(x, y, tile_width, tile_height)
        for y, tile_height in _spans(height, tiles.rows, tiles.overlap)
        for x, tile_width in _spans(width, tiles.columns, tiles.overlap)
    ]


def _spans(length: int, count: int, overlap: float) -> list[tuple[int, int]]:
    side = length / (count - (count - 1) * overlap)
    spans = []
    for index in range(count):
        exact = index * side * (1 - overlap)
        start = min(round(exact), length - 1)
        spans.append((start, max(1, min(round(exact + side), length) - start)))
    return spans

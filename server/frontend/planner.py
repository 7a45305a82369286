"""Turns options and an image's size into the records that the stages read.

Cameras repeat both, so each step is cached.
"""

from dataclasses import replace
from functools import lru_cache

import msgspec
import numpy as np

from ssdserve.info import ModelInfo
from ssdserve.limits import Limits
from ssdserve.models.multibox.descriptors import RULE, Nms
from ssdserve.native.spans import address_of
from ssdserve.options import MOST_DETECTIONS, Options, Region, Tiles, is_tiled
from ssdserve.preprocess.descriptors import VIEW
from ssdserve.preprocess.network_input.views import (
    Rect,
    input_scratch_bytes,
    target_of,
    upright_size,
    view_record,
)
from ssdserve.schema.rows import Classes
from ssdserve.server.frontend.option_checks import check_options
from ssdserve.server.ipc.items import VIEWING, Plan, RowTable, ViewPlan
from ssdserve.server.ipc.pool_state import ServedModel

_ITEM_SLACK = 4096  # of workspace, for descriptors and alignment


class Planner:
    def __init__(self, model: ServedModel, limits: Limits) -> None:
        self.model = model
        self._limits = limits
        manifest = model.manifest
        classes = [entry for entry in manifest.classes if entry is not None]
        self._labels = dict.fromkeys(entry.label for entry in classes)
        most = min(manifest.defaults.max_detections, limits.max_detections)
        self.info = ModelInfo(
            name=manifest.name,
            version=model.version,
            labels=tuple(entry.label for entry in classes),
            class_ids=tuple(entry.id for entry in classes),
            input_width=manifest.input.width,
            input_height=manifest.input.height,
            defaults=replace(
                Options(**msgspec.structs.asdict(manifest.defaults)), max_detections=most
            ),
            engine=model.engine,
        )
        self._classes = Classes((c.label, c.id) if c else ("", -1) for c in manifest.classes)
        self.plan = lru_cache(maxsize=1024)(self._plan)
        self.view_plan = lru_cache(maxsize=8192)(self._view_plan)

    def _plan(self, request: Options, image: Options | None = None) -> Plan:
        given = request if image is None else image.over(request)
        options = given.over(self.info.defaults)
        check_options(options, self._labels, self._limits)
        assert options.max_detections is not None
        stride = options.max_detections
        if given.max_detections is None:  # the model's default is for one network input
            stride = min(stride * len(crops_of(options, 1, 1)), self._limits.max_detections)
        wanted = set(options.labels or self._labels)
        scores = dict(options.label_min_scores or ())
        thresholds = [
            scores.get(label, options.min_score) if label in wanted else np.inf
            for label, _ in self._classes.pairs
        ]
        regions = tuple(region.name for region in options.regions or ())
        return Plan(
            replace(options, max_detections=stride),
            np.array(thresholds, np.float32).tobytes(),
            MOST_DETECTIONS if options.ignore else stride,  # what is ignored must not count
            is_tiled(options),
            bool(options.zones or options.ignore),
            RowTable(self._classes, self.model.manifest.head.keypoints, regions),
        )

    def _view_plan(self, plan: Plan, width: int, height: int, orientation: int) -> ViewPlan:
        spec, options = self.model.manifest.input, plan.options
        upright = upright_size(width, height, orientation)
        flips = bool(options.flip_horizontal), bool(options.flip_vertical)
        crops = crops_of(options, *upright)
        views, rules = b"", b""
        for crop in crops:
            target = target_of(spec, crop)
            views += view_record(upright, orientation, crop, flips, target)
            rules += self._rule(plan, crop, target, flips)
        scratch = input_scratch_bytes(spec, width, height, np.frombuffer(views, VIEW.dtype))
        thresholds = plan.thresholds * len(crops)
        records, sizes = views + rules + thresholds, map(len, (views, rules, thresholds))
        scratch += len(records) + _ITEM_SLACK
        viewing = address_of(records), *sizes, scratch, len(crops), plan.stride, plan.tiled
        return ViewPlan(plan, *upright, VIEWING.flat.pack(*viewing), records)

    def _rule(self, plan: Plan, crop: Rect, target: Rect, flips: tuple[bool, bool]) -> bytes:
        spec, options = self.model.manifest.input, plan.options
        x = _back_to_pixels(crop.x, crop.width, target.x, target.width, spec.width, flips[0])
        y = _back_to_pixels(crop.y, crop.height, target.y, target.height, spec.height, flips[1])
        nms = Nms[str(options.nms).upper()]
        return RULE.flat.pack(
            Nms.AGNOSTIC if nms is Nms.BEST_CLASS and options.force_suppress else nms,
            plan.stride,
            max(0, options.nms_topk or 0),
            options.iou_threshold,
            *(x[0], y[0], x[1], y[1]),
            *(crop.x, crop.y, crop.x + crop.width, crop.y + crop.height),
        )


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

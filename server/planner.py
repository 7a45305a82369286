"""Turns options and an image's size into the records that the stages read.

Cameras repeat both, so each step is cached.
"""

from dataclasses import dataclass, replace
from functools import lru_cache

import msgspec
import numpy as np

from ssdserve.info import ModelInfo
from ssdserve.limits import Limits
from ssdserve.models.descriptors import RULE, Nms
from ssdserve.models.manifest import Manifest
from ssdserve.options import Options
from ssdserve.preprocess.descriptors import VIEW
from ssdserve.preprocess.host_input import input_scratch_bytes
from ssdserve.preprocess.views import Rect, target_of, upright_size, view_record
from ssdserve.server.crops import crops_of, is_tiled
from ssdserve.server.option_checks import check_options


@dataclass(frozen=True, eq=False)
class ServedModel:
    """What a front end knows of a model that the workers have loaded."""

    index: int  # among a worker's models
    manifest: Manifest
    version: str
    engine: str


@dataclass(frozen=True, eq=False)
class Plan:
    """Checked options, with the model's defaults filled in."""

    options: Options
    thresholds: bytes  # float32, one a score column
    max_detections: int
    tiled: bool
    regions: tuple[str, ...]


@dataclass(frozen=True, slots=True)
class Framing:
    """A plan laid over an image of one size and orientation."""

    width: int  # upright
    height: int
    count: int  # of network inputs
    views: bytes
    rules: bytes
    scratch_bytes: int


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
        self.plan = lru_cache(maxsize=1024)(self._plan)
        self.frame = lru_cache(maxsize=4096)(self._frame)

    def _plan(self, request: Options, image: Options | None = None) -> Plan:
        options = request.over(self.info.defaults)
        if image is not None:
            options = image.over(options)
        check_options(options, self._labels, self._limits)
        assert options.max_detections is not None
        wanted = set(options.labels or self._labels)
        scores = dict(options.label_min_scores or ())
        thresholds = [
            scores.get(entry.label, options.min_score)
            if entry is not None and entry.label in wanted
            else np.inf
            for entry in self.model.manifest.classes
        ]
        return Plan(
            options,
            np.array(thresholds, np.float32).tobytes(),
            options.max_detections,
            is_tiled(options),
            tuple(region.name for region in options.regions or ()),
        )

    def _frame(self, plan: Plan, width: int, height: int, orientation: int) -> Framing:
        spec, options = self.model.manifest.input, plan.options
        upright = upright_size(width, height, orientation)
        flips = bool(options.flip_horizontal), bool(options.flip_vertical)
        crops = crops_of(options, *upright)
        views, rules = b"", b""
        for crop in crops:
            target = target_of(spec, crop)
            views += view_record(upright, orientation, crop, flips, target)
            rules += self._rule(options, crop, target, flips)
        scratch = input_scratch_bytes(spec, width, height, np.frombuffer(views, VIEW.dtype))
        return Framing(*upright, len(crops), views, rules, scratch)

    def _rule(self, options: Options, crop: Rect, target: Rect, flips: tuple[bool, bool]) -> bytes:
        spec = self.model.manifest.input
        x = _back_to_pixels(crop.x, crop.width, target.x, target.width, spec.width, flips[0])
        y = _back_to_pixels(crop.y, crop.height, target.y, target.height, spec.height, flips[1])
        nms = Nms[str(options.nms).upper()]
        return RULE.pack(
            Nms.AGNOSTIC if nms is Nms.BEST_CLASS and options.force_suppress else nms,
            options.max_detections,
            max(0, options.nms_topk or 0),
            options.iou_threshold,
            (x[0], y[0]),
            (x[1], y[1]),
            (crop.x, crop.y, crop.x + crop.width, crop.y + crop.height),
        )


def _back_to_pixels(
    start: int, length: int, target_start: int, target_length: int, side: int, flipped: bool
) -> tuple[float, float]:
    """(origin, scale) that undo, on one axis, the way of a crop into the network's input."""
    step = length / target_length
    if flipped:
        return start + length + target_start * step, -side * step
    return start - target_start * step, side * step

"""Checks a call's options against a model, and turns them into what the stages read.

Cameras repeat their options and their frames' size, so both steps are cached.
"""

import pickle
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import msgspec
import numpy as np

from ssdserve.info import ModelInfo
from ssdserve.limits import MIB, Limits
from ssdserve.options import MOST_DETECTIONS, MOST_POLYGONS, Options
from ssdserve.schema.model_spec import InputSpec
from ssdserve.schema.rows import Classes, row_dtype
from ssdserve.server.frontend.option_checks import check_options
from ssdserve.server.frontend.views import crops_of, view_plan_of
from ssdserve.server.ipc.items import ViewPlan
from ssdserve.server.ipc.pool_state import ServedModel
from ssdserve.server.system.sized_cache import SizedCache

_CACHE_BYTES = 16 * MIB
# About what Python's objects take in memory: for each entry, and for each byte of pickled options.
_ENTRY_BYTES, _BYTES_A_PICKLED_BYTE = 512, 8

Shape = tuple[int, int, int]  # an image's width and height as stored, and its EXIF orientation


class ViewPlans(dict[Shape, ViewPlan]):
    """Makes each on its first use, and tells `grow` of the bytes that it takes."""

    def __init__(self, make: Callable[[Shape], ViewPlan], grow: Callable[[int], None]) -> None:
        self._make, self._grow = make, grow

    def __missing__(self, shape: Shape) -> ViewPlan:
        self[shape] = plan = self._make(shape)
        self._grow(_ENTRY_BYTES + len(plan.views) + len(plan.rules) + len(plan.thresholds))
        return plan


@dataclass(frozen=True, eq=False, slots=True)
class ImagePlan:
    """Checked options, with the model's defaults filled in."""

    given: Options  # without those defaults
    options: Options
    views: int  # network inputs for each image
    placed: bool  # it has regions, zones or polygons to ignore
    edges: np.ndarray  # of those polygons; see `_edges_of`
    view_plans: ViewPlans
    input: InputSpec  # the model's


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
        self.classes = Classes((c.label, c.id) if c else ("", -1) for c in manifest.classes)
        self.row_dtype = row_dtype(manifest.head.keypoints)
        self.name_and_version = manifest.name, model.version
        self._plans: SizedCache[Options | tuple[ImagePlan, Options], ImagePlan] = SizedCache(
            _CACHE_BYTES
        )
        self._last: ImagePlan | None = None  # spares hashing the options

    def plan(self, options: Options) -> ImagePlan:
        if self._last is None or self._last.given is not options:
            known = self._plans.get(options)
            self._last = known or self._keep(options, options, self._plan(options))
        return self._last

    def image_plan(self, request: ImagePlan, own: Options) -> ImagePlan:
        """For an image whose own options override the request's."""
        if (plan := self._plans.get(key := (request, own))) is None:
            same_polygons = own.zones is None and own.ignore is None
            plan = self._plan(own.over(request.given), request.edges if same_polygons else None)
            self._keep(key, own, plan)
        return plan

    def _keep(
        self, key: Options | tuple[ImagePlan, Options], held: Options, plan: ImagePlan
    ) -> ImagePlan:
        size = _BYTES_A_PICKLED_BYTE * len(pickle.dumps(held)) + 4 * len(self.classes.pairs)
        return self._plans.keep(key, plan, 4 * _ENTRY_BYTES + size + plan.edges.nbytes)

    def _plan(self, given: Options, edges: np.ndarray | None = None) -> ImagePlan:
        options = given.over(self.info.defaults)
        check_options(options, self._labels, self._limits)
        views, most = len(crops_of(options, 1, 1)), options.max_detections
        assert most is not None
        if given.max_detections is None:  # the model's default is for one network input
            most = min(most * views, self._limits.max_detections)
            options = Options(max_detections=most).over(options)
        wanted, scores = set(options.labels or self._labels), dict(options.label_min_scores or ())
        thresholds = [
            scores.get(label, options.min_score) if label in wanted else np.inf
            for label, _ in self.classes.pairs
        ]
        stride = MOST_DETECTIONS if options.ignore else most  # what is ignored must not count
        spec, packed = self.model.manifest.input, np.array(thresholds, np.float32).tobytes()
        view_plans = ViewPlans(
            partial(view_plan_of, spec, options, packed, stride), self._plans.grow
        )
        placed = bool(options.regions or options.zones or options.ignore)
        edges = _edges_of(options) if edges is None else edges
        return ImagePlan(given, options, views, placed, edges, view_plans, spec)


def _edges_of(options: Options) -> np.ndarray:
    """float64 [5, edges]: the x of the edge's line at y = 0, y1, y2, dx/dy, and a uint64 with the
    bit of the edge's polygon set. The zones have the low bits, and the polygons to ignore the high
    ones."""
    polygons = {bit: zone.polygon for bit, zone in enumerate(options.zones or ())}
    polygons.update(enumerate(options.ignore or (), MOST_POLYGONS))
    if not polygons:
        return np.empty((5, 0))
    corners = np.array([corner for each in polygons.values() for corner in each])
    counts = np.array([len(each) for each in polygons.values()])
    following = np.arange(1, len(corners) + 1)
    following[counts.cumsum() - 1] -= counts
    (x1, y1), (x2, y2) = corners.T, corners[following].T
    slope = np.divide(x2 - x1, y2 - y1, out=np.zeros_like(x1), where=abs(y2 - y1) > 1e-12)
    bits = np.array([1 << bit for bit in polygons], np.uint64).repeat(counts)
    return np.stack([x1 - y1 * slope, y1, y2, slope, bits.view(np.float64)])

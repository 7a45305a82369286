"""Names each detection's region and zones, and drops those that `ignore` covers.

A box is in a polygon if its bottom centre is. All the boxes of a call are tested together, also
when each image has polygons of its own.
"""

from collections.abc import Sequence
from dataclasses import replace
from itertools import compress

import msgspec
import numpy as np

from ssdserve.limits import Limits, check_reply_bytes
from ssdserve.options import MOST_POLYGONS, Options
from ssdserve.results import ResultBatch
from ssdserve.schema.rows import Place
from ssdserve.server.frontend.planner import ImagePlan

_MARGIN = 1e-6  # a box that the frame's edge cuts stands in a polygon drawn up to that edge
_PAIRS_AT_ONCE = 1 << 16  # of a box and an edge, so that the temporary arrays stay in the cache
_SLOW_PAIRS = 1 << 21  # about 10 ms
_PAIRS_A_BOX = 100  # what naming a box's place costs, in the same unit
_FEW_KEYS = 1024
_HALF_X = np.array([[0.5], [1]])
_ZONE_BITS = (1 << MOST_POLYGONS) - 1
# A place's key has a bit for each zone, and above them the region's and then the plan's number.
_REGION_SHIFT, _PLAN_SHIFT = MOST_POLYGONS, MOST_POLYGONS + 8


def is_slow_to_place(results: ResultBatch, plans: Sequence[ImagePlan]) -> bool:
    """Whether `with_places` would hold up the event loop."""
    edges = max([plan.edges.shape[1] for plan in set(plans)], default=0)
    return len(results.rows) * (edges + _PAIRS_A_BOX) > _SLOW_PAIRS


def with_places(results: ResultBatch, plans: Sequence[ImagePlan], limits: Limits) -> ResultBatch:
    """`plans` has each image's plan."""
    rows, offsets, counts = results.rows, results.offsets, results.counts
    if not len(rows):
        return results
    numbers = {plan: number for number, plan in enumerate(dict.fromkeys(plans))}
    options = [plan.options for plan in numbers]
    # Each row's plan, unless they all have the same.
    plan = np.repeat(list(map(numbers.get, plans)), counts) if len(numbers) > 1 else None
    keys = _polygons_holding(_feet(rows["box"], results.sizes, counts), plan, list(numbers))
    if any(each.ignore for each in options):
        kept = (keys <= _ZONE_BITS).nonzero()[0]
        offsets = kept.searchsorted(offsets)
        most = [each.options.max_detections or 0 for each in plans]
        if ((counts := np.diff(offsets)) > most).any():
            kept = kept[np.arange(len(kept)) < (offsets[:-1] + most).repeat(counts)]
            offsets = kept.searchsorted(results.offsets)
        rows = rows.take(kept)
    else:
        kept = None
    if not any(each.zones or each.regions for each in options):
        return replace(results, rows=rows, offsets=offsets)
    keys = keys.view(np.int64)
    if plan is not None:
        keys |= plan << _PLAN_SHIFT
    if any(each.regions for each in options):
        keys |= results.rows["crop"].astype(np.int64) << _REGION_SHIFT
    places = _places(keys if kept is None else keys.take(kept), options, rows.itemsize, limits)
    return replace(results, rows=rows, offsets=offsets, places=places)


def _feet(boxes: np.ndarray, sizes: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """float64 [2, boxes]: each box's bottom centre, in 0 to 1 of its image."""
    feet = (_HALF_X / np.maximum(sizes.T, 1)).repeat(counts, 1)  # a failed image has no size
    feet[0] *= boxes[:, 0] + boxes[:, 2]
    feet[1] *= boxes[:, 3]
    return feet.clip(_MARGIN, 1 - _MARGIN, out=feet)


def _polygons_holding(
    feet: np.ndarray, plan: np.ndarray | None, plans: list[ImagePlan]
) -> np.ndarray:
    """For each point a uint64, with the bit set of each of its plan's polygons that holds it.

    A ray from a point inside a polygon crosses an odd number of its edges. Each edge carries its
    polygon's bit, so one XOR over the crossed edges decides for all the polygons.
    """
    edges = plans[0].edges[..., None]
    if plan is not None:
        edges = np.zeros((5, max(each.edges.shape[1] for each in plans), len(plans)))
        for number, each in enumerate(plans):  # the padding crosses nothing
            edges[:, : each.edges.shape[1], number] = each.edges
    inside, step = np.empty(feet.shape[1], np.uint64), _PAIRS_AT_ONCE // (edges.shape[1] + 1)
    for first in range(0, len(inside), step):
        x, y = feet[:, (part := slice(first, first + step))]
        x0, y1, y2, slope, bit = edges if plan is None else edges.take(plan[part], 2)
        crossed = ((y1 > y) != (y2 > y)) & (x - x0 < y * slope)
        np.bitwise_xor.reduce(crossed * bit.view(np.uint64), out=inside[part])
    return inside


def _places(keys: np.ndarray, plans: list[Options], row_bytes: int, limits: Limits) -> list[Place]:
    if keys.max(initial=0) < _FEW_KEYS:  # such keys can be counted without sorting
        known, numbers = range(_FEW_KEYS), keys
    else:
        unique, numbers = np.unique(keys, return_inverse=True)
        known = unique.tolist()
    counts = np.bincount(numbers).tolist()
    places, names_bytes = np.empty(len(counts), object), 0
    for number in compress(range(len(counts)), counts):
        key = known[number]
        options = plans[key >> _PLAN_SHIFT]
        region = options.regions[key >> _REGION_SHIFT & 0xFF].name if options.regions else None
        zones = [zone.name for bit, zone in enumerate(options.zones or ()) if key >> bit & 1]
        # Polygons that share a name make one zone.
        places[number] = place = Place(region, tuple(dict.fromkeys(zones)))
        names_bytes += counts[number] * len(msgspec.json.encode(place))
        check_reply_bytes(len(keys), row_bytes, names_bytes, limits)
    return list(places.take(numbers).tolist())

"""Names each detection's region and zones, and drops those that `ignore` covers.

A box is in a polygon if its bottom centre is. All the boxes of a call are tested together, also
when each image has polygons of its own.
"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

import msgspec
import numpy as np

from ssdserve.limits import Limits, check_reply_bytes
from ssdserve.options import MOST_POLYGONS, Options
from ssdserve.results import ResultBatch
from ssdserve.schema.rows import Place
from ssdserve.server.frontend.planner import Plan

_MARGIN = 1e-6  # a box that the frame's edge cuts stands in a polygon drawn up to that edge
_PAIRS_AT_ONCE = 1 << 16  # of a box and an edge, so that the temporary arrays stay in the cache
_SLOW_PAIRS = 1 << 21  # about 10 ms
_PAIRS_A_BOX = 100  # what naming a box's place costs, in the same unit
_ZONE_BITS = (1 << MOST_POLYGONS) - 1
# A place's key has a bit for each zone, and above them the region's and then the plan's number.
_REGION_SHIFT, _PLAN_SHIFT = MOST_POLYGONS, MOST_POLYGONS + 8


def is_slow_to_place(results: ResultBatch, plans: Sequence[Plan]) -> bool:
    """Whether `with_places` would hold up the event loop."""
    edges = max([plan.edges.shape[1] for plan in set(plans)], default=0)
    return len(results.rows) * (edges + _PAIRS_A_BOX) > _SLOW_PAIRS


def with_places(results: ResultBatch, plans: Sequence[Plan], limits: Limits) -> ResultBatch:
    """`plans` has each image's plan."""
    rows, offsets = results.rows, results.offsets
    if not len(rows):
        return results
    numbers: dict[Plan, int] = {}
    plan_of_image = np.array([numbers.setdefault(plan, len(numbers)) for plan in plans])
    options = [plan.options for plan in numbers]
    image = np.arange(len(plans)).repeat(results.counts)  # of each row
    plan = plan_of_image.take(image)
    keys = _polygons_holding(rows["box"], results.sizes.take(image, 0), plan, list(numbers))
    if any(each.ignore for each in options):
        kept = (keys <= _ZONE_BITS).nonzero()[0]
        most = np.array([each.max_detections for each in options]).take(plan_of_image)
        ends = kept.searchsorted(offsets[:-1]) + most
        kept = kept[np.arange(len(kept)) < ends.take(image.take(kept))]
        rows, offsets = rows.take(kept), kept.searchsorted(offsets)
        keys, plan = keys.take(kept), plan.take(kept)
    if not any(each.zones or each.regions for each in options):
        return replace(results, rows=rows, offsets=offsets)
    keys = keys.view(np.int64) | plan << _PLAN_SHIFT
    if any(each.regions for each in options):
        keys |= rows["crop"].astype(np.int64) << _REGION_SHIFT
    places = _places(keys.tolist(), options, rows, limits)
    return replace(results, rows=rows, offsets=offsets, places=places)


def _polygons_holding(
    boxes: np.ndarray, sizes: np.ndarray, plan: np.ndarray, plans: list[Plan]
) -> np.ndarray:
    """For each box a uint64, with the bit set of each of its plan's polygons that holds it.

    A ray from a point inside a polygon crosses an odd number of its edges. Each edge carries its
    polygon's bit, so one XOR over the crossed edges decides for all the polygons.
    """
    x = ((boxes[:, 0].astype(float) + boxes[:, 2]) / (2 * sizes[:, 0])).clip(_MARGIN, 1 - _MARGIN)
    y = (boxes[:, 3] / sizes[:, 1]).clip(_MARGIN, 1 - _MARGIN)
    count = max(each.edges.shape[1] for each in plans)
    edges = np.zeros((5, count, len(plans)))  # the padding crosses nothing
    for number, each in enumerate(plans):
        edges[:, : each.edges.shape[1], number] = each.edges
    inside, step = np.empty(len(boxes), np.uint64), _PAIRS_AT_ONCE // (count + 1)
    for first in range(0, len(boxes), step):
        part = slice(first, first + step)
        x1, y1, y2, slope, bit = edges if len(plans) == 1 else edges.take(plan[part], 2)
        crossed = ((y1 > y[part]) != (y2 > y[part])) & (x[part] < x1 + (y[part] - y1) * slope)
        inside[part] = np.bitwise_xor.reduce(crossed * bit.view(np.uint64))
    return inside


def _places(keys: list[int], plans: list[Options], rows: np.ndarray, limits: Limits) -> list[Place]:
    places, names_bytes = {}, 0
    for key, count in Counter(keys).items():
        options = plans[key >> _PLAN_SHIFT]
        region = options.regions[key >> _REGION_SHIFT & 0xFF].name if options.regions else None
        zones = [zone.name for bit, zone in enumerate(options.zones or ()) if key >> bit & 1]
        # Polygons that share a name make one zone.
        places[key] = place = Place(region, tuple(dict.fromkeys(zones)))
        names_bytes += count * len(msgspec.json.encode(place))
        check_reply_bytes(len(rows), rows.itemsize, names_bytes, limits)
    return list(map(places.__getitem__, keys))

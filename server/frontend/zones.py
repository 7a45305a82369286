"""The options `zones` and `ignore`: where each box's bottom centre lies."""

from functools import lru_cache
from itertools import compress

import numpy as np

from ssdserve.options import Polygon
from ssdserve.server.ipc.items import ViewPlan

_MARGIN = 1e-6  # a box that the frame's edge cuts stands in a polygon drawn up to that edge


def apply_zones(view_plan: ViewPlan, data: bytes) -> tuple[bytes, list[tuple[str, ...]]]:
    """The rows that are not ignored, up to `max_detections`, and the zones of each."""
    if not data:
        return data, []
    options = view_plan.plan.options
    rows = np.frombuffer(data, view_plan.plan.table.dtype)
    feet = rows["box"] @ _to_feet(view_plan.width, view_plan.height)
    feet = np.minimum(np.maximum(feet, _MARGIN), 1 - _MARGIN)
    if options.ignore:
        kept = np.nonzero(~_inside(options.ignore, feet).any(1))[0][: options.max_detections]
        data, feet = rows.take(kept).tobytes(), feet.take(kept, 0)
    if not options.zones:
        return data, []
    names, polygons = zip(*options.zones, strict=True)
    # Polygons that share a name make one zone.
    inside = _inside(polygons, feet).tolist()
    return data, [tuple(dict.fromkeys(compress(names, row))) for row in inside]


def _inside(polygons: tuple[Polygon, ...], points: np.ndarray) -> np.ndarray:
    """bool [points, polygons]. A ray from a point inside crosses an odd number of edges."""
    firsts, x1, y1, y2, slope = _edges(polygons)
    x, y = points[:, :1], points[:, 1:]
    crossed = ((y1 > y) != (y2 > y)) & (x < x1 + (y - y1) * slope)
    return np.logical_xor.reduceat(crossed, firsts, axis=1)


@lru_cache(256)
def _edges(polygons: tuple[Polygon, ...]) -> tuple[np.ndarray, ...]:
    """Where each polygon's edges start, and of each edge: x1, y1, y2 and dx/dy."""
    x1, y1 = np.concatenate(polygons).T
    x2, y2 = np.concatenate([np.roll(polygon, -1, 0) for polygon in polygons]).T
    slope = np.divide(x2 - x1, y2 - y1, out=np.zeros_like(x1), where=abs(y2 - y1) > 1e-12)
    return np.cumsum([0, *map(len, polygons[:-1])]), x1, y1, y2, slope


@lru_cache(256)
def _to_feet(width: int, height: int) -> np.ndarray:
    return np.array([(0.5, 0), (0, 0), (0.5, 0), (0, 1)]) / (width, height)

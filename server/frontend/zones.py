"""The options `zones` and `ignore`: where each box's bottom centre lies."""

import numpy as np

from ssdserve.options import Polygon
from ssdserve.server.ipc.job import ViewPlan

_MARGIN = 1e-6  # a box that the frame's edge cuts stands in a polygon drawn up to that edge


def apply_zones(view_plan: ViewPlan, data: bytes) -> tuple[bytes, list[tuple[str, ...]]]:
    """The rows that are not ignored, up to `max_detections`, and the zones of each."""
    options = view_plan.plan.options
    rows = np.frombuffer(data, view_plan.plan.table.dtype)
    x1, _, x2, y2 = rows["box"].astype(np.float64).T
    feet = np.array([(x1 + x2) / (2 * view_plan.width), y2 / view_plan.height])
    feet = feet.clip(_MARGIN, 1 - _MARGIN)
    wanted = np.ones(len(rows), bool)
    for polygon in options.ignore or ():
        wanted &= ~_inside(polygon, feet)
    kept = np.flatnonzero(wanted)[: options.max_detections]
    inside = [(zone.name, _inside(zone.polygon, feet).tolist()) for zone in options.zones or ()]
    zones = [tuple(name for name, holds in inside if holds[row]) for row in kept.tolist()]
    return rows[kept].tobytes(), zones


def _inside(polygon: Polygon, points: np.ndarray) -> np.ndarray:
    """By the even-odd rule: a ray from a point inside crosses an odd number of edges."""
    x, y = points
    corners = np.array([*polygon, polygon[0]])[..., None]
    ax, ay, bx, by = corners[:-1, 0], corners[:-1, 1], corners[1:, 0], corners[1:, 1]
    left_of_edge = ((bx - ax) * (y - ay) > (x - ax) * (by - ay)) == (by > ay)
    return np.logical_xor.reduce(((ay > y) != (by > y)) & left_of_edge)

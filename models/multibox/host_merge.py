"""One image's answer from those of its regions or tiles, on the host.

A tile shows only a part of an object that crosses its edge. So two boxes are compared on what both
of their tiles show, and a box that was cut grows to take in the rest of its object.
"""

import numpy as np

from ssdserve.models.multibox.boxes import areas
from ssdserve.models.multibox.descriptors import Nms
from ssdserve.schema.model_spec import NO_NMS
from ssdserve.schema.rows import keypoints_in

CUT_MARGIN = 0.02  # of a tile's side: a network's box stops about this short of a cut
GROWTH_SCORE = 0.5  # of a box's own score: a weaker part is absorbed, but does not move its sides
# A model that needs no NMS still finds an object once in each tile that shows it.
IOU_WITHOUT_NMS = 0.5

_OUTWARD = np.array([-1, -1, 1, 1], np.float32)  # times this, a side is larger the further out


def merge(found: list[np.ndarray], rules: np.ndarray, tiled: bool) -> np.ndarray:
    """`found[i]` is what `detect` gave under `rules[i]`. Tiles follow the whole frame."""
    if len(found) == 1:
        return found[0]
    merged = np.concatenate(found)
    merged["crop"] = np.repeat(np.arange(len(found)), [len(part) for part in found])
    merged = merged[np.argsort(-merged["score"], kind="stable")]
    if not tiled:
        return merged[: rules[0]["max_detections"]]
    # What fits in a tile is left to that tile, which sees it larger.
    fits = (merged["box"][:, None] * _OUTWARD <= rules["window"][1:] * _OUTWARD).all(axis=2)
    merged = merged[(merged["crop"] > 0) | ~fits.any(axis=1)]
    return _join(merged, _horizons(merged, rules["window"]), rules[0])


def _horizons(found: np.ndarray, windows: np.ndarray) -> np.ndarray:
    """Outward, for each side of each box: its tile's edge if that cuts it, else infinity."""
    own = windows[found["crop"]]
    margins = np.tile(own[:, 2:] - own[:, :2], 2) * CUT_MARGIN
    cut = (abs(found["box"] - own) <= margins) & (own != windows[0])
    return np.where(cut, own * _OUTWARD, np.inf)


def _join(ranked: np.ndarray, horizons: np.ndarray, rule: np.void) -> np.ndarray:
    """Each box joins the first kept box that matches it, or is kept if there is room."""
    sides, scores, columns = ranked["box"] * _OUTWARD, ranked["score"], ranked["column"]
    any_class = rule["nms"] in (Nms.AGNOSTIC, Nms.WEIGHTED)
    threshold = rule["iou_threshold"] if rule["iou_threshold"] < NO_NMS else IOU_WITHOUT_NMS
    has_keypoints = keypoints_in(ranked.dtype) > 0
    free = np.ones(len(ranked), bool)
    kept: list[int] = []
    while len(kept) < rule["max_detections"] and free.any():
        kept.append(i := int(free.argmax()))
        free[i] = False
        rest = np.flatnonzero(free & (any_class | (columns == columns[i])))
        while len(rest):
            shown = np.minimum(sides[i], horizons[rest]), np.minimum(sides[rest], horizons[i])
            same = _paired_ious(*shown) > threshold
            beyond = sides[rest] > horizons[i]
            grows = same & beyond.any(axis=1) & (scores[rest] >= scores[i] * GROWTH_SCORE)
            if not grows.any():
                free[rest[same]] = False
                break
            # Those after the first that makes it grow are compared with the grown box.
            last = int(grows.argmax())
            free[rest[: last + 1][same[: last + 1]]] = False
            if has_keypoints and np.isinf(horizons[rest[last]]).all():  # it shows the whole object
                ranked["keypoints"][i] = ranked["keypoints"][rest[last]]
            for values in (sides, horizons):
                values[i, beyond[last]] = values[rest[last], beyond[last]]
            rest = rest[last + 1 :]
    ranked["box"] = sides * _OUTWARD
    return ranked[kept]


def _paired_ious(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Of outward sides, row by row."""
    both = np.minimum(first, second)
    common = np.maximum(both[:, :2] + both[:, 2:], 0).prod(axis=1)
    union = areas(first * _OUTWARD) + areas(second * _OUTWARD) - common
    return np.divide(common, union, out=np.zeros_like(common), where=common > 0)

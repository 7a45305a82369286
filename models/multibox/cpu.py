"""Multibox detection in NumPy: the CPU back end, and the reference for the kernels.

Every mode is one walk down the candidates, best first, which keeps each that no kept box
suppresses. Nothing later can change an earlier verdict, so the walk ends at `max_detections`.
"""

import math
from dataclasses import dataclass

import numpy as np

from ssdserve.models.multibox.boxes import (
    activate,
    decode,
    decode_keypoints,
    ious,
    sigmoid,
    to_pixels,
)
from ssdserve.models.multibox.calibration import RAW_BOXES, calibrate
from ssdserve.models.multibox.descriptors import Nms
from ssdserve.models.multibox.host_merge import merge
from ssdserve.schema.model_spec import HeadSpec
from ssdserve.schema.rows import row_dtype

__all__ = ["detect", "merge"]

_STEP = 192  # candidates decoded and compared with each other at a time


@dataclass(frozen=True)
class _Candidates:
    anchor: np.ndarray
    column: np.ndarray
    score: np.ndarray

    def __getitem__(self, which: np.ndarray | slice) -> "_Candidates":
        return _Candidates(self.anchor[which], self.column[which], self.score[which])

    def __len__(self) -> int:
        return len(self.score)


def detect(
    head: HeadSpec,
    anchors: np.ndarray,
    boxes: np.ndarray,
    scores: np.ndarray,
    rule: np.void,
    thresholds: np.ndarray,
) -> np.ndarray:
    """One input's rows of `row_dtype`, best first, from its heads [A, columns] under its RULE."""
    with np.errstate(all="ignore"):  # NaN and infinity in the heads are dropped, not faults
        if not head.calibration:
            return _suppressed(head, anchors, boxes, scores, rule, thresholds)
        raw_rule, limit = rule.copy(), rule["max_detections"]
        raw_rule["max_detections"] = max(limit, RAW_BOXES)
        competing = np.where(thresholds == np.inf, np.inf, -np.inf)
        rows = _suppressed(head, anchors, boxes, scores, raw_rule, competing)
        rows["score"] = calibrate(head.calibration, rows["score"], rows["column"])
        rows = rows[_passes(head, rows["score"], thresholds[rows["column"]])]
        return rows[np.argsort(-rows["score"], kind="stable")[:limit]]


def _suppressed(
    head: HeadSpec,
    anchors: np.ndarray,
    boxes: np.ndarray,
    scores: np.ndarray,
    rule: np.void,
    thresholds: np.ndarray,
) -> np.ndarray:
    candidates = _passing(head, scores.astype(np.float32, copy=False), boxes, thresholds)
    if not len(candidates):
        return np.zeros(0, row_dtype(head.keypoints))
    return _walk(head, anchors, boxes, _ranked(candidates, rule), rule)


def _passes(head: HeadSpec, scores: np.ndarray, thresholds: np.ndarray) -> np.ndarray:
    passes = scores >= thresholds if head.keep_equal_score else scores > thresholds
    return passes & np.isfinite(scores)


def _passing(
    head: HeadSpec, raw: np.ndarray, boxes: np.ndarray, thresholds: np.ndarray
) -> _Candidates:
    """The scores that pass their column's threshold, by anchor and then column."""
    if head.activation == "softmax":
        raw = activate("softmax", raw)
    lowest = float(thresholds.min())
    if head.objectness == "geometric_mean":
        lowest = 0.9999 * lowest * max(lowest, 0)
    if head.objectness != "none" and not lowest > 0:
        lowest = -math.inf
    index = np.flatnonzero(
        raw >= (_logit_under(lowest) if head.activation == "sigmoid" else lowest)
    )
    anchor, column = np.divmod(index, raw.shape[1])
    score = raw[anchor, column]
    if head.activation == "sigmoid":
        score = sigmoid(score)
    if head.objectness != "none":
        score = score * sigmoid(boxes[anchor, 4 * head.bins].astype(np.float32))
    if head.objectness == "geometric_mean":
        score = np.sqrt(score)
    return _Candidates(anchor, column, score)[_passes(head, score, thresholds[column])]


def _logit_under(threshold: float) -> float:
    """A logit below every one whose sigmoid can round up to `threshold`."""
    share = min(threshold, 1.0) * 0.9999
    return math.log(share / (1 - share)) if share > 1e-30 else -math.inf


def _ranked(candidates: _Candidates, rule: np.void) -> _Candidates:
    """The candidates that enter NMS, best first; stable sorts settle ties."""
    top_k = int(rule["top_k"])
    if rule["nms"] != Nms.PER_CLASS:
        candidates = _best_of_each_anchor(candidates)
    candidates = candidates[np.argsort(-candidates.score, kind="stable")]
    if not 0 < top_k < len(candidates):
        return candidates
    if rule["nms"] != Nms.PER_CLASS:
        return candidates[:top_k]
    by_column = np.argsort(candidates.column.astype(np.uint16), kind="stable")
    columns = candidates.column[by_column]
    place = np.arange(len(columns)) - np.searchsorted(columns, columns)
    return candidates[np.sort(by_column[place < top_k])]


def _best_of_each_anchor(candidates: _Candidates) -> _Candidates:
    opens = _opens_run(candidates.anchor)
    best = np.maximum.reduceat(candidates.score, np.flatnonzero(opens))
    candidates = candidates[candidates.score == best[np.cumsum(opens) - 1]]
    return candidates[_opens_run(candidates.anchor)]


def _opens_run(values: np.ndarray) -> np.ndarray:
    return np.concatenate([[True], values[1:] != values[:-1]])


def _walk(
    head: HeadSpec, anchors: np.ndarray, boxes: np.ndarray, ranked: _Candidates, rule: np.void
) -> np.ndarray:
    limit = int(rule["max_detections"])
    weighted = rule["nms"] == Nms.WEIGHTED
    class_limit = head.max_per_class if rule["nms"] == Nms.PER_CLASS else 0
    kept = np.zeros(0, row_dtype(head.keypoints))  # in the network's frame until the end
    # Of each kept box's cluster: its weighted corners and keypoints, and then its weight.
    sums = np.zeros((limit, 5 + 2 * head.keypoints))
    for start in range(0, len(ranked), _STEP):
        step = _visible(head, anchors, boxes, ranked[start : start + _STEP], rule)
        fresh = step[~_suppresses(head, rule, kept, step).any(axis=0)] if len(kept) else step
        clashes = _suppresses(head, rule, fresh, fresh)
        chosen = _choose(clashes, fresh["column"], kept["column"], limit, class_limit)
        kept = np.concatenate([kept, fresh[chosen]]) if len(kept) else fresh[chosen]
        if weighted and len(kept):
            _add_to_clusters(sums, _suppresses(head, rule, kept, step), step)
        elif len(kept) == limit:
            break
    if weighted:
        blended = np.flatnonzero(sums[:, -1] > 0)
        means = sums[blended, :-1] / sums[blended, -1:]
        kept["box"][blended] = means[:, :4]
        if head.keypoints:
            kept["keypoints"][blended] = means[:, 4:].reshape(-1, head.keypoints, 2)
    if head.keypoints:
        kept["keypoints"] = kept["keypoints"] * rule["scale"] + rule["origin"]
    kept["box"] = to_pixels(kept["box"], rule)
    return kept


def _visible(
    head: HeadSpec, anchors: np.ndarray, boxes: np.ndarray, step: _Candidates, rule: np.void
) -> np.ndarray:
    """The candidates whose boxes are finite and show in the window, as rows."""
    corners = decode(head, anchors[step.anchor], boxes[step.anchor])
    finite = np.isfinite(corners).all(axis=1)
    if head.clip_before_nms:
        corners = np.clip(corners, 0, 1)
    pixels = to_pixels(corners, rule)
    found = np.zeros(len(step), row_dtype(head.keypoints))
    if head.keypoints:
        found["keypoints"] = decode_keypoints(head, anchors[step.anchor], boxes[step.anchor])
    found["box"], found["score"], found["column"] = corners, step.score, step.column
    return found[finite & (pixels[:, 2:] > pixels[:, :2]).all(axis=1)]


def _suppresses(head: HeadSpec, rule: np.void, better: np.ndarray, worse: np.ndarray) -> np.ndarray:
    iou, threshold = ious(better["box"], worse["box"]), rule["iou_threshold"]
    # Boxes with nothing in common never suppress each other, even at a threshold of 0.
    clashes = iou >= threshold if head.suppress_equal_iou and threshold > 0 else iou > threshold
    if int(rule["nms"]) in (Nms.PER_CLASS, Nms.BEST_CLASS):
        clashes &= better["column"][:, None] == worse["column"]
    return clashes


def _choose(
    clashes: np.ndarray, columns: np.ndarray, kept_columns: np.ndarray, limit: int, class_limit: int
) -> list[int]:
    """Greedy NMS among candidates that nothing kept so far suppresses."""
    chosen: list[int] = []
    dropped = np.zeros(len(columns), bool)
    taken = kept_columns.tolist()
    for index, column in enumerate(columns.tolist()):
        if len(taken) == limit:
            break
        if not dropped[index] and not (class_limit and taken.count(column) == class_limit):
            chosen.append(index)
            taken.append(column)
            dropped |= clashes[index]
    return chosen


def _add_to_clusters(sums: np.ndarray, clashes: np.ndarray, step: np.ndarray) -> None:
    """A candidate joins the first kept box that it overlaps enough, which may be itself."""
    joins = clashes.any(axis=0)
    weights = np.maximum(step["score"][joins, None], 0).astype(np.float64)
    points = [step["keypoints"].reshape(len(step), sums.shape[1] - 5)] if sums.shape[1] > 5 else []
    terms = np.hstack([step["box"], *points, np.ones((len(step), 1))])[joins] * weights
    np.add.at(sums, clashes.argmax(axis=0)[joins], terms)

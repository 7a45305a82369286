"""Multibox detection in NumPy: the CPU back end, and the reference for the kernels.

Every mode is one walk down the candidates, best first, which keeps each that no kept box
suppresses. Nothing later can change an earlier verdict, so the walk ends at `max_detections`.
"""

import math
from dataclasses import dataclass

import numpy as np

from ssdserve.model_spec import HeadSpec
from ssdserve.models.descriptors import DETECTION, Nms
from ssdserve.models.multibox.boxes import decode, ious, to_pixels
from ssdserve.models.multibox.host_merge import merge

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
    """One input's DETECTIONs, best first, from its heads [A, 4] and [A, C] under its RULE."""
    with np.errstate(all="ignore"):  # NaN and infinity in the heads are dropped, not faults
        candidates = _passing(head, scores.astype(np.float32, copy=False), thresholds)
        if not len(candidates):
            return np.zeros(0, DETECTION.dtype)
        return _walk(head, anchors, boxes, _ranked(candidates, rule), rule)


def _passing(head: HeadSpec, raw: np.ndarray, thresholds: np.ndarray) -> _Candidates:
    """The scores that pass their column's threshold, by anchor and then column."""
    if head.activation == "softmax":
        raw = np.exp(raw - raw.max(axis=1, keepdims=True))
        raw /= raw.sum(axis=1, keepdims=True)
    lowest = float(thresholds.min())
    index = np.flatnonzero(
        raw >= (_logit_under(lowest) if head.activation == "sigmoid" else lowest)
    )
    anchor, column = np.divmod(index, raw.shape[1])
    score = raw[anchor, column]
    if head.activation == "sigmoid":
        score = 1 / (1 + np.exp(-score))
    passes = score >= thresholds[column] if head.keep_equal_score else score > thresholds[column]
    return _Candidates(anchor, column, score)[passes & np.isfinite(score)]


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
    kept = np.zeros(0, DETECTION.dtype)  # its boxes are in the network's frame until the end
    sums = np.zeros((limit, 5))  # of each kept box's cluster: weighted corners, and the weight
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
        blended = np.flatnonzero(sums[:, 4] > 0)
        kept["box"][blended] = sums[blended, :4] / sums[blended, 4:]
    kept["box"] = to_pixels(kept["box"], rule)
    return kept


def _visible(
    head: HeadSpec, anchors: np.ndarray, boxes: np.ndarray, step: _Candidates, rule: np.void
) -> np.ndarray:
    """The candidates whose boxes are finite and show in the window, as DETECTIONs."""
    corners = decode(head, anchors[step.anchor], boxes[step.anchor])
    finite = np.isfinite(corners).all(axis=1)
    if head.clip_before_nms:
        corners = np.clip(corners, 0, 1)
    pixels = to_pixels(corners, rule)
    found = np.zeros(len(step), DETECTION.dtype)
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
    terms = np.concatenate([step["box"][joins] * weights, weights], axis=1)
    np.add.at(sums, clashes.argmax(axis=0)[joins], terms)

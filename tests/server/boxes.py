"""Compares detections that may differ by rounding."""

import numpy as np

# With no suppression a near tie cannot change which boxes there are; only the threshold can.
MIN_SCORE = 0.1
EVERY_BOX = {"min_score": MIN_SCORE, "iou_threshold": 1.0, "max_detections": 1000}


def rows(detections):
    """[n, 6]: class id, score and box."""
    return np.array([(d.class_id, d.score, *d.box) for d in detections]).reshape(-1, 6)


def wire_rows(result):
    """The same, from a Result message."""
    found = result.detections.detections
    values = [(d.class_id, d.score, d.box.x1, d.box.y1, d.box.x2, d.box.y2) for d in found]
    return np.array(values).reshape(-1, 6)


def unmatched(ours, theirs, pixels, score):
    """The rows of either, clear of the threshold, that have no close row in the other."""
    close = (np.abs(ours[:, None] - theirs) <= [0, score, *[pixels] * 4]).all(axis=2)
    lone = np.concatenate([ours[~close.any(axis=1)], theirs[~close.any(axis=0)]])
    return lone[lone[:, 1] > MIN_SCORE + score]


def assert_same(ours, theirs, pixels=0.5, score=0.015, at_least=3):
    assert (theirs[:, 1] > MIN_SCORE + score).sum() >= at_least, "too few boxes to tell"
    assert not len(lone := unmatched(ours, theirs, pixels, score)), lone

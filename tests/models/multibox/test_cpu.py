"""What the modes, thresholds and rules mean, on cases small enough to work out by eye."""

import numpy as np
import pytest

from ssdserve.models.multibox.cpu import detect
from ssdserve.models.multibox.descriptors import Nms
from ssdserve.schema.model_spec import HeadSpec
from tests.models.multibox.cases import make_rule

LEFT, NEAR_LEFT, RIGHT = (0, 0, 0.5, 0.5), (0, 0, 0.5, 0.375), (0.5, 0.5, 1, 1)


def run(boxes, scores, thresholds=0.1, head=None, anchors=None, **rule):
    boxes, scores = np.float32(boxes), np.float32(scores)
    anchors = np.float32(np.zeros_like(boxes) if anchors is None else anchors)
    thresholds = np.broadcast_to(np.float32(thresholds), scores.shape[1])
    head = head or HeadSpec("none", "corners")
    return detect(head, anchors, boxes, scores, make_rule(**rule), thresholds)


def listed(found):
    return [(tuple(box), int(column)) for box, column in found[["box", "column"]]]


@pytest.mark.parametrize(
    ("nms", "expected"),
    [
        (Nms.PER_CLASS, [(LEFT, 0), (NEAR_LEFT, 1), (RIGHT, 0), (RIGHT, 1)]),
        (Nms.BEST_CLASS, [(LEFT, 0), (NEAR_LEFT, 1), (RIGHT, 0)]),
        (Nms.AGNOSTIC, [(LEFT, 0), (RIGHT, 0)]),
        (Nms.WEIGHTED, [((0, 0, 0.5, 0.453125), 0), (RIGHT, 0)]),
    ],
)
def test_modes(nms, expected):
    scores = [[0.625, 0], [0.25, 0.375], [0.25, 0.125]]
    assert listed(run([LEFT, NEAR_LEFT, RIGHT], scores, nms=nms)) == expected


def test_ties_go_to_the_lower_anchor_and_then_the_lower_column():
    boxes, scores = [RIGHT, LEFT, NEAR_LEFT], np.full((3, 2), 0.5)
    assert listed(run(boxes, scores)) == [(RIGHT, 0), (RIGHT, 1), (LEFT, 0), (LEFT, 1)]
    assert listed(run(boxes, scores, nms=Nms.BEST_CLASS)) == [(RIGHT, 0), (LEFT, 0)]


def test_top_k_is_by_class_only_in_per_class_mode():
    boxes, scores = [LEFT, RIGHT], [[0.9, 0.2], [0.3, 0.8]]
    assert listed(run(boxes, scores, top_k=1)) == [(LEFT, 0), (RIGHT, 1)]
    assert listed(run(boxes, scores, top_k=1, nms=Nms.BEST_CLASS)) == [(LEFT, 0)]


@pytest.mark.parametrize("nms", Nms)
@pytest.mark.parametrize("threshold", [0.95, np.inf])
def test_a_column_that_does_not_pass_takes_no_part(nms, threshold):
    scores = [[0.9, 0], [0.8, 0.25]]
    found = run([LEFT, NEAR_LEFT], scores, [threshold, 0.1], nms=nms, top_k=1, max_detections=1)
    assert listed(found) == [(NEAR_LEFT, 1)]


def test_a_barred_column_still_counts_in_softmax():
    found = run([LEFT], np.log([[3, 1]]) + 500, [np.inf, 0.1], HeadSpec("softmax", "corners"))
    assert found["score"] == pytest.approx([0.25], rel=1e-4)


@pytest.mark.parametrize("logit", [-60, -4.6, 0, 3, 12, 20])
def test_a_score_equal_to_the_threshold(logit):
    keeps = HeadSpec("sigmoid", "corners")
    drops = HeadSpec("sigmoid", "corners", keep_equal_score=False)
    (score,) = run([LEFT], [[logit]], 0, keeps)["score"]
    assert score == pytest.approx(1 / (1 + np.exp(-logit)), rel=1e-5)
    assert len(run([LEFT], [[logit]], score, keeps)) == 1
    assert len(run([LEFT], [[logit]], score, drops)) == 0


def test_an_overlap_equal_to_the_threshold():
    inclusive = HeadSpec("none", "corners", suppress_equal_iou=True)
    scores = [[0.9], [0.8]]
    assert len(run([LEFT, NEAR_LEFT], scores, iou=0.75)) == 2
    assert len(run([LEFT, NEAR_LEFT], scores, head=inclusive, iou=0.75)) == 1
    assert len(run([LEFT, RIGHT], scores, head=inclusive, iou=0)) == 2


def test_linear_coding_and_the_cap_on_size():
    anchors, variances = [(0.5, 0.5, 0.25, 0.5)], (1, 1, 1, 1)
    linear = HeadSpec("none", "linear", variances=variances)
    found = run([(1, 0, 1, 0.5)], [[1]], head=linear, anchors=anchors)
    assert listed(found) == [((0.625, 0.375, 0.875, 0.625), 0)]
    capped = HeadSpec("none", variances=variances, max_log_size=0)
    found = run([(0, 0, 1e4, 0)], [[1]], head=capped, anchors=anchors)
    assert listed(found) == [((0.375, 0.25, 0.625, 0.75), 0)]


def test_boxes_are_mapped_through_a_flip_and_clipped_to_the_window():
    rule = {"origin": (300, -20), "scale": (-200, 160), "window": (100, 0, 300, 120)}
    assert listed(run([LEFT], [[1]], **rule)) == [((200, 0, 300, 60), 0)]


@pytest.mark.parametrize("nms", Nms)
@pytest.mark.parametrize(
    ("box", "score"),
    [
        ((0, 0, np.nan, 1), 0.9),
        ((0, 0, np.inf, 1), 0.9),
        ((1, 0, 2, 1), 0.9),
        ((0.5, 0.5, 0, 0), 0.9),
        (LEFT, np.nan),
        (LEFT, np.inf),
    ],
)
def test_a_bad_candidate_is_not_reported_and_displaces_nothing(nms, box, score):
    found = run([box, NEAR_LEFT], [[score], [0.5]], nms=nms, max_detections=1)
    assert listed(found) == [(NEAR_LEFT, 0)]


def test_a_cluster_is_blended_whole_even_after_max_detections():
    boxes, scores = [LEFT] * 500 + [NEAR_LEFT] * 1000, [[0.5]] * 500 + [[0.25]] * 1000
    found = run(boxes, scores, nms=Nms.WEIGHTED, max_detections=1)
    assert listed(found) == [((0, 0, 0.5, 0.4375), 0)]
    assert found["score"] == [0.5]

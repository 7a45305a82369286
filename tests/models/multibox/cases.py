"""Seeded random heads, settings and rules."""

from dataclasses import dataclass, replace

import msgspec
import numpy as np

from ssdserve.models.multibox import cpu
from ssdserve.models.multibox.descriptors import RULE, Nms
from ssdserve.schema.model_spec import Calibration, Curve, HeadSpec

UNCLIPPED = (-1e6, -1e6, 1e6, 1e6)


def make_rule(
    nms=Nms.PER_CLASS,
    max_detections=100,
    top_k=0,
    iou=0.5,
    origin=(0, 0),
    scale=(1, 1),
    window=(0, 0, 1, 1),
):
    return np.array([(nms, max_detections, top_k, iou, origin, scale, window)], RULE.dtype)[0]


def random_anchors(rng, count):
    centres, sizes = rng.uniform(0, 1, (count, 2)), rng.uniform(0.05, 0.6, (count, 2))
    return np.hstack([centres, sizes]).astype(np.float32)


@dataclass(frozen=True)
class Case:
    head: HeadSpec
    anchors: np.ndarray
    boxes: np.ndarray
    scores: np.ndarray
    rules: np.ndarray
    thresholds: np.ndarray

    def on_cpu(self):
        inputs = zip(self.boxes, self.scores, self.rules, self.thresholds, strict=True)
        return [cpu.detect(self.head, self.anchors, *parts) for parts in inputs]


def random_case(seed, anchors, columns, inputs=4):
    """Inputs take the modes in turn. Some cases are full of ties, and some of NaN and infinity."""
    rng = np.random.default_rng(seed)

    def pick(*choices):
        return choices[rng.integers(len(choices))]

    head = HeadSpec(
        activation=("sigmoid", "softmax", "none")[seed % 3],
        coding=pick("centre_size", "centre_size", "linear", "corners"),
        order=pick("xy", "yx"),
        variances=pick((0.1, 0.1, 0.2, 0.2), (0.1, 0.15, 0.25, 0.3)),
        max_log_size=pick(None, 0.1),
        clip_before_nms=pick(False, True),
        keep_equal_score=pick(False, True),
        suppress_equal_iou=pick(False, True),
        max_per_class=pick(0, 0, 1, 7),
    )
    boxes = rng.normal(0, 1.5, (inputs, anchors, 4))
    if head.coding == "linear":
        boxes[..., 2:] += 4
    if head.coding == "corners":  # on a coarse grid, so that overlaps tie with the threshold
        corner = rng.integers(-2, 9, (inputs, anchors, 2))
        boxes = np.concatenate([corner, corner + rng.integers(0, 5, corner.shape)], axis=2) / 8

    scores = _random_scores(rng, head.activation, (inputs, anchors, columns), pick(False, True))
    if pick(False, True):
        for heads in (boxes, scores):
            spoilt = rng.random(heads.shape) < 0.1 / heads.shape[2]
            heads[spoilt] = rng.choice([np.nan, np.inf, -np.inf, 6e4, -6e4, -0.0], spoilt.sum())

    rules = np.zeros(inputs, RULE.dtype)
    thresholds = np.zeros((inputs, columns), np.float32)
    for i in range(inputs):
        origin, scale, window = pick(
            ((0, 0), (640, 480), (0, 0, 640, 480)),
            ((740, 50), (-640, 480), (100, 50, 740, 530)),  # a mirrored crop
            ((0, 560), (640, -640), (0, 0, 640, 480)),  # an upside-down letterbox
        )
        limits = pick(1, 10, 100, 1000), pick(0, 0, 1, 40, 300), pick(0, 0.25, 0.5, 0.6, 1)
        rules[i] = make_rule(i % len(Nms), *limits, origin, scale, window)
        thresholds[i] = pick(0, 0.01, 0.25, rng.choice([0.01, 0.25, 0.75, 1, np.inf], columns))
    return Case(
        head,
        random_anchors(rng, anchors),
        boxes.astype(pick(np.float16, np.float32)),
        scores.astype(pick(np.float16, np.float32)),
        rules,
        thresholds,
    )


def extended_case(seed, anchors, columns, inputs=4):
    """A random case with the codings, objectness, keypoints and calibration of bundle format 2."""
    case, rng = random_case(seed, anchors, columns, inputs), np.random.default_rng(seed)
    coding = ("distances", "bounded", "corner_size", "corner_offsets", "centre_size")[seed % 5]
    curves = [Curve(1, slope, 0.3, 0.1 if slope > 1 else None) for slope in (0.5, 1, 1.7)]
    calibration = Calibration(
        tuple((*curves, None)[column % 4] for column in range(columns)),
        ("identity", "log", "logit")[seed // 4 % 3],
        0.125,
    )
    head = msgspec.structs.replace(
        case.head,
        coding=coding,
        bins=(8, 1, 17)[seed // 5 % 3] if coding == "distances" else 1,
        objectness="none"
        if seed % 4 == 3
        else ("product", "none", "geometric_mean")[seed // 2 % 3],
        keypoints=(5, 0, 1, 6)[seed % 4],
        calibration=calibration if seed % 4 == 3 else None,
    )
    boxes = rng.normal(1 if coding == "distances" else 0, 1.5, (inputs, anchors, head.box_columns))
    if head.objectness != "none":
        boxes[..., 4 * head.bins] = rng.choice([-20, -1.375, 0.8125, 3.1875], boxes.shape[:2])
    spoilt = rng.random(boxes.shape) < 0.05 / head.box_columns
    boxes[spoilt] = rng.choice([np.nan, np.inf, -np.inf], spoilt.sum())
    table = np.hstack([case.anchors, rng.uniform(0.02, 0.1, (anchors, 2))]).astype(np.float32)
    scores = case.scores
    if head.calibration:  # its curves flatten out, where scores that differ would all but tie
        head = msgspec.structs.replace(head, activation="none")
        scores = (rng.integers(0, 32, scores.shape) / 32).astype(scores.dtype)
    boxes, table = boxes.astype(case.boxes.dtype), table[:, : head.anchor_columns]
    return replace(case, head=head, anchors=table, boxes=boxes, scores=scores)


def _random_scores(rng, activation, shape, tied):
    """Scores are equal or well apart: the last bit of exp differs from one library to another."""
    if activation == "none":
        return rng.integers(-1, 5, shape) / 4 if tied else rng.random(shape) ** 4
    if activation == "sigmoid":
        step = 2 if tied else 1 / 64
        return np.round(np.minimum(rng.normal(-3, 2, shape), 6) / step) * step
    rows = rng.normal(0, 2, (3 if tied else 12, shape[2]))
    return rows[rng.integers(len(rows), size=shape[:2])]


def assert_same(found, expected):
    assert found["column"].tolist() == expected["column"].tolist()
    assert found["crop"].tolist() == expected["crop"].tolist()
    np.testing.assert_allclose(found["score"], expected["score"], rtol=1e-5, atol=1e-30)
    np.testing.assert_allclose(found["box"], expected["box"], rtol=1e-5, atol=1e-3)
    assert found.dtype == expected.dtype
    if "keypoints" in expected.dtype.names:
        np.testing.assert_allclose(found["keypoints"], expected["keypoints"], rtol=1e-5, atol=0.01)

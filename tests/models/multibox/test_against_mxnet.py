"""The CPU back end against MXNet 1.9.1, which needs an old NumPy and so a Python of its own."""

import itertools
import json
import os
import subprocess
from pathlib import Path

import numpy as np
import pytest

from ssdserve.models.multibox.cpu import detect
from ssdserve.models.multibox.descriptors import Nms
from ssdserve.schema.model_spec import HeadSpec
from tests.models.multibox.cases import UNCLIPPED, make_rule, random_anchors

PYTHON = os.environ.get("SSDSERVE_TEST_MXNET_PYTHON")
pytestmark = pytest.mark.skipif(not PYTHON, reason="needs SSDSERVE_TEST_MXNET_PYTHON")

VARIANCES = (0.1, 0.15, 0.2, 0.25)
CHOICES = {
    "threshold": (0.01, 0.5),
    "nms_threshold": (0.3, 0.5),
    "nms_topk": (-1, 50),
    "force_suppress": (False, True),
    "clip": (False, True),
    "variances": (VARIANCES,),
}
SETTINGS = [dict(zip(CHOICES, row, strict=True)) for row in itertools.product(*CHOICES.values())]


def run_mxnet(folder, anchors, boxes, scores):
    corners = np.hstack([anchors[:, :2] - anchors[:, 2:] / 2, anchors[:, :2] + anchors[:, 2:] / 2])
    np.savez(
        folder / "in.npz",
        cls_prob=scores.transpose(0, 2, 1),
        loc_pred=boxes.reshape(len(boxes), -1),
        anchor=corners[None],
        settings=json.dumps(SETTINGS),
    )
    script = Path(__file__).with_name("mxnet_oracle.py")
    subprocess.run([PYTHON, script, folder / "in.npz", folder / "out.npz"], check=True)
    return list(np.load(folder / "out.npz").values())


def test_best_class_and_agnostic_are_multibox_detection(tmp_path):
    rng = np.random.default_rng(0)
    anchors = np.round(random_anchors(rng, 600) * 16 + [0, 0, 0.5, 0.5]).astype(np.float32) / 16
    boxes = rng.normal(0, 1, (3, 600, 4)).astype(np.float32)
    scores = rng.dirichlet(np.full(6, 0.5), (3, 600)).astype(np.float32)
    # The last input's scores tie with each other and the threshold, and its IoUs with theirs.
    boxes[2], scores[2] = 0, np.round(scores[2] * 4) / 4

    outputs = run_mxnet(tmp_path, anchors, boxes, scores)
    for settings, output in zip(SETTINGS, outputs, strict=True):
        clip = settings["clip"]
        head = HeadSpec("none", variances=VARIANCES, clip_before_nms=clip, suppress_equal_iou=True)
        rule = make_rule(
            Nms.AGNOSTIC if settings["force_suppress"] else Nms.BEST_CLASS,
            max_detections=1000,
            top_k=max(settings["nms_topk"], 0),
            iou=settings["nms_threshold"],
            window=UNCLIPPED,
        )
        thresholds = np.float32([np.inf] + [settings["threshold"]] * 5)
        for i, rows in enumerate(output):
            # MXNet leaves gaps for what it removed, and reports boxes that clipping emptied.
            rows = rows[(rows[:, 0] >= 0) & (rows[:, 4:] > rows[:, 2:4]).all(axis=1)]
            found = detect(head, anchors, boxes[i], scores[i], rule, thresholds)
            assert len(found) > 10
            assert (found["column"] - 1).tolist() == rows[:, 0].tolist(), settings
            np.testing.assert_array_equal(found["score"], rows[:, 1])
            np.testing.assert_allclose(found["box"], rows[:, 2:], atol=1e-6)

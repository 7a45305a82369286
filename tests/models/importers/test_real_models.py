"""Real files of each kind: imported, served, and compared with their own runtime on photos."""

import io
import json
from contextlib import redirect_stdout

import numpy as np
import pytest
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from tests.models.importers import references
from tests.models.importers.harness import (
    DEVICES,
    assert_same_boxes,
    imported,
    pixels_of,
    served_rows,
    serving,
)
from tests.support import material

ULTRAFACE = "models/ultraface/version-RFB-320"
ULTRAFACE_FLAGS = "--mean", 127, "--std", 128, "--min-score", 0.7, "--iou-threshold", 0.3
ULTRAFACE_PRIORS = {
    "layers": [
        {"step": 8, "min_sizes": [10, 16, 24]},
        {"step": 16, "min_sizes": [32, 48]},
        {"grid": [10, 8], "min_sizes": [64, 96]},
        {"grid": [5, 4], "min_sizes": [128, 192, 256]},
    ],
    "clip": True,
}


def mean_average_precision(photos, rows_by_photo):
    with redirect_stdout(io.StringIO()):
        truth = COCO(material.shared("coco/instances.json"))
        images = {image["file_name"]: image for image in truth.imgs.values()}
        results = []
        for path, rows in zip(photos, rows_by_photo, strict=True):
            image = images[path.name]
            boxes = rows[:, :4].clip(0, 1) * ([image["width"], image["height"]] * 2)
            boxes[:, 2:] -= boxes[:, :2]
            results.append(np.column_stack([[image["id"]] * len(rows), boxes, rows[:, 4:]]))
        evaluation = COCOeval(truth, truth.loadRes(np.concatenate(results)), "bbox")
        evaluation.params.imgIds = [images[path.name]["id"] for path in photos]
        evaluation.evaluate()
        evaluation.accumulate()
        evaluation.summarize()
    return 100 * evaluation.stats[0]


def assert_map_is_no_lower(source, bundle, use_gpu):
    photos = material.photos(64)
    expected = list(map(references.litert(source), map(pixels_of, photos)))
    most = max(map(len, expected))
    with serving(bundle, use_gpu) as client:
        found = served_rows(client, photos, bundle.name, min_score=0.0, max_detections=most)
    theirs, ours = (mean_average_precision(photos, each) for each in (expected, found))
    print(f"mAP {ours:.2f}, and LiteRT's {theirs:.2f}, on {len(photos)} photos")
    assert theirs > 15
    assert ours >= theirs - 0.3


@pytest.mark.parametrize("use_gpu", DEVICES)
def test_the_default_uint8_model_keeps_its_map(use_gpu, tmp_path):
    pytest.importorskip("ai_edge_litert")
    folder = material.shared("models/ssd_mobilenet_v1_coco")
    report = imported(folder / "detect.tflite", tmp_path / "m", "--labels", folder / "labelmap.txt")
    assert "80: 1 person, 2 bicycle, 3 car, ..., 90 toothbrush" in report
    assert "mean 128, std 128" in report and "agnostic NMS at IoU 0.6, 100 boxes" in report
    assert "Checked:" in report and "fp16 on the GPU" in report
    assert_map_is_no_lower(folder / "detect.tflite", tmp_path / "m", use_gpu)


@pytest.mark.parametrize("use_gpu", DEVICES)
def test_ultraface_gives_its_publishers_boxes_from_either_file(use_gpu, tmp_path):
    labels = material.shared("models/ultraface/voc-model-labels.txt")
    flags = "--labels", labels, "--nms-topk", 200, *ULTRAFACE_FLAGS
    (tmp_path / "priors.json").write_text(json.dumps(ULTRAFACE_PRIORS))
    raw = "--anchors", tmp_path / "priors.json", "--variances", "0.1,0.2", "--box-order", "xy"
    decoded_file = material.shared(f"{ULTRAFACE}.onnx")
    raw_file = material.shared(f"{ULTRAFACE}_without_postprocessing.onnx")
    assert "Checked:" in imported(decoded_file, tmp_path / "models/decoded", *flags)
    assert "Checked:" in imported(raw_file, tmp_path / "models/raw", *flags, *raw)

    photos = material.photos(40)
    expected = list(map(references.ultraface(decoded_file), map(pixels_of, photos)))
    with serving(tmp_path / "models", use_gpu) as client:
        for model in ("decoded", "raw"):
            assert_same_boxes(expected, served_rows(client, photos, model), 0.7, at_least=40)

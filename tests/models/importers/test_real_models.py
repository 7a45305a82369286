"""Real files of each kind: imported, served, and compared with their own runtime on photos."""

import io
import json
import os
from collections.abc import Callable
from contextlib import redirect_stdout
from dataclasses import dataclass

import numpy as np
import pytest
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from tests.models.importers import references
from tests.models.importers.harness import (
    DEVICES,
    assert_same_boxes,
    count_matches,
    imported,
    made,
    pixels_of,
    served_rows,
    serving,
    write_labels,
)
from tests.support import material

MINUS_ONE_TO_ONE = "--mean", 127.5, "--std", 127.5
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


@dataclass(frozen=True)
class Case:
    file: str
    reference: Callable
    classes: int = 1
    flags: tuple = ()
    photos: int = 40
    threshold: float = 0.3


# "person" is a trained SSDLite on MobileNet v2; the others' heads are seeded.
FLOAT_CASES = [
    Case("person_float.tflite", references.litert, flags=MINUS_ONE_TO_ONE),
    Case("person_fp16.tflite", references.litert, flags=MINUS_ONE_TO_ONE),
    Case("pyramid_fp16.tflite", references.litert, 3, MINUS_ONE_TO_ONE, 40, 0.2),
    Case("api_fpn_lite_float.tflite", references.litert, 3, MINUS_ONE_TO_ONE, 20, 0.12),
    Case("api_mobilenet_v1_float.tflite", references.litert, 7, MINUS_ONE_TO_ONE, 20),
    Case("person.onnx", references.uncut_export),
    Case("api_fpn_lite.onnx", references.uncut_export, 3, (), 20, 0.12),
    Case("api_mobilenet_v1.onnx", references.uncut_export, 7, (), 20),
]


def import_made(file, folder, classes, *flags):
    labels = write_labels(folder, *(f"class {number}" for number in range(classes)))
    return imported(made(file), folder / "model", "--labels", labels, *flags)


def mean_average_precision(photos, rows_by_photo, categories=None):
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
        evaluation.params.catIds = categories or evaluation.params.catIds
        evaluation.evaluate()
        evaluation.accumulate()
        evaluation.summarize()
    return 100 * evaluation.stats[0]


def assert_map_is_no_lower(source, bundle, use_gpu, categories=None):
    photos = material.photos(None if "SSDSERVE_TEST_MODELS" in os.environ else 64)
    expected = list(map(references.litert(source), map(pixels_of, photos)))
    most = max(map(len, expected))
    with serving(bundle, use_gpu) as client:
        found = served_rows(client, photos, bundle.name, min_score=0.0, max_detections=most)
    theirs, ours = (mean_average_precision(photos, each, categories) for each in (expected, found))
    print(f"mAP {ours:.2f}, and LiteRT's {theirs:.2f}, on {len(photos)} photos")
    assert theirs > 15
    assert ours >= theirs - 0.3


@pytest.mark.parametrize("use_gpu", DEVICES)
@pytest.mark.parametrize("case", FLOAT_CASES, ids=lambda case: case.file)
def test_float_models_give_their_own_boxes(case, use_gpu, tmp_path):
    photos, run = material.photos(case.photos), case.reference(made(case.file))
    assert "Checked:" in import_made(case.file, tmp_path, case.classes, *case.flags)
    with serving(tmp_path / "model", use_gpu) as client:
        expected = [run(pixels_of(path)) for path in photos]
        options = {"min_score": case.threshold, "max_detections": max(map(len, expected))}
        found = served_rows(client, photos, "model", **options)
    assert_same_boxes(expected, found, case.threshold, 30)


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
def test_an_int8_model_keeps_its_map(use_gpu, tmp_path):
    import_made("person_int8.tflite", tmp_path, 1)
    assert_map_is_no_lower(made("person_int8.tflite"), tmp_path / "model", use_gpu, categories=[1])


def test_an_int8_fpn_neck_gives_nearly_litert_s_boxes(tmp_path):
    """Seeded heads have no mAP. Without NMS, rounding cannot change which boxes there are."""
    file = "pyramid_int8.tflite"
    photos, run = material.photos(10), references.litert(made(file))
    import_made(file, tmp_path, 3)
    with serving(tmp_path / "model", "no") as client:
        options = {"min_score": 0.05, "iou_threshold": 1.0, "max_detections": 1000}
        found = served_rows(client, photos, "model", nms="per_class", **options)
    expected = [run(pixels_of(path))[:5] for path in photos]
    matched, _ = count_matches(expected, found, threshold=-1, iou=0.85, score=0.08)
    print(f"{matched} of LiteRT's best 50 boxes matched")
    assert matched >= 47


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

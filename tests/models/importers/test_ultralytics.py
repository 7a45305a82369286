"""Ultralytics' exports in each format, served and compared with their own runtimes."""

import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
import yaml

from ssdserve.models.bundle.store import load_bundle
from ssdserve.models.importers.tflite.file import read_tflite
from tests.models.importers import publishers, references
from tests.models.importers.harness import (
    DEVICES,
    assert_same_boxes,
    assert_same_keypoints,
    imported,
    pixels_of,
    refused,
    served_rows,
    serving,
)
from tests.support import material

pytest.importorskip("torchvision")
from tests.models.importers import seeded_exports as made
from tests.models.importers.seeded_exports import CLASSES, SIZE
from tests.models.importers.seeded_ultralytics import FACTS, KEYPOINTS, MOST, NAMES, NETWORKS

RECORDED = Path(__file__).with_name("recorded")
THRESHOLD = 0.55
INPUT = publishers.Steps(None, None, 0, 255, fill=114)
ENDINGS = "pose", "masks", "end_to_end", "with_nms"
CASES = [
    *(f"{ending}.onnx" for ending in ENDINGS),
    *(f"{ending}_openvino_model" for ending in ENDINGS),
    "ultralytics_end_to_end.tflite",
]


def as_openvino(source, folder):
    sys.modules.setdefault("openvino_telemetry", None)
    openvino = pytest.importorskip("openvino")
    model = openvino.Core().read_model(source)
    facts = {"model_type": "YOLO", "resize_type": "fit_to_window_letterbox"}
    for key, value in (facts | {"labels": [name.replace(" ", "_") for name in NAMES]}).items():
        model.set_rt_info(value, ["model_info", key])
    openvino.save_model(model, folder / "model.xml", compress_to_fp16=False)
    (folder / "metadata.yaml").write_text(yaml.safe_dump(FACTS))


@pytest.fixture(scope="module")
def folder(tmp_path_factory, pictures):
    pytest.importorskip("ai_edge_litert")
    folder = tmp_path_factory.mktemp("ultralytics")
    images = np.concatenate([INPUT.fitted(pixels_of(path), SIZE)[0] for path in pictures])
    for name in ENDINGS:
        metadata = {key: str(value) for key, value in FACTS.items()}
        made.export(folder / f"{name}.onnx", images, opset=17, metadata=metadata, **NETWORKS[name])
        as_openvino(folder / f"{name}.onnx", folder / f"{name}_openvino_model")
    shutil.copy(RECORDED / CASES[-1], folder)
    for name in CASES:
        report = imported(folder / name, folder / "bundles" / name, "--precision", "fp16")
        assert "Checked:" in report and "1 teddy bear" in report, f"{name}: {report}"
        assert "engine     fused" in report, f"{name}: {report}"
    return folder


@pytest.fixture(scope="module", params=DEVICES)
def client(request, folder):
    with serving(folder / "bundles", request.param) as client:
        yield client


def own_runtime(path):
    """From the network's input to its one output. OpenVINO's files have their ONNX source's."""
    if path.suffix == ".tflite":
        from ai_edge_litert.interpreter import Interpreter

        run = Interpreter(str(path)).get_signature_runner()
        return lambda image: run(args_0=image)["output_0"][0]
    model = references.session(path.with_name(path.name.replace("_openvino_model", ".onnx")))
    return lambda image: model.run(None, {model.get_inputs()[0].name: image})[0][0]


def as_listed(table):
    """Ultralytics' NMS, for an output with a column an anchor."""
    boxes, scores, extras = np.split(table.T, [4, 4 + CLASSES], axis=1)
    corners, classes = publishers.corners(boxes[:, :2], boxes[:, 2:]), scores.argmax(axis=1)
    apart = np.hstack([corners[:, :2] + 999 * classes[:, None], boxes[:, 2:]])
    kept = list(pytest.importorskip("cv2").dnn.NMSBoxes(apart, scores.max(axis=1), THRESHOLD, 0.7))
    return np.column_stack([corners, scores.max(axis=1), classes, extras])[kept]


@pytest.mark.parametrize("name", CASES)
def test_served_boxes_and_keypoints_are_the_files(name, folder, client, pictures):
    run, expected, dense = own_runtime(folder / name), [], name.startswith(("pose", "masks"))
    for path in pictures:
        image, corner, inner = INPUT.fitted(pixels_of(path), SIZE)
        rows = as_listed(run(image)) if dense else run(image)
        rows = rows[rows[:, 4] > THRESHOLD]
        points = rows[:, 6 : 6 + 3 * KEYPOINTS].reshape(len(rows), KEYPOINTS, 3)[..., :2]
        boxes, points = ((x - corner) / inner for x in (rows[:, :4].reshape(-1, 2, 2), points))
        parts = boxes.reshape(-1, 4), rows[:, 4:6], points.reshape(-1, 2 * KEYPOINTS)
        expected.append(np.hstack(parts))
    most = 1000 if dense else MOST
    found = served_rows(client, pictures, name, min_score=THRESHOLD, max_detections=most)
    # A box that lies in the letterbox's bars takes a place in the file's list, but is none of ours.
    found = [
        ours if len(theirs) < most else ours[ours[:, 4] >= theirs[:, 4].min()]
        for ours, theirs in zip(found, expected, strict=True)
    ]
    assert_same_boxes(expected, found, THRESHOLD, at_least=50)
    if name.startswith("masks"):
        assert found[0].shape[1] == 6
    else:
        assert_same_keypoints(expected, found, at_least=30)


def test_the_tflite_file_has_the_operators_that_are_never_translated():
    kinds = {each.kind for each in read_tflite((RECORDED / CASES[-1]).read_bytes()).operators}
    assert {"TOPK_V2", "GATHER_ND"} <= kinds


@pytest.mark.parametrize("form", [".onnx", "_openvino_model"])
def test_the_files_own_nms_is_the_default(form, folder):
    defaults = load_bundle(folder / f"bundles/with_nms{form}").manifest.defaults
    assert (defaults.iou_threshold, defaults.nms) == (0.6, "best_class")
    assert defaults.min_score == pytest.approx(0.52, abs=0.002)
    assert load_bundle(folder / f"bundles/end_to_end{form}").manifest.defaults.iou_threshold == 1


@pytest.mark.parametrize("beside", [None, "names: {0: other}\nstride: 32\ntask: obb"])
def test_an_ir_without_its_metadata_still_needs_no_flags(beside, folder, tmp_path):
    copy = shutil.copytree(folder / "end_to_end_openvino_model", tmp_path / "copy")
    (copy / "metadata.yaml").write_text(beside) if beside else (copy / "metadata.yaml").unlink()
    report = imported(copy / "model.xml", tmp_path / "out", "--no-check", "--keypoints", 0)
    assert "1 teddy_bear" in report and "letterbox (centre, fill 114), mean 0, std 255" in report
    assert "keypoints" not in report


def test_sizes_may_be_worked_out_as_openvinos_pytorch_converter_does(folder, tmp_path):
    """It spells `chunk` with Mod, and `//` with Floor on whole numbers."""
    import openvino
    from openvino import opset13 as ops

    copy = shutil.copytree(folder / "pose_openvino_model", tmp_path / "copy")
    model = openvino.Core().read_model(folder / "pose_openvino_model/model.xml")
    (result,) = model.get_results()
    sides = ops.shape_of(table := result.input_value(0))
    same = ops.floor(ops.mod(sides, np.int64(10**6)))
    result.input(0).replace_source_output(ops.reshape(table, same, False).output(0))
    openvino.save_model(model, copy / "model.xml", compress_to_fp16=False)
    assert 'type="Mod"' in (copy / "model.xml").read_text()
    assert "Checked:" in imported(copy, tmp_path / "out", "--precision", "fp16")


def test_rotated_boxes_are_refused(folder, tmp_path):
    copy = shutil.copytree(folder / "pose_openvino_model", tmp_path / "copy")
    (copy / "metadata.yaml").write_text(yaml.safe_dump(FACTS | {"task": "obb"}))
    assert "its task is 'obb'" in refused(copy, tmp_path)


def test_a_quantised_file_gets_exact_anchors_and_keeps_its_keypoints(folder, tmp_path):
    report = imported(RECORDED / "ultralytics_normalised_pose.tflite", tmp_path / "out")
    assert "Checked:" in report and "keypoints  3" in report and "1 teddy bear" in report, report
    cell, stride = publishers.cells(SIZE, (8, 16, 32))
    exact = np.hstack([cell + 0.5, np.ones_like(cell)]) * stride / (SIZE * 2)
    np.testing.assert_allclose(load_bundle(tmp_path / "out").anchors, exact, atol=1e-6)


def test_a_trained_int8_file_whose_scores_are_capped_is_checked_in_floats(tmp_path):
    """Its quantiser saw no sure box, so as it is, no score passes 0.79."""
    pytest.importorskip("ai_edge_litert")
    source = material.shared("models/current/yolo11n/yolo11n_int8.tflite")
    report = imported(source, tmp_path / "out", "--precision", "fp16")
    assert "Checked:" in report and "The bundle computes in floats" in report, report
    assert "80: 0 person, 1 bicycle" in report and "the bundle has them exact" in report

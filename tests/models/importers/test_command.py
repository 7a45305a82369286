"""`ssdserve import`: its check against the source, and what it says of files it cannot take."""

import os
import re
import shlex
import subprocess
import sys
import zipfile
from dataclasses import replace

import numpy as np
import pytest
from PIL import Image, ImageOps

from ssdserve.models.bundle.store import load_bundle
from ssdserve.models.importers import conversion
from ssdserve.scripts.accuracy.import_check import read_pictures
from tests.models.importers.harness import imported, refused, run_import, write_labels
from tests.models.importers.tiny_onnx import NAMES, detection_api_export
from tests.support.material import ROOT


@pytest.fixture
def source(tmp_path):
    return detection_api_export(tmp_path / "my ssd.onnx")


@pytest.fixture
def labels(tmp_path):
    return "--labels", write_labels(tmp_path, *NAMES)


def misread(monkeypatch, anchors):
    """Makes the importer move these anchors, as a fault in it might."""
    read = conversion.read_source

    def wrongly(*arguments):
        source = read(*arguments)
        moved = source.anchors.copy()
        moved[anchors, 0] += 0.05
        return replace(source, anchors=moved)

    monkeypatch.setattr(conversion, "read_source", wrongly)


def test_the_check_counts_the_boxes_on_the_users_photos(source, labels, pictures, tmp_path):
    report = imported(source, tmp_path / "out", *labels, "--photos", pictures[0].parent)
    counts = re.search(r"Checked: (\d+) of (\d+) boxes .* ONNX Runtime on 8 of your photos", report)
    assert int(counts[1]) == int(counts[2]) > 50


def test_a_bundle_that_disagrees_is_not_written(source, labels, tmp_path, monkeypatch):
    misread(monkeypatch, slice(None))
    assert "Nothing was written" in refused(source, tmp_path, *labels)
    assert "Not checked" in imported(source, tmp_path / "out", *labels, "--no-check")


def test_a_bundle_that_partly_disagrees_gets_a_warning(source, labels, tmp_path, monkeypatch):
    misread(monkeypatch, slice(None, None, 7))
    assert "WARNING: only" in imported(source, tmp_path / "out", *labels)


def test_a_photo_that_cannot_be_read_is_named(source, labels, tmp_path):
    (tmp_path / "empty.jpg").touch()
    assert "empty.jpg" in refused(source, tmp_path, *labels, "--photos", tmp_path / "empty.jpg")


@pytest.mark.parametrize("orientation", range(1, 9))
def test_photos_are_checked_upright(orientation, pictures, tmp_path):
    exif = Image.Exif()
    exif[0x0112] = orientation
    Image.open(pictures[0]).save(tmp_path / "p.jpg", exif=exif)
    (pixels,) = read_pictures([str(tmp_path / "p.jpg")])
    np.testing.assert_array_equal(pixels, ImageOps.exif_transpose(Image.open(tmp_path / "p.jpg")))


def test_flags_set_the_name_and_the_defaults(source, labels, tmp_path):
    flags = "--name door --min-score 0.6 --iou-threshold 0.2 --max-detections 7 --nms agnostic"
    report = imported(source, tmp_path / "out", *labels, *flags.split(), "--precision", "fp32")
    manifest = load_bundle(tmp_path / "out").manifest
    assert (manifest.name, manifest.precision) == ("door", "fp32")
    assert "score 0.6, agnostic NMS at IoU 0.2, 7 boxes" in report


def test_with_no_out_the_bundle_takes_the_files_name_in_any_locale(source, tmp_path):
    labels = tmp_path / "labels.txt"
    labels.write_text("猫\ncafé\n???\nbird", "utf-8")
    command = [sys.executable, "-P", "-m", "ssdserve", "import", source, "--labels", labels]
    ascii_only = os.environ | {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    done = subprocess.run(command, cwd=tmp_path, env=ascii_only, capture_output=True, check=True)
    assert b"--model 'my ssd'" in done.stdout
    manifest = load_bundle(tmp_path / "my ssd").manifest
    assert (manifest.name, manifest.classes[1].label) == ("my ssd", "猫")


@pytest.mark.parametrize("named", ["my export", "my export/saved_model/saved_model.pb"])
def test_a_saved_model_gets_the_tf2onnx_command(named, tmp_path):
    saved = tmp_path / "my export/saved_model"
    saved.mkdir(parents=True)
    (saved / "saved_model.pb").touch()
    command = shlex.split(refused(tmp_path / named, tmp_path).splitlines()[-1])
    assert command[:5] == ["python", "-m", "tf2onnx.convert", "--saved-model", str(saved)]


def frozen(image, output):
    """A TensorFlow GraphDef of two nodes."""

    def field(number, payload):
        return bytes([number << 3 | 2, len(payload)]) + payload

    nodes = (image, b"Placeholder"), (output, b"Identity")
    return b"".join(field(1, field(1, name.encode()) + field(2, kind)) for name, kind in nodes)


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.pb", frozen("in", "detection_boxes"), "--inputs in:0 --outputs detection_boxes:0 --"),
        ("a.pb", frozen("data", "heads"), "--inputs data:0 --outputs OUTPUTS"),
        ("a.pb", frozen("in", "TFLite_Detection_PostProcess"), "made for TFLite's converter"),
        ("m.cfg", b"# YOLO\n[net]\nbatch=1", "is a Darknet configuration"),
        ("m.param", b"7767517\n3 3", "is an ncnn graph"),
        ("m.h5", b"\x89HDF\r\n", "is a Keras HDF5 file"),
        ("m.pdmodel", b"\n\x03", "a PaddlePaddle model, going by its name"),
        ("m.task", b"\0\0PK\3\4", "is an archive"),
        ("m.txt", b"hello", "is not a model file that ssdserve knows"),
        ("m.onnx", b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        ("m.onnx", b"<!DOCTYPE html>", "is a web page"),
        ("m.tflite", b"", "is empty"),
        ("m.tflite", b"\x1c\0\0\0TFL3", "damaged or cut short"),
        ("m.pth", b"PK\3\4 and no more", "damaged or cut short"),
    ],
)
def test_a_file_that_is_no_model_says_what_it_is(name, content, cause, tmp_path):
    (tmp_path / name).write_bytes(content)
    assert cause in refused(tmp_path / name, tmp_path)


def test_a_missing_file_a_folder_and_an_archive(tmp_path):
    with zipfile.ZipFile(tmp_path / "m.zip", "w") as archive:
        archive.writestr("detect.tflite", "")
    assert "No such file" in refused(tmp_path / "absent", tmp_path)
    assert "name the model file in it" in refused(tmp_path, tmp_path)
    assert "unpack it" in refused(tmp_path / "m.zip", tmp_path)


@pytest.mark.parametrize(
    ("module", "command"),
    [
        ("ultralytics.nn.tasks", ["yolo", "export", "model={}", "format=onnx"]),
        ("models.yolo", ["python", "export.py", "--weights", "{}", "--include", "onnx"]),
    ],
)
def test_a_yolo_checkpoint_is_told_its_export_command(module, command, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "torch", None)
    with zipfile.ZipFile(path := tmp_path / "my; best.pt", "w") as archive:
        archive.writestr("best/data.pkl", f"c{module}\nDetectionModel\n")
    export, then = map(shlex.split, refused(path, tmp_path).splitlines()[-2:])
    assert export == [word.format(path) for word in command]
    assert then == ["ssdserve", "import", str(path.with_suffix(".onnx"))]


def test_a_checkpoint_without_torch_names_the_extra(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "torch", None)
    monkeypatch.delitem(
        sys.modules, "ssdserve.models.importers.pytorch.torchvision_model", raising=False
    )
    with zipfile.ZipFile(tmp_path / "m.pth", "w") as archive:
        archive.writestr("m/data.pkl", "")
    assert "'.[torch]'" in refused(tmp_path / "m.pth", tmp_path)


@pytest.mark.parametrize(
    "flags",
    [
        "--mean 1,2",
        "--mean nan",
        "--std 0",
        "--std 0.229,0.224,0.225",
        "--size 0x9",
        "--variances 0.1",
        "--min-score 50",
    ],
)
def test_a_bad_value_names_its_flag(flags, source):
    result = run_import(source, *flags.split())
    assert result.exit_code == 2 and flags.split()[0] in result.stderr


def test_the_manual_names_every_flag():
    manual = (ROOT / "docs/importing.md").read_text("utf-8")
    flags = set(re.findall(r"^  (--[a-z-]+)", run_import("--help").stdout, re.MULTILINE))
    assert len(flags) > 20
    assert [flag for flag in flags - {"--help"} if f"`{flag}" not in manual] == []


def test_a_name_that_is_not_text_is_refused(source, labels, tmp_path):
    assert "--name" in refused(source, tmp_path, *labels, "--name", os.fsdecode(b"caf\xe9"))

"""The bundle format: what opens, what is refused, and that a folder is never half a bundle."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import msgspec
import numpy as np
import onnx
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import ssdserve
from ssdserve.errors import SetupError
from ssdserve.limits import Limits
from ssdserve.models.bundle import Bundle
from ssdserve.models.bundle.manifest import FORMAT_VERSION, decode_manifest
from ssdserve.models.bundle.store import load_bundle, save_bundle
from ssdserve.options import Options
from ssdserve.server.frontend.planner import Planner
from ssdserve.server.ipc.pool_state import ServedModel
from tests.support.tiny_model import tiny_bundle

# Each was written once, with its format. Never write them again: every release must open them.
VERSION_1 = Path(__file__).parent / "version_1"
VERSION_2 = Path(__file__).parent / "version_2"
INPUT = {"width": 48, "height": 48, "mean": [0, 0, 0], "std": [1, 1, 1]}
seeded = settings(derandomize=True, max_examples=500, deadline=None, database=None)


@pytest.fixture
def folder(tmp_path):
    return shutil.copytree(VERSION_1, tmp_path / "bundle")


def refusal(folder):
    with pytest.raises(SetupError) as error:
        load_bundle(folder)
    assert str(folder) in str(error.value)
    return str(error.value)


def edit_manifest(folder, **fields):
    path = folder / "manifest.json"
    path.write_text(json.dumps(json.loads(path.read_bytes()) | fields))


def test_a_bundle_of_version_1_opens_and_gives_its_boxes():
    y, x, colour = np.ogrid[:48, :48, :3]
    pixels = ((x // 5 * (37 + 50 * colour) + y // 7 * (91 - 30 * colour)) % 256).astype(np.uint8)
    with ssdserve.Detector(VERSION_1, use_gpu="no") as detector:
        (result,) = detector.detect([ssdserve.RawPixels(pixels.tobytes(), 48, 48)])
    # From the network in ONNX Runtime, and OpenCV's NMS.
    assert len(result.detections) == 14
    assert (result.labels[:3], result.class_ids[:3].tolist()) == (["bird", "dog", "dog"], [4, 2, 2])
    np.testing.assert_allclose(result.scores[:3], [0.7368, 0.6408, 0.5955], atol=1e-3)
    boxes = [[18.79, 31.45, 31.17, 48], [35.33, 21.38, 48, 35.59], [33.04, 29.37, 47.08, 48]]
    np.testing.assert_allclose(result.boxes[:3], boxes, atol=0.02)


def test_a_bundle_of_version_2_opens_and_gives_its_boxes_and_keypoints():
    y, x, colour = np.ogrid[:64, :128, :3]
    pixels = ((x // 9 * (37 + 50 * colour) + y // 11 * (91 - 30 * colour)) % 256).astype(np.uint8)
    with ssdserve.Detector(VERSION_2, use_gpu="no") as detector:
        (result,) = detector.detect([pixels])
    assert load_bundle(VERSION_2).version == "dfa69464b72bab44"
    # From OpenCV's FaceDetectorYN on the seeded file that it was imported from.
    assert len(result.detections) == 13
    np.testing.assert_allclose(result.scores[:3], [0.833, 0.732, 0.729], atol=1e-3)
    boxes = [[19.4, 33.84, 22.26, 60.91], [104.71, 8, 108.9, 11.7], [60.97, 35.71, 62.01, 49.74]]
    np.testing.assert_allclose(result.boxes[:3], boxes, atol=0.02)
    points = [[23.18, 75.9], [11.47, 49.19], [35.73, 38.09], [-4.09, 22.71], [21.29, 56.59]]
    np.testing.assert_allclose(result.detections[0].keypoints, points, atol=0.02)


def test_a_newer_format_is_refused_before_anything_else_is_read(folder):
    edit_manifest(folder, format_version=FORMAT_VERSION + 1, input="changed", masks=True)
    assert f"bundle format {FORMAT_VERSION + 1}" in refusal(folder)
    assert "Upgrade ssdserve" in refusal(folder)


def test_the_version_follows_the_content_and_not_its_spelling(folder):
    before = load_bundle(folder)
    text = json.dumps(json.loads((folder / "manifest.json").read_text()), indent=8, sort_keys=True)
    (folder / "manifest.json").write_text(text, "utf-8-sig", newline="\r\n")
    assert load_bundle(folder).version == before.version
    edit_manifest(folder, defaults={"min_score": 0.9})
    versions = {
        before.version,
        load_bundle(folder).version,
        Bundle(before.manifest, before.anchors / 2, before.network).version,
        Bundle(before.manifest, before.anchors, tiny_bundle(seed=1).network).version,
    }
    assert len(versions) == 4


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"defaults": {"min_scor": 0.5}}, "unknown field `min_scor`"),
        ({"defaults": {"min_score": 50}}, "$.defaults.min_score"),
        ({"input": {**INPUT, "blur": {"window": [3, 4]}}}, "a sigma or an odd window"),
        ({"input": {**INPUT, "std": [1, 0, 1]}}, "$.input.std[1]"),
        ({"classes": [None] * 5}, "names no class"),
        ({"classes": [{"id": 1, "label": "cat"}]}, "call for images [N, 3, 48, 48]"),
    ],
)
def test_a_wrong_manifest_says_where(folder, fields, cause):
    edit_manifest(folder, **fields)
    assert cause in refusal(folder)


@pytest.mark.parametrize("name", ["manifest.json", "anchors.npy", "network.onnx"])
@pytest.mark.parametrize("kept", [None, 0, 0.5])
def test_a_missing_empty_or_cut_file_is_refused(folder, name, kept):
    data = (folder / name).read_bytes()
    (folder / name).unlink()
    if kept is not None:
        (folder / name).write_bytes(data[: int(kept * len(data))])
    assert Path(name).stem in refusal(folder).removeprefix(f"cannot load the bundle {folder}")


class MakesAFolder:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


def test_anchors_are_never_unpickled(folder):
    np.save(folder / "anchors.npy", np.array([MakesAFolder(folder / "ran")]))
    assert "not a NumPy array of numbers" in refusal(folder)
    assert not (folder / "ran").exists()


def test_a_network_may_name_no_other_file_and_no_vendors_operator(folder):
    model = onnx.load(VERSION_1 / "network.onnx")
    model.graph.node[0].domain = "ai.onnx.contrib"
    onnx.save(model, folder / "network.onnx")
    assert "unsupported operator ai.onnx.contrib.Conv" in refusal(folder)
    model = onnx.load(VERSION_1 / "network.onnx")
    onnx.save(model, folder / "network.onnx", save_as_external_data=True, location="weights")
    assert "in another file" in refusal(folder)


def test_a_full_disk_leaves_what_was_there(folder, tmp_path, monkeypatch):
    def full(*_):
        raise OSError(28, "No space left on device")

    before = set(tmp_path.rglob("*"))
    monkeypatch.setattr(np, "save", full)
    for path in (folder, tmp_path / "new"):
        with pytest.raises(SetupError, match="No space left"):
            save_bundle(tiny_bundle(seed=1), path, force=True)
    assert set(tmp_path.rglob("*")) == before
    assert load_bundle(folder).version == load_bundle(VERSION_1).version


def test_only_reading_a_bundle_loads_onnx_and_nothing_loads_an_importer():
    program = (
        "import pathlib, sys\n"
        "from ssdserve.models import catalogue\n"
        "from ssdserve.models.bundle import store\n"
        "assert 'onnx' not in sys.modules\n"
        "store.load_bundle(catalogue.resolve_model(sys.argv[1]))\n"
        "assert not {'ssdserve.models.importers', 'onnxruntime', 'requests'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-P", "-c", program, VERSION_1], check=True)


def places(value):
    """Every (container, key) within some JSON."""
    if isinstance(value, dict | list):
        for key in value if isinstance(value, dict) else range(len(value)):
            yield value, key
            yield from places(value[key])


WORDS = "letterbox", "weighted", "best_class", "legacy", "cubic", "softmax", "corners", "fp32"
VALUES = st.recursive(
    st.sampled_from([None, True, 0, 1, -1, 2**31, 2**64, 1e-300, 1e300, *WORDS])
    | st.integers()
    | st.floats()
    | st.text(max_size=4),
    lambda inner: st.lists(inner, max_size=4) | st.dictionaries(st.text(max_size=3), inner),
    max_leaves=4,
)


@seeded
@given(st.data())
def test_any_edit_is_refused_or_gives_a_manifest_that_can_be_saved_and_planned(data):
    fields = json.loads((VERSION_1 / "manifest.json").read_text())
    container, key = data.draw(st.sampled_from(list(places(fields))))
    container[key] = data.draw(VALUES)
    try:
        manifest = decode_manifest(json.dumps(fields).encode())
    except SetupError as error:
        assert "manifest" in str(error) or "bundle format" in str(error)
        return
    assert decode_manifest(msgspec.json.encode(manifest)) == manifest
    numbers = np.array([*manifest.input.mean, *manifest.input.std, *manifest.head.variances])
    assert np.abs(numbers).max() < 1e30 and numbers[3:].min() > 1e-30  # they suit float32
    planner = Planner(ServedModel(0, manifest, "", ""), Limits())
    assert planner.plan(Options()).view_plans[640, 480, 1].size == (640, 480)


@seeded
@given(st.integers(0, 1100), st.integers(0, 30), st.binary(max_size=6))
def test_any_damage_to_the_bytes_is_refused_or_harmless(start, length, noise):
    whole = (VERSION_1 / "manifest.json").read_bytes()
    try:
        manifest = decode_manifest(whole[:start] + noise + whole[start + length :])
    except SetupError as error:
        assert "manifest" in str(error) or "bundle format" in str(error)
    else:
        assert decode_manifest(msgspec.json.encode(manifest)) == manifest

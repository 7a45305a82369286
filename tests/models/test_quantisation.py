"""`ssdserve import --precision int8`, which needs no GPU."""

import re
from dataclasses import replace

import msgspec
import numpy as np
import onnx
import pytest
from PIL import Image

import ssdserve
from ssdserve.errors import SetupError
from ssdserve.models.bundle import INPUT
from ssdserve.models.bundle.store import load_bundle, save_bundle
from ssdserve.models.catalogue import bundle_folder
from ssdserve.models.catalogue.fetching import CACHE_VARIABLE
from ssdserve.models.quantisation import calibration
from ssdserve.models.quantisation.quantise import quantise
from ssdserve.models.quantisation.scales import Scale, round_weights, scales_of, with_scales
from ssdserve.models.quantisation.sensitivity import choose_groups
from ssdserve.scripts.accuracy.int8_import import choose_photos
from tests.models.fused.checks import noise
from tests.models.fused.graphs import Builder
from tests.models.importers.harness import imported, refused, run_import, write_labels
from tests.models.importers.tiny_onnx import NAMES, detection_api_export
from tests.support.tiny_model import tiny_bundle


@pytest.fixture(scope="module")
def int8(tmp_path_factory):
    """The flags, with 16 photos."""
    folder, random = tmp_path_factory.mktemp("photos"), np.random.default_rng(0)
    for index in range(16):
        cells = Image.fromarray(random.integers(0, 256, (6, 8, 3), np.uint8))
        cells.resize((64, 48)).save(folder / f"{index}.jpg")
    return "--precision", "int8", "--photos", folder


def test_a_bundle_gains_scales_and_keeps_its_float_weights(tiny_model, int8, tmp_path):
    report = imported(tiny_model, tmp_path / "small", *int8)
    counts = re.search(r"Checked: (\d+) of (\d+) boxes .* float network on 8 other photos", report)
    assert int(counts[1]) > 0.8 * int(counts[2]) > 50
    bundle = load_bundle(tmp_path / "small")
    manifest = bundle.manifest
    assert (manifest.name, manifest.precision, manifest.format_version) == ("small", "int8", 3)
    assert scales_of(bundle)

    found = []
    for model in (tiny_model, tmp_path / "small"):
        with ssdserve.Detector(model, use_gpu="no") as detector:
            assert detector.list_models().models[0].precision == "fp32"
            found.append(detector.detect([int8[-1] / "0.jpg"])[0].boxes)
    np.testing.assert_array_equal(*found)

    imported(tmp_path / "small", tmp_path / "again", *int8, "--name", "small")
    assert load_bundle(tmp_path / "again").version == bundle.version


def test_a_model_file_is_checked_against_its_source_first(int8, tmp_path):
    source, labels = detection_api_export(tmp_path / "ssd.onnx"), write_labels(tmp_path, *NAMES)
    report = imported(source, tmp_path / "out", "--labels", labels, *int8)
    assert re.search(r"agree with ONNX Runtime.*agree with the float network", report, re.S)
    assert load_bundle(tmp_path / "out").manifest.precision == "int8"


def test_a_model_of_the_catalogue_can_be_the_source(int8, tmp_path, monkeypatch):
    monkeypatch.setenv(CACHE_VARIABLE, str(tmp_path / "cache"))
    monkeypatch.chdir(tmp_path)
    save_bundle(tiny_bundle("yolox_nano"), bundle_folder("yolox_nano"))
    assert run_import("yolox_nano", *int8).exit_code == 0
    assert load_bundle(tmp_path / "yolox_nano-int8").manifest.name == "yolox_nano-int8"
    assert load_bundle(bundle_folder("yolox_nano")).manifest.precision == "fp16"


def test_a_result_that_is_much_worse_is_not_written(tiny_model, int8, tmp_path, monkeypatch):
    monkeypatch.setattr(calibration, "best_range", lambda counts: (0, 0.01))
    assert "Serve this model in fp16. Nothing was written" in refused(tiny_model, tmp_path, *int8)
    assert "Checked" not in imported(tiny_model, tmp_path / "out", *int8, "--no-check")


def test_what_is_missing_or_needless_is_named(tiny_model, int8, tmp_path):
    assert "at least 16 photos" in refused(tiny_model, tmp_path, *int8[:2])
    assert "and got 1." in refused(tiny_model, tmp_path, *int8[:3], int8[3] / "0.jpg")
    assert "--min-score does not apply" in refused(tiny_model, tmp_path, *int8, "--min-score", 0.2)


def test_photos_are_taken_once_and_from_the_whole_list():
    chosen = choose_photos([f"{index // 2:03}" for index in range(1280)])
    assert chosen == [f"{index:03}" for index in range(0, 640, 10)]


def test_a_network_that_int8_cannot_help_is_refused():
    net = Builder(8, 8)
    uncovered = net.bundle([net.node("Atan", net.conv(INPUT, 8))])
    wide = replace(
        uncovered, manifest=msgspec.structs.replace(uncovered.manifest, precision="fp32")
    )
    shallow = Builder(8, 8).bundle([INPUT])
    for bundle, cause in ((uncovered, "Atan"), (wide, "needs fp32"), (shallow, "no layer")):
        with pytest.raises(SetupError, match=cause):
            quantise(bundle, noise(bundle, 1))


def test_damaged_scales_are_named():
    bundle = with_scales(tiny_bundle(), {"t1": Scale(0.0, 0, np.zeros(0))})
    with pytest.raises(SetupError, match="an impossible int8 scale for 't1'"):
        scales_of(bundle)
    model = onnx.load_model_from_string(bundle.network)
    del model.graph.initializer[-1]
    with pytest.raises(SetupError, match="half an int8 scale for 't1'"):
        scales_of(replace(bundle, network=model.SerializeToString()))


@pytest.mark.parametrize("seed", range(10))
def test_the_sensitive_groups_are_found_in_few_simulations(seed):
    def error_of(groups):
        calls.append(groups)
        return errors[groups].sum()

    random, calls = np.random.default_rng(seed), []
    errors, sensitive = random.uniform(0, 1e-5, 80), random.choice(80, 2, replace=False)
    assert choose_groups([1.0] * 80, error_of) == list(range(80))
    assert len(calls) == 1
    errors[sensitive] = 0.1
    assert set(range(80)) - set(choose_groups([1.0] * 80, error_of)) == set(sensitive)
    assert len(calls) < 40
    errors[:] = 0.1
    assert choose_groups([1.0] * 80, error_of) == list(range(80))


@pytest.mark.parametrize("seed", range(10))
def test_rounded_weights_keep_the_mean_result(seed):
    random = np.random.default_rng(seed)
    weights = np.float32(random.normal(size=(5, 7, 9)) * random.lognormal(0, 3, (5, 1, 1)))
    steps, means = random.uniform(0.01, 0.1, 7), random.normal(size=7)
    rounded = round_weights(weights, steps, means)
    effective = rounded.integers * rounded.scales[:, None, None] / steps[:, None]
    assert (np.abs(rounded.integers).max(axis=(1, 2)) >= 126).all()
    np.testing.assert_allclose(
        effective.sum(axis=2) @ means + rounded.drift, weights.sum(axis=2) @ means, rtol=1e-3
    )


def test_a_range_covers_all_but_a_rare_outlier():
    values = np.append(np.random.default_rng(0).uniform(-1, 3, 10**7), 8).astype(np.float16)
    low, high = calibration.best_range(np.bincount(values.view(np.uint16), minlength=2**16))
    assert -1 <= low < -0.9
    assert 2.9 < high < 4.5

"""Each catalogue entry's import, from a file put where its download would go."""

import shutil
from dataclasses import replace
from hashlib import sha256
from pathlib import Path

import pytest

from ssdserve.errors import SetupError
from ssdserve.models import catalogue
from ssdserve.models.bundle.store import load_bundle
from ssdserve.models.catalogue import fetching
from ssdserve.models.catalogue.entries import SPEEDS
from ssdserve.schema.model_spec import Defaults
from tests.models.importers.makers.caffe_weights import seeded_weights
from tests.support import material


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv(fetching.CACHE_VARIABLE, str(tmp_path))
    monkeypatch.setattr(fetching, "download", lambda file, *_, **__: pytest.fail(file.url))
    (tmp_path / "downloads").mkdir()


def installed(name, *files):
    """The entry's checksums must be these files'."""
    entry = catalogue.CATALOGUE[name]
    for file, place in zip(files, (entry.source, entry.labels), strict=False):
        shutil.copyfile(file, fetching.cached_path(place))
    manifest = load_bundle(catalogue.resolve_model(name)).manifest
    assert manifest.name == name
    return manifest, {each.id: each.label for each in manifest.classes if each}


def stand_in(monkeypatch, name, **files):
    """Installs an entry from other files of its kind."""
    entry = catalogue.CATALOGUE[name]
    for part, path in files.items():
        file = replace(getattr(entry, part), sha256=sha256(path.read_bytes()).hexdigest())
        shutil.copyfile(path, fetching.cached_path(file))
        entry = replace(entry, **{part: file})
    monkeypatch.setitem(catalogue.CATALOGUE, name, entry)
    return installed(name)


def test_the_manual_lists_each_model_with_the_same_figures():
    manual = (material.ROOT / "docs/models.md").read_text("utf-8")
    for name, entry in catalogue.CATALOGUE.items():
        row = next(line for line in manual.splitlines() if line.startswith(f"| `{name}`"))
        gpu_rate, cpu_ms = SPEEDS[name]
        assert f"| {entry.accuracy or '-'} | {gpu_rate} | {cpu_ms} |" in row.replace(",", "")


def test_yolox_from_another_export(monkeypatch):
    file = material.shared("models/more/yolox_nano/yolox_nano.onnx")
    manifest, labels = stand_in(monkeypatch, "yolox_nano", source=file)
    assert (len(labels), labels[0], labels[79]) == (80, "person", "toothbrush")
    assert (manifest.input.std, manifest.input.resize.fill) == ((1, 1, 1), (114, 114, 114))


def test_yunet_from_another_export(monkeypatch):
    file = material.shared("models/more/yunet/yunet_n_320_320.onnx")
    manifest, labels = stand_in(monkeypatch, "yunet", source=file)
    assert (labels, manifest.head.keypoints) == ({0: "face"}, 5)


def test_mobilenet_ssd_with_seeded_weights(monkeypatch, tmp_path):
    graph = material.shared("models/more/mobilenet_ssd_caffe/deploy.prototxt")
    (tmp_path / "seeded").write_bytes(seeded_weights(graph.read_text()))
    manifest, labels = stand_in(
        monkeypatch, "mobilenet_ssd", source=tmp_path / "seeded", graph=graph
    )
    assert (len(labels), labels[15], manifest.input.mean) == (20, "person", (127.5,) * 3)


def test_the_default_model():
    folder = material.shared("models/ssd_mobilenet_v1_coco")
    files = folder / "detect.tflite", folder / "labelmap.txt"
    manifest, labels = installed(catalogue.DEFAULT_MODEL, *files)
    assert manifest.defaults == Defaults(0.5, max_detections=100, iou_threshold=0.6, nms="agnostic")
    assert (len(labels), labels[1], labels[13]) == (80, "person", "stop sign")


def test_a_copy_that_the_first_release_cached_keeps_its_version():
    stored = Path(__file__).with_name("version_1")
    shutil.copytree(stored, catalogue.bundle_folder("ultraface"))
    assert load_bundle(catalogue.resolve_model("ultraface")).version == load_bundle(stored).version


def test_a_missing_extra_is_named_ahead_of_the_download(monkeypatch):
    monkeypatch.setattr(catalogue, "find_spec", lambda _name: None)
    with pytest.raises(SetupError, match=r"pip install '\.\[transformers\]'"):
        catalogue.install("detr_resnet50")


def test_ultraface():
    manifest, labels = installed(
        "ultraface", material.shared("models/ultraface/version-RFB-320.onnx")
    )
    assert (labels, manifest.input.mean, manifest.input.std) == (
        {1: "face"},
        (127,) * 3,
        (128,) * 3,
    )
    assert manifest.defaults == Defaults(min_score=0.7, iou_threshold=0.3, nms_topk=200)


def test_blazeface_from_a_quantised_copy(monkeypatch):
    file = material.shared("models/more/st_blazeface/blazeface_128x128_quant.tflite")
    manifest, labels = stand_in(monkeypatch, "blazeface", source=file)
    assert manifest.head.keypoints == 6
    assert (labels, manifest.defaults.nms) == ({0: "face"}, "weighted")


@pytest.mark.parametrize("name", ["ssd300_vgg16", "ssdlite320_mobilenet_v3_large"])
def test_torchvision_entries_have_torchvisions_address_and_labels(name):
    models = pytest.importorskip("torchvision.models")
    weights, entry = models.get_model_weights(name).DEFAULT, catalogue.CATALOGUE[name]
    assert entry.source.url == weights.url
    assert weights.url.endswith(f"-{entry.source.sha256}.pth")
    assert [label or "N/A" for label in entry.labels[1:]] == weights.meta["categories"][1:]


def test_a_checkpoint_shaped_as_torchvisions_own_installs(tmp_path, monkeypatch):
    torch, name = pytest.importorskip("torch"), "ssdlite320_mobilenet_v3_large"
    model = pytest.importorskip("torchvision.models").get_model(name, weights_backbone=None)
    torch.save(model.state_dict(), tmp_path / "seeded")
    manifest, labels = stand_in(monkeypatch, name, source=tmp_path / "seeded")
    assert (len(labels), labels[90]) == (80, "toothbrush")
    assert manifest.defaults == Defaults(0.5, max_detections=300, iou_threshold=0.55, nms_topk=300)

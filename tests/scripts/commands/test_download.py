"""`ssdserve download`."""

import json
import re
import shlex
from dataclasses import replace

import pytest

from ssdserve.models import catalogue
from ssdserve.models.bundle.store import load_bundle
from ssdserve.scripts.data import datasets
from tests.scripts.commands.publisher import zipped
from tests.support.material import shared

NAMES = ["a.jpg", "b.jpg", "c.jpg"]


@pytest.fixture
def coco(publisher, photo, monkeypatch):
    """Publishes three photos as COCO does, and gives their bytes."""
    photos = {name: photo(f"source/{name}", seed).read_bytes() for seed, name in enumerate(NAMES)}
    images = [
        {"id": id, "file_name": name, "coco_url": publisher.publish(name, data).url}
        for id, (name, data) in enumerate(photos.items())
    ]
    truth = {
        "licenses": ["kept"],
        "images": images[::-1],
        "annotations": [{"image_id": id, "category_id": 1, "bbox": [0, 0, 9, 9]} for id in (0, 2)],
        "categories": [{"id": 1, "name": "cat"}],
    }
    annotations = zipped({"annotations/instances_val2017.json": json.dumps(truth)})
    archive = zipped({"../../escaped": b"", **{f"val2017/{n}": d for n, d in photos.items()}})
    monkeypatch.setattr(datasets, "COCO_ANNOTATIONS", publisher.publish("truth.zip", annotations))
    monkeypatch.setattr(datasets, "COCO_PHOTOS", publisher.publish("val2017.zip", archive))
    return photos


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def test_the_list_needs_no_network(run, publisher, cache):
    listed = run("download").stdout
    assert all(name in listed for name in (*catalogue.CATALOGUE, "photos", "coco", str(cache)))
    assert re.search(r"yolox_nano +25.8 mAP† +[\d,]+ +\d+  80 COCO", listed)
    assert publisher.asked == []


def test_misuse_is_explained(run):
    assert "ultraface" in run("download", "yolo", status=2).stderr
    assert "coco" in run("download", "photos", "--first", 2, status=2).stderr


def test_with_no_network_it_says_which_file_to_put_where(run, cache):
    said = run("download", "ultraface", status=1).stderr
    assert catalogue.CATALOGUE["ultraface"].source.url in said
    assert f"put it at {cache}/downloads/version-RFB-320.onnx" in said


def test_a_model_is_fetched_imported_and_listed(run, publisher, monkeypatch, tmp_path):
    entry = catalogue.CATALOGUE["ultraface"]
    local = publisher.publish(
        "a.onnx", shared("models/ultraface/version-RFB-320.onnx").read_bytes()
    )
    source = replace(entry.source, url=local.url)
    monkeypatch.setitem(catalogue.CATALOGUE, "ultraface", replace(entry, source=source))
    assert run("download", "ultraface", "--out", "models").stdout == "models/ultraface\n"
    assert load_bundle(tmp_path / "models/ultraface").manifest.name == "ultraface"
    assert "* ultraface" in run("download").stdout


def test_the_demos_photos(run, publisher, monkeypatch, tmp_path):
    monkeypatch.setattr(datasets, "PORTRAITS", [publisher.publish("a.png", b"1")])
    monkeypatch.setattr(datasets, "OBJECTS", [publisher.publish("b.png", b"2")])
    run("download", "photos", "--out", ".")
    assert contents(tmp_path / "photos") == {"a.png": b"1", "b.png": b"2"}


def test_the_whole_of_coco_comes_as_one_archive(run, coco, publisher, cache, tmp_path):
    run("download", "coco")
    assert contents(cache / "coco/images") == coco
    assert publisher.asked == ["/truth.zip", "/val2017.zip"]
    assert not list(tmp_path.rglob("escaped"))


def test_the_first_photos_come_singly_ready_to_evaluate(run, coco, publisher, cache, tiny_server):
    said = run("download", "coco", "--first", 2).stderr
    assert contents(cache / "coco/images") == {name: coco[name] for name in NAMES[:2]}
    assert "/val2017.zip" not in publisher.asked
    truth = json.loads((cache / "coco/instances_val2017_first2.json").read_text())
    assert (len(truth["annotations"]), truth["licenses"]) == (1, ["kept"])

    advice = shlex.split(said.partition("Next: ssdserve ")[2])
    assert "on 2 photos" in run(*advice, "--server", tiny_server).stdout


@pytest.mark.parametrize("fault", ["cut", b"<html>Please log in", b"\xff\xd8\xff"])
def test_a_set_with_a_bad_photo_does_not_look_whole(run, coco, publisher, cache, fault):
    publisher.faults["/c.jpg"] = [fault]
    assert f"put it at {cache}/coco/images/c.jpg" in (
        run("download", "coco", "--first", 3, status=1).stderr
    )
    assert [path.name for path in (cache / "coco").iterdir()] == ["images"]
    assert sorted(contents(cache / "coco/images")) == NAMES[:2]

    publisher.asked.clear()
    run("download", "coco", "--first", 3)
    assert (contents(cache / "coco/images"), publisher.asked) == (coco, ["/c.jpg"])

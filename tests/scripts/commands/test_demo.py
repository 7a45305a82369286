"""`ssdserve demo`, with a local server for every publisher."""

import shutil
from dataclasses import replace

import psutil
import pytest
from matplotlib.cbook import get_sample_data

from ssdserve.models import catalogue
from ssdserve.scripts.data import datasets
from tests.scripts.commands.publisher import zipped
from tests.support.material import shared


@pytest.fixture(autouse=True)
def samples(publisher, monkeypatch):
    with get_sample_data("grace_hopper.jpg") as file:
        data = file.read()
    monkeypatch.setattr(datasets, "PORTRAITS", [publisher.publish("portrait.jpg", data)])
    monkeypatch.setattr(datasets, "OBJECTS", [publisher.publish("object.jpg", data)])


def names_in(folder):
    return sorted(path.name for path in folder.iterdir())


def test_from_an_empty_cache_to_pictures(run, publisher, monkeypatch, tmp_path):
    entry, folder = catalogue.CATALOGUE[catalogue.DEFAULT_MODEL], shared("models")
    files = {path.name: path.read_bytes() for path in (folder / catalogue.DEFAULT_MODEL).iterdir()}
    archive = publisher.publish("model.zip", zipped(files))
    source, labels = (replace(file, archive=archive) for file in (entry.source, entry.labels))
    entry = replace(entry, source=source, labels=labels)
    monkeypatch.setitem(catalogue.CATALOGUE, catalogue.DEFAULT_MODEL, entry)
    before = set(psutil.Process().children(recursive=True))

    said = run("demo", "--use-gpu", "no").stdout
    assert f"Model: {catalogue.DEFAULT_MODEL}\nDevice: cpu" in said
    found = [line.split()[0] for line in said.splitlines() if line.startswith("  ")]
    assert found == ["label", *["person", "tie"] * 2]
    assert names_in(tmp_path / "ssdserve-demo") == ["object.jpg", "portrait.jpg"]
    assert set(psutil.Process().children(recursive=True)) <= before


def test_without_the_publisher_it_says_so_and_finds_faces(run, tiny_model, tmp_path):
    shutil.copytree(tiny_model, catalogue.bundle_folder("blazeface"))
    said = run("demo", "--use-gpu", "no").stderr
    assert "Cannot reach https://storage.googleapis.com" in said
    assert "Using blazeface instead" in said
    assert names_in(tmp_path / "ssdserve-demo") == ["portrait.jpg"]


def test_own_photos_and_a_cached_model_need_no_network(run, tiny_model, photo, publisher, tmp_path):
    shutil.copytree(tiny_model, catalogue.bundle_folder(catalogue.DEFAULT_MODEL))
    photo("mine/a.png")
    said = run("demo", "mine", "absent.jpg", "--out", "out", "--use-gpu", "no", status=1).stdout
    assert "absent.jpg  FAILED, unreadable_file" in said
    assert (names_in(tmp_path / "out/mine"), publisher.asked) == (["a.jpg"], [])

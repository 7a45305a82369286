"""What a reload makes of the folders it finds."""

import shutil

import pytest

from ssdserve.models.bundle.repository import load_models, reload_models
from ssdserve.models.bundle.store import save_bundle
from tests.support.tiny_model import tiny_bundle


def put(folder, *names):
    for name in names:
        save_bundle(tiny_bundle(name), folder / name)


def state(models):
    return sorted(models.names), models.default_model, [each.model for each in models.failures]


@pytest.mark.parametrize("named", [None, "a"])
def test_the_default_outlasts_its_bundle(tmp_path, named):
    put(tmp_path, "a")
    models = load_models([tmp_path], named)
    put(tmp_path, "b")
    assert state(models := reload_models([tmp_path], models)) == (["a", "b"], "a", [])
    shutil.rmtree(tmp_path / "a")
    assert state(models := reload_models([tmp_path], models)) == (["a", "b"], "a", ["a"])
    put(tmp_path, "a")
    shutil.rmtree(tmp_path / "b")
    assert state(reload_models([tmp_path], models)) == (["a"], "a", [])


@pytest.mark.parametrize(("named", "after"), [(None, (["b"], "b", [])), ("a", (["a"], "a", ["a"]))])
def test_a_lone_bundle_is_exchanged_unless_its_name_was_given(tmp_path, named, after):
    put(tmp_path, "a")
    models = load_models([tmp_path / "a"], named)
    shutil.rmtree(tmp_path / "a")
    save_bundle(tiny_bundle("b"), tmp_path / "a")
    assert state(reload_models([tmp_path / "a"], models)) == after


def test_an_empty_folder_removes_no_model(tmp_path):
    sources = [tmp_path / "one", tmp_path / "two"]
    put(sources[0], "a", "b")
    put(sources[1], "c")
    models = load_models(sources, None)
    for file in (sources[0] / "b").iterdir():
        file.unlink()
    shutil.rmtree(sources[1] / "c")
    assert state(reload_models(sources, models)) == (["a", "b", "c"], None, ["b", "c"])

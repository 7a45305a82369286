"""What a reload makes of the folders it finds."""

import random
import shutil
from pathlib import Path

import pytest

from ssdserve import SetupError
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


def put_versions(folder, *numbers):
    for number in numbers:
        save_bundle(tiny_bundle(f"export-{number}", seed=int(number)), folder / str(number))


@pytest.mark.parametrize("given", ["models", "models/det", "models/det/", "models/det/2/.."])
def test_numbered_folders_are_versions_of_the_model_that_their_parent_names(tmp_path, given):
    put_versions(tmp_path / "models/det", 10, 2)
    (tmp_path / "models/det/config.pbtxt").write_text('name: "det"')
    (tmp_path / "models/det/11").mkdir()
    models = load_models([tmp_path / given], None)
    assert (models.names, models.default_model) == (["det@2", "det@10"], "det")
    assert models.bundles[0].digest == tiny_bundle("export-2", seed=2).version


def test_the_current_folder_and_a_link_name_a_model_too(tmp_path, monkeypatch):
    put_versions(tmp_path / "det", 1)
    (tmp_path / "people").symlink_to("det")
    monkeypatch.chdir(tmp_path / "det")
    assert load_models([Path(), tmp_path / "people"], None).names == ["det@1", "people@1"]


def test_a_plain_bundle_stays_as_it_is(tmp_path):
    put(tmp_path, "faces", "300")
    put_versions(tmp_path / "faces", 1)
    assert load_models([tmp_path], None).names == ["300", "faces"]
    assert load_models([tmp_path / "faces/1"], None).names == ["export-1"]


def test_a_bundle_staged_beside_the_versions_changes_nothing(tmp_path):
    put_versions(tmp_path / "det", 1, 2)
    models = load_models([tmp_path / "det"], None)
    put(tmp_path / "det", "staged")
    assert state(reload_models([tmp_path / "det"], models)) == (["det@1", "det@2"], "det", [])


def test_a_plain_bundle_becomes_a_version_and_serves_until_one_loads(tmp_path):
    put(tmp_path, "det", "other")
    models = load_models([tmp_path], None)
    shutil.rmtree(tmp_path / "det")
    put_versions(tmp_path / "det", 1)
    numbered = reload_models([tmp_path], models)
    assert state(numbered) == (["det@1", "other"], None, [])
    unchanged = ["det", "other"], None, ["det@1"]
    assert state(numbered.reverted("det@1", "no kernel", models)) == unchanged
    (tmp_path / "det/1/anchors.npy").write_text("")
    assert state(reload_models([tmp_path], models)) == unchanged


def test_a_default_version_outlasts_its_folder(tmp_path):
    put_versions(tmp_path / "det", 1, 2)
    models = load_models([tmp_path], "det@1")
    shutil.rmtree(tmp_path / "det/1")
    assert state(reload_models([tmp_path], models)) == (["det@1", "det@2"], "det@1", ["det@1"])
    with pytest.raises(SetupError, match="det@1 is not among det@2"):
        load_models([tmp_path], "det@1")


@pytest.mark.parametrize("rival", ["b/det/2", "b/det", "a/det/01"])
def test_two_folders_cannot_share_a_name_or_a_number(tmp_path, rival):
    put_versions(tmp_path / "a/det", 1)
    save_bundle(tiny_bundle("det"), tmp_path / rival)
    with pytest.raises(SetupError, match="both hold a model named 'det'"):
        load_models([tmp_path / "a", tmp_path / "b"], None)


def test_a_version_that_was_never_imported_is_named(tmp_path):
    (tmp_path / "det/2").mkdir(parents=True)
    (tmp_path / "det/2/model.onnx").touch()
    with pytest.raises(SetupError, match=r"no model bundle in .*`ssdserve import`"):
        load_models([tmp_path], None)
    put_versions(tmp_path / "det", 1)
    with pytest.raises(SetupError, match=r"det/2 is not a model bundle.*`ssdserve import`"):
        load_models([tmp_path], None)


@pytest.mark.parametrize("seed", range(3))
def test_versions_follow_their_folders_and_the_model_is_never_lost(tmp_path, seed):
    chance, folder = random.Random(seed), tmp_path / "models/det"
    put(tmp_path, "sound")
    put(folder.parent, "other")
    shutil.copytree(tmp_path / "sound", folder / "1")
    models, sound, broken, expected = load_models([folder.parent], None), {1}, set(), {1}
    for _ in range(25):
        for number in chance.sample(range(1, 5), 2):
            shutil.rmtree(folder / str(number), ignore_errors=True)
            sound.discard(number), broken.discard(number)
            if (fate := chance.choice([sound, broken, None])) is not None:
                shutil.copytree(tmp_path / "sound", folder / str(number))
                fate.add(number)
            if fate is broken:
                (folder / str(number) / "manifest.json").write_text("{")
        models = reload_models([folder.parent], models)
        expected = sound | (broken & expected) or expected
        assert sorted(models.names) == [*(f"det@{n}" for n in sorted(expected)), "other"]
        assert bool(models.failures) == bool(broken or not sound)

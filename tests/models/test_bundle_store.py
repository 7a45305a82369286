"""Saving a bundle loses nothing that the user has."""

import pytest

from ssdserve.errors import SetupError
from ssdserve.models.bundle.store import load_bundle, save_bundle
from tests.support.tiny_model import tiny_bundle


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def test_an_edited_bundle_is_replaced_only_by_force(tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    save_bundle(tiny_bundle(), tmp_path)
    manifest = tmp_path / "manifest.json"
    manifest.write_text(manifest.read_text().replace('"tiny"', '"doors"'))
    before = contents(tmp_path)
    with pytest.raises(SetupError, match=r"holds a different bundle.*--force"):
        save_bundle(tiny_bundle(), tmp_path)
    assert contents(tmp_path) == before
    save_bundle(tiny_bundle(), tmp_path, force=True)
    assert load_bundle(tmp_path).version == tiny_bundle().version
    assert contents(tmp_path).keys() == before.keys()


def test_the_same_bundle_is_left_as_it_was_formatted(tmp_path):
    save_bundle(tiny_bundle(), tmp_path)
    manifest = tmp_path / "manifest.json"
    manifest.write_text(manifest.read_text().replace("  ", "\t"))
    before = contents(tmp_path)
    save_bundle(tiny_bundle(), tmp_path)
    assert contents(tmp_path) == before


@pytest.mark.parametrize("name", ["manifest.json", "network.onnx", "anchors.npy"])
def test_another_programs_file_is_in_the_way(name, tmp_path):
    (tmp_path / name).write_bytes(b'{"format_version": 1}')
    with pytest.raises(SetupError, match=f"{name} is in the way"):
        save_bundle(tiny_bundle(), tmp_path)
    assert contents(tmp_path) == {name: b'{"format_version": 1}'}

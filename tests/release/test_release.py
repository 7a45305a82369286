"""What commits 0ca2c80 (0.1.0) and a1f7e53 (0.2.0) gave their users is still there."""

import json
from dataclasses import replace
from pathlib import Path

import msgspec
import pytest
import requests

from ssdserve.models.bundle.manifest import Manifest
from ssdserve.models.bundle.store import load_bundle
from ssdserve.scripts.local_server import local_server
from tests.release.surface import surface
from tests.support import image_files as files
from tests.support.material import ROOT

VERSION_1 = ROOT / "tests/models/importers/version_1"
VERSION = "83f22102fadec662"  # as 0.1.0 computes it


@pytest.mark.parametrize("release", ["0.1.0", "0.2.0"])
def test_no_name_signature_flag_or_field_has_gone_or_changed(release):
    released = json.loads(Path(__file__).with_name(f"{release}.json").read_text())
    now = surface()
    lost = {name: set(had) - set(now.get(name, ["gone"])) for name, had in released.items()}
    for client in ("Client", "AsyncClient"):  # its default now adapts, starting from that 4
        lost[f"{client}.stream"].discard("max_in_flight KEYWORD_ONLY  4")
    assert {name: parts for name, parts in lost.items() if parts or name not in now} == {}
    added = [part for name, had in released.items() for part in set(now[name]) - set(had)]
    assert [part for part in added if part.endswith(" required") and "VAR_" not in part] == []


def test_a_stored_bundle_keeps_its_version():
    assert load_bundle(VERSION_1).version == VERSION


def test_a_later_field_changes_the_version_only_where_it_is_set():
    later = msgspec.defstruct("Manifest", [("masks", bool, False)], bases=(Manifest,), frozen=True)
    bundle = load_bundle(VERSION_1)
    given = msgspec.structs.asdict(bundle.manifest)
    assert replace(bundle, manifest=later(**given)).version == VERSION
    assert replace(bundle, manifest=later(**given, masks=True)).version != VERSION


@pytest.fixture(scope="module")
def url(tiny_model):
    flags = "--model", tiny_model, "--use-gpu", "no", "--workers", 1, "--http-port", 0
    with local_server(*flags) as server:
        yield f"http://{server.http_address}"


@pytest.mark.parametrize(
    ("method", "path", "keys"),
    [
        ("POST", "/", "id model model_version results timing"),
        ("POST", "/v1/detect", "id model model_version results timing"),
        ("GET", "/v1/models", "models default_model device limits server_version load_failures"),
        ("POST", "/v1/vision/detection", "success predictions count duration"),
        ("POST", "/v1/vision/custom/tiny", "success predictions count duration"),
        ("POST", "/v1/vision/custom/list", "success models"),
        ("GET", "/v1/vision/custom/list", "success models"),
        ("GET", "/health/live", "live"),
        ("GET", "/health/ready", "ready"),
    ],
)
def test_a_route_still_answers(url, method, path, keys):
    form = {"image": files.saved(files.picture())} if method == "POST" else None
    reply = requests.request(method, url + path, files=form)
    assert reply.ok and set(keys.split()) <= reply.json().keys()

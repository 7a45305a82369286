"""What commits 0ca2c80 (0.1.0) and a1f7e53 (0.2.0) gave their users is still there."""

import base64
import json
from dataclasses import replace
from pathlib import Path

import msgspec
import pytest
import requests

from ssdserve import DetectError, Detector, ErrorCode
from ssdserve.models.bundle.manifest import Manifest
from ssdserve.models.bundle.store import load_bundle
from ssdserve.scripts.local_server import local_server
from tests.release.surface import surface
from tests.support import image_files as files
from tests.support.material import ROOT
from tests.support.tiny_model import tiny_bundle

VERSION_1 = ROOT / "tests/models/importers/version_1"
VERSION = "83f22102fadec662"  # as 0.1.0 computes it
OUTPUTS = {
    ("boxes", "FP32"),
    ("scores", "FP32"),
    ("classes", "INT32"),
    ("labels", "BYTES"),
    ("counts", "INT32"),
    ("errors", "BYTES"),
    ("sizes", "INT32"),
    ("regions", "BYTES"),
    ("partial", "BOOL"),
    ("keypoints", "FP32"),
    ("zones", "BYTES"),
}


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
        # Since 0.2.0:
        ("POST", "//v1/vision/detection", "success predictions count duration"),
        ("GET", "/openapi.json", "openapi paths"),
        ("GET", "/v2", "name version extensions"),
        ("GET", "/v2/health/live", "live"),
        ("GET", "/v2/health/ready", "ready"),
        *(
            ("GET", f"/v2/models/tiny{version}{end}", keys)
            for version in ("", "/versions/1", "/versions/{version}")
            for end, keys in (
                ("", "name versions platform inputs outputs"),
                ("/ready", "ready"),
                ("/config", "name platform max_batch_size input output"),
            )
        ),
    ],
)
def test_a_route_still_answers(url, method, path, keys):
    form = {"image": files.saved(files.picture())} if method == "POST" else None
    reply = requests.request(method, url + path.format(version=tiny_bundle().version), files=form)
    assert reply.ok and set(keys.split()) <= reply.json().keys()


@pytest.mark.parametrize("version", ["", "/versions/1"])
def test_open_inference_still_answers_with_its_tensors(url, version):
    data = [base64.b64encode(files.saved(files.picture())).decode()]
    tensor = {"name": "images", "shape": [1, 1], "datatype": "BYTES", "data": data}
    reply = requests.post(f"{url}/v2/models/tiny{version}/infer", json={"inputs": [tensor]}).json()
    assert (reply["model_name"], reply["model_version"]) == ("tiny", tiny_bundle().version)
    assert {(output["name"], output["datatype"]) for output in reply["outputs"]} >= OUTPUTS
    (listed,) = requests.post(f"{url}/v2/repository/index").json()
    assert (listed["name"], listed["state"]) == ("tiny", "READY")


def test_the_page_and_the_members_that_only_instances_have_are_still_there(url, tiny_model):
    assert requests.get(url).headers["Content-Type"].startswith("text/html")
    error = DetectError(ErrorCode.OVERLOADED, "busy")
    assert (error.code, error.message, error.retryable) == ("overloaded", "busy", True)
    with Detector(tiny_model, use_gpu="no") as detector:
        assert detector.gpu is None


def test_ray_serve_still_takes_its_arguments(tiny_model):
    pytest.importorskip("ray.serve")
    from ssdserve.server.ray_serve import application

    given = {"model": str(tiny_model), "default_model": "tiny", "use_gpu": "no", "engine": "auto"}
    assert application(given | {"replicas": 1, "allow_anonymous": True}) is not None

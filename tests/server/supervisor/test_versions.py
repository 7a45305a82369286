"""Numbered versions of a model: served side by side, rolled forward and rolled back."""

import shutil
from itertools import groupby

import numpy as np
import pytest
import tritonclient.grpc as triton
from tritonclient.utils import InferenceServerException

from ssdserve import Client, DetectError, Detector
from tests.server.rig import CPU, JPEG, refusal, running, wait_until
from tests.server.supervisor.test_reload import put, reload, traffic


@pytest.fixture(scope="module")
def rig(tmp_path_factory):
    models = (folder := tmp_path_factory.mktemp("versions")) / "models"
    digests = {str(n): put(models, f"export-{n}", seed=n, folder=f"det/{n}") for n in (2, 10)}
    put(models, "plain")
    with running(folder, "--model", models, "--default-model", "det", *CPU) as rig:
        rig.digests = digests
        yield rig


@pytest.mark.parametrize("kind", [Client, Detector])
def test_a_name_means_the_highest_version_and_a_number_a_particular_one(rig, kind):
    models = rig.folder / "models"
    with Client(rig.address) if kind is Client else Detector(models, use_gpu="no") as detector:
        old, new, bare = (detector.detect(JPEG, name)[0] for name in ("det@2", "det@10", "det"))
        assert [(r.model, r.model_version) for r in (old, bare)] == [("det", "2"), ("det", "10")]
        assert new.detections == bare.detections != old.detections
        info = detector.list_models()
        assert {m.version: m.digest for m in info.models if m.name == "det"} == rig.digests
        assert [model.reference for model in info.models] == ["det@2", "det@10", "plain"]
        assert info.model("det") == info.model("det@10") != info.model("det@2")
        plain = detector.detect(JPEG, "plain@1")[0]
        assert plain.model_version == info.model("plain").digest
        for name in ("det@1", "det@", "det@02", "plain@2", "@2"):
            with pytest.raises(DetectError, match="the server has det@2, det@10, plain"):
                detector.detect(JPEG, name)


def test_open_inference_names_a_version(rig):
    tensor = triton.InferInput("images", [1, 1], "BYTES")
    tensor.set_data_from_numpy(np.array([[JPEG]], object))
    with triton.InferenceServerClient(rig.address) as client:
        assert client.get_model_metadata("det").versions == ["2", "10"]
        assert client.get_model_metadata("det", "2").versions == ["2"]
        assert client.is_model_ready("det", "2") and not client.is_model_ready("det", "1")
        for asked, answered in (("", "10"), ("2", "2")):
            reply = client.infer("det", [tensor], model_version=asked).get_response()
            assert (reply.model_name, reply.model_version) == ("det", answered)
        with pytest.raises(InferenceServerException, match="det@2, det@10"):
            client.infer("det", [tensor], model_version="1")


def test_metrics_count_each_version(rig):
    rig.send(JPEG, JPEG, model="det@2").result()
    assert rig.metric("model_info", model="det") == 2
    wait_until(lambda: rig.metric("images_total", model="det", version="2") >= 2)
    labels = [s.labels for s in rig.samples() if s.name == "ssdserve_images_total"]
    assert sorted((each["model"], each["version"]) for each in labels) == [
        ("det", "10"),
        ("det", "2"),
        ("plain", ""),
    ]


def test_rolling_forward_and_back_fails_no_request(rig):
    models = rig.folder / "models"
    with traffic(rig, "") as latest, traffic(rig, "det@2") as pinned:
        put(models, "newest", seed=11, folder="det/11")
        assert reload(rig)[1] == {}
        wait_until(lambda: latest[-1][0] == "11")
        shutil.rmtree(models / "det/11")
        assert reload(rig)[1] == {}
        wait_until(lambda: latest[-1][0] == "10")
    before, during, after = (reply for reply, _ in groupby(latest))
    assert (before[0], during[0]) == ("10", "11") and before == after and before[1] != during[1]
    assert [reply[0] for reply in set(pinned)] == ["2"]
    assert refusal(rig.send(JPEG, model="det@11"))[:2] == ("NOT_FOUND", "unknown_model")
    assert rig.metric("model_info", model="det", version="11") == 0

"""The Open Inference Protocol's REST form, through NVIDIA's own client and by hand."""

import base64

import numpy as np
import pytest
import requests

from tests.server.protocols import scene
from tests.server.protocols.scene import picture
from tests.server.protocols.tensors import assert_same, padded

pytest.importorskip("geventhttpclient")
triton = pytest.importorskip("tritonclient.http")
Refusal = triton.InferenceServerException

FILES = picture(0), picture(1, (90, 200), orientation=6), picture(2, kind="PNG")
TEXT = base64.b64encode(FILES[0]).decode()


@pytest.fixture(scope="module")
def connection(two_models):
    with triton.InferenceServerClient(two_models.http_address) as connected:
        yield connected


def inputs(array, binary=True):
    tensor = triton.InferInput("images", array.shape, "BYTES" if array.dtype == object else "UINT8")
    return [tensor.set_data_from_numpy(array, binary)]


@pytest.mark.parametrize("algorithm", ["gzip", "deflate"])
def test_tritonclients_compression(connection, client, algorithm):
    both = {f"{way}_compression_algorithm": algorithm for way in ("request", "response")}
    answer = connection.infer("tiny", inputs(np.array(FILES, object)), **both)
    assert_same(answer, client.detect(FILES))


def test_the_model_ready_reply_has_the_models_name(url):
    for name, ready in ("tiny", True), ("absent", False):
        assert requests.get(f"{url}/v2/models/{name}/ready").json() == {
            "name": name,
            "ready": ready,
        }


def test_health_and_metadata(connection, client):
    (version,) = [model.version for model in client.list_models().models if model.name == "tiny"]
    assert connection.is_server_live() and connection.is_server_ready()
    assert "binary_tensor_data" in connection.get_server_metadata()["extensions"]
    assert all(connection.is_model_ready("tiny", each) for each in ("", "1", version))
    assert not connection.is_model_ready("tiny", "2") and not connection.is_model_ready("absent")
    assert connection.get_model_metadata("tiny", "1")["versions"] == [version]
    assert connection.get_model_config("tiny")["max_batch_size"] == scene.MOST_IMAGES
    assert {"name": "tiny", "version": version, "state": "READY"} in (
        connection.get_model_repository_index()
    )
    with pytest.raises(Refusal, match=r"404.*unknown_model.*the server has"):
        connection.get_model_metadata("absent")


@pytest.mark.parametrize(
    ("array", "binary"),
    [
        (np.array(FILES, object), True),
        (np.array([base64.b64encode(file) for file in FILES], object).reshape(3, 1), False),
        (padded(FILES), True),
        (padded(FILES), False),
    ],
    ids=["bytes", "base64", "uint8", "numbers"],
)
def test_each_form_of_input_and_of_output(connection, client, array, binary):
    expected = client.detect(FILES, scene.ODD_MODEL, zones={"half": scene.HALF})
    names = [output["name"] for output in connection.get_model_metadata("tiny")["outputs"]]
    for outputs in (
        None,
        [triton.InferRequestedOutput(name, False) for name in names],
        [triton.InferRequestedOutput(name, index % 2 == 0) for index, name in enumerate(names)],
    ):
        answer = connection.infer(
            scene.ODD_MODEL,
            inputs(array, binary),
            outputs=outputs,
            request_id="r-1",
            parameters={"zones": {"half": scene.HALF}},
        )
        assert_same(answer, expected)
        assert answer.get_response()["id"] == "r-1"


def test_an_empty_scene_and_a_bad_image(connection):
    files = np.array([FILES[0], b"text"], object)
    answer = connection.infer("tiny", inputs(files), parameters={"min_score": 1}, priority=1)
    assert answer.as_numpy("counts").tolist() == [0, -1]
    assert answer.as_numpy("boxes").shape == (2, 0, 4)
    with pytest.raises(Refusal, match=r"400.*not_an_image"):
        connection.infer("tiny", inputs(files[1:]))


def infer(url, tensor=(), headers=None, **fields):
    tensor = {"name": "images", "datatype": "BYTES", "shape": [1], "data": [TEXT]} | dict(tensor)
    body = {"inputs": [tensor], **fields}
    return requests.post(f"{url}/v2/models/tiny/infer", json=body, headers=headers)


@pytest.mark.parametrize("data", [[TEXT], [[TEXT]], [{"b64": TEXT}]], ids=range(3))
def test_plain_json_both_ways(url, client, data):
    (output,) = infer(url, {"data": data}, outputs=[{"name": "labels"}]).json()["outputs"]
    assert output["data"] == client.detect(FILES[0])[0].labels


@pytest.mark.parametrize(
    ("more", "words"),
    [
        ({"tensor": {"data": ["a.jpg"]}}, "not base64"),
        ({"tensor": {"data": [1]}}, "base64 for BYTES"),
        ({"tensor": {"data": [256], "datatype": "UINT8"}}, "numbers to 255"),
        ({"tensor": {"data": None}}, "binary_data_size"),
        ({"tensor": {"shape": [2]}}, "says 2 elements"),
        ({"tensor": {"shape": "1"}}, "$.inputs[0].shape"),
        ({"inputs": []}, "send one input"),
        ({"headers": {"Inference-Header-Content-Length": "99999999"}}, "the body has"),
        ({"outputs": [{"name": "boxes", "parameters": {"classification": 3}}]}, "classification"),
        ({"parameters": {"timeout": []}}, "timeout is"),
    ],
)
def test_bad_requests(url, more, words):
    reply = infer(url, **more)
    assert (reply.status_code, words in reply.json()["error"]) == (400, True)

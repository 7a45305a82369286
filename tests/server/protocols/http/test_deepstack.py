"""DeepStack's routes, through deepstack-python and as Frigate and Blue Iris call them."""

import http.client
import json
import math

import numpy as np
import pytest
import requests

from tests.server.protocols import scene
from tests.server.protocols.scene import picture

DETECTION = "/v1/vision/detection"


@pytest.fixture
def deepstack():
    return pytest.importorskip("deepstack.core")


def detector(deepstack, two_models, **more):
    host, port = two_models.http_address.split(":")
    return deepstack.DeepstackObject(host, int(port), timeout=60, **more)


def frigate(session, api_url, file, api_key=""):
    """Its request and its reading: the status is ignored, and the 21st row is an IndexError."""
    reply = session.post(api_url, data={"api_key": api_key}, files={"image": file}).json()
    rows = np.zeros((20, 5), np.float32)
    for index, found in enumerate(reply.get("predictions") or []):
        if found["confidence"] < 0.4:
            break
        rows[index] = [found[key] for key in ("confidence", "x_min", "y_min", "x_max", "y_max")]
    return rows[rows[:, 0] > 0]


def assert_same(predictions, result):
    assert [found["label"] for found in predictions] == result.labels != []
    for found, exact in zip(predictions, result.detections, strict=True):
        assert found["confidence"] == pytest.approx(exact.score, abs=1e-5)
        edges = [found[key] for key in ("x_min", "y_min", "x_max", "y_max")]
        assert all(type(edge) is int for edge in edges)
        assert edges == [*map(math.floor, exact.box[:2]), *map(math.ceil, exact.box[2:])]


@pytest.mark.parametrize("confidence", [0.45, 0.1])
def test_deepstack_python(deepstack, two_models, client, confidence):
    predictions = detector(deepstack, two_models, min_confidence=confidence).detect(picture())
    assert_same(predictions, client.detect(picture(), min_score=confidence)[0])
    assert confidence > 0.1 or len(predictions) > 20


def test_a_custom_model_with_voc_names(deepstack, two_models, client):
    custom = detector(deepstack, two_models, custom_model=scene.ODD_MODEL, min_confidence=0.05)
    assert {"sofa", "motorbike"} < {
        *client.detect(picture(), scene.ODD_MODEL, min_score=0.05)[0].labels
    }
    assert deepstack.get_objects(custom.detect(picture())) == [scene.MARKUP, "couch", "motorcycle"]
    with pytest.raises(deepstack.DeepstackException, match="404"):
        detector(deepstack, two_models, custom_model="absent").detect(picture())


def test_an_empty_scene_and_a_bad_image(deepstack, two_models):
    assert detector(deepstack, two_models, min_confidence=1).detect(picture()) == []
    with pytest.raises(deepstack.DeepstackException, match="400"):
        detector(deepstack, two_models).detect(b"text")


def test_the_api_key_is_the_token(deepstack, locked_server):
    assert detector(deepstack, locked_server, api_key=scene.TOKEN).detect(picture())
    for key in ("", "wrong"):
        with pytest.raises(deepstack.DeepstackException, match="401"):
            detector(deepstack, locked_server, api_key=key).detect(picture())


def test_a_key_after_the_image(locked_server):
    def status(file):
        parts = [("image", file), ("api_key", (None, scene.TOKEN))]
        url = f"http://{locked_server.http_address}{DETECTION}"
        return requests.post(url, files=parts).status_code

    assert status(picture()) == 200
    assert status(picture() + bytes(18 << 20)) == 401  # too much to hold for a stranger


@pytest.mark.parametrize(
    ("form", "options"),
    [
        (
            {"labels": "cat", "min_score": "0.1", "camera": "7"},
            {"labels": ["cat"], "min_score": 0.1},
        ),
        ({"min_score": "0.5", "min_confidence": "0.1"}, {"min_score": 0.5}),
        ({"min_score": "0.1", "min_confidence": "0.5", "labels": ""}, {"min_score": 0.5}),
    ],
)
def test_options_in_the_form(url, client, form, options):
    reply = requests.post(url + DETECTION, form | {"max_detections": 9}, files={"image": picture()})
    assert_same(
        reply.json()["predictions"], client.detect(picture(), **options, max_detections=9)[0]
    )


def test_a_base_url_that_ends_in_a_slash(url, client):
    reply = requests.post(f"{url}/{DETECTION}", files={"image": picture()})
    assert_same(reply.json()["predictions"], client.detect(picture(), min_score=0.4)[0])
    assert requests.post(f"{url}/{DETECTION}").json()["success"] is False


def test_zones(url):
    zones = {"zones": json.dumps({"all": scene.WHOLE})}
    reply = requests.post(url + DETECTION, zones, files={"image": picture()})
    assert reply.json()["predictions"][0]["zones"] == ["all"]


def test_frigate_gets_the_best_20_of_a_crowd(url, client):
    (crowd,) = client.detect(picture(), min_score=0.4, tiles=(4, 4))
    assert len(crowd.detections) > 20
    with requests.Session() as session:
        rows = frigate(session, f"{url}{DETECTION}?tiles=4x4", picture())
    np.testing.assert_allclose(rows[:, 0], crowd.scores[:20], atol=1e-5)
    np.testing.assert_allclose(rows[:, 1:], crowd.boxes[:20], atol=1)


def test_frigate_can_read_every_failure(url, locked_server):
    with requests.Session() as session:
        for api_url, file in [
            (url + DETECTION, b"text"),
            (url + "/v1/vision/detect", picture()),
            (url + "/wrong", picture()),
            (url + DETECTION, bytes(3 * scene.MOST_BYTES)),
            (f"http://{locked_server.http_address}{DETECTION}", picture()),
        ]:
            assert len(frigate(session, api_url, file)) == 0
        assert len(frigate(session, url + DETECTION, picture())) > 0


def test_one_connection_serves_a_dotnet_client_through_errors(two_models, client):
    """.NET quotes the boundary and not the names."""
    head = b"--a-b\r\nContent-Disposition: form-data; name=image; filename=a; filename*=utf-8''a"
    tail = b"\r\n--a-b\r\nContent-Disposition: form-data; name=camera\r\n\r\n7\r\n--a-b--\r\n"
    headers = {"Content-Type": 'multipart/form-data; boundary="a-b"'}
    connection = http.client.HTTPConnection(two_models.http_address)
    replies, sockets = [], set()
    for file in (picture(), b"text", picture()):
        connection.request("POST", DETECTION, head + b"\r\n\r\n" + file + tail, headers)
        replies.append(json.load(connection.getresponse()))
        sockets.add(connection.sock.getsockname())
    connection.close()
    assert len(sockets) == 1
    assert [reply["success"] for reply in replies] == [True, False, True]
    assert_same(replies[2]["predictions"], client.detect(picture(), min_score=0.4)[0])
    assert replies[2]["count"] == len(replies[2]["predictions"])


@pytest.mark.parametrize(
    ("images", "confidence", "words"),
    [(0, "", "no image"), (2, "", "one image"), (1, "x", "min_confidence"), (1, "40", "0 to 1")],
)
def test_bad_requests(url, images, confidence, words):
    parts = [("min_confidence", (None, confidence)), *[("image", picture())] * images]
    reply = requests.post(url + DETECTION, files=parts)
    assert reply.status_code == 400
    assert reply.json().keys() == {"success", "error", "duration"}
    assert reply.json()["success"] is False and words in reply.json()["error"]


@pytest.mark.parametrize("method", ["GET", "POST"])
def test_the_list_of_models(url, method):
    reply = requests.request(method, f"{url}/v1/vision/custom/list")
    assert reply.json() == {"success": True, "models": ["tiny", scene.ODD_MODEL]}

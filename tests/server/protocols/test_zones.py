"""`zones` and `ignore` on every protocol, against OpenCV's point-in-polygon test."""

import json
import re

import numpy as np
import pytest
import requests

from ssdserve import DetectError, Image, Options, Zone
from tests.server.protocols.scene import picture

cv2 = pytest.importorskip("cv2")

ZONES = {
    "arrow": [(0.1, 0.1), (0.9, 0.5), (0.1, 1), (0.45, 0.5)],
    'Tür, "Süd"': [(0.3, 0.2), (1, 0.2), (1, 1), (0.3, 1)],
}
IGNORE = [[(0, 0), (1, 0), (1, 0.45), (0, 0.62)], [(0.7, 0.6), (1, 0.6), (1, 1)]]
EVERYTHING = {"min_score": 0.05, "max_detections": 1000}


def holds(polygon, found, result):
    x1, _, x2, y2 = found.box
    foot = (x1 + x2) / 2 / result.width, y2 / result.height
    return cv2.pointPolygonTest(np.float32(polygon), np.clip(foot, 1e-5, 1 - 1e-5), False) > 0


def expected(plain, zones, ignore, most):
    """From an answer without those options: each score that is left, and its zones."""
    return [
        (
            pytest.approx(found.score, abs=1e-5),
            [name for name, polygon in zones.items() if holds(polygon, found, plain)],
        )
        for found in plain.detections
        if not any(holds(polygon, found, plain) for polygon in ignore)
    ][:most]


def listed(result):
    return [(found.score, list(found.zones)) for found in result.detections]


def as_text(options):
    return {name: json.dumps(value) for name, value in options.items()}


def by_grpc(server, client, file, options):
    return listed(client.detect(file, **options)[0])


def by_stream(server, client, file, options):
    (result,) = client.stream([Image(file, options=Options(**options))])
    return listed(result)


def by_http(server, client, file, options):
    url = f"http://{server.http_address}/v1/detect"
    (result,) = requests.post(url, as_text(options), files={"image": file}).json()["results"]
    return [(found["score"], found.get("zones", [])) for found in result["detections"]]


def by_deepstack(server, client, file, options):
    url = f"http://{server.http_address}/v1/vision/detection"
    reply = requests.post(url, params=as_text(options), files={"image": file}).json()
    return [(found["confidence"], found.get("zones", [])) for found in reply["predictions"]]


def by_triton_grpc(server, client, file, options):
    return by_triton(pytest.importorskip("tritonclient.grpc"), server.address, file, options)


def by_triton_rest(server, client, file, options):
    pytest.importorskip("geventhttpclient")
    return by_triton(pytest.importorskip("tritonclient.http"), server.http_address, file, options)


def by_triton(triton, address, file, options):
    tensor = triton.InferInput("images", [1], "BYTES").set_data_from_numpy(np.array([file], object))
    with triton.InferenceServerClient(address) as connection:
        answer = connection.infer("tiny", [tensor], parameters=as_text(options))
    rows = zip(answer.as_numpy("scores")[0], answer.as_numpy("zones")[0], strict=True)
    return [(score, json.loads(zones or "[]")) for score, zones in rows]


@pytest.mark.parametrize(
    "ask", [by_grpc, by_stream, by_http, by_deepstack, by_triton_grpc, by_triton_rest]
)
def test_every_protocol_lists_zones_and_ignores_before_it_counts(two_models, client, ask):
    file = picture(orientation=6)  # polygons are in the upright image
    (plain,) = client.detect(file, **EVERYTHING)
    wanted = expected(plain, ZONES, IGNORE, 15)
    assert len(wanted) == 15 and {len(zones) for _, zones in wanted} == {0, 1, 2}
    assert wanted != expected(plain, ZONES, [], 15)
    options = {"min_score": 0.05, "max_detections": 15, "zones": ZONES, "ignore": IGNORE}
    assert ask(two_models, client, file, options) == wanted


@pytest.mark.parametrize("seed", range(12))
def test_any_polygons_with_any_view(client, seed):
    """Their edges may cross. Each image of one request has its own."""
    random = np.random.default_rng(seed)

    def polygons(count):
        return [random.random((random.integers(3, 12), 2)).tolist() for _ in range(count)]

    views = [{}, {"tiles": (2, 2)}, {"flip_vertical": True}, {"regions": {"r": (0.2, 0, 1, 0.8)}}]
    common, file = EVERYTHING | views[seed % 4], picture(seed)
    cases = [
        (dict(zip("abc", polygons(zones), strict=False)), polygons(ignored), most)
        for zones, ignored, most in [(3, 2, 7), (0, 1, 1000), (0, 0, 5), (1, 0, 20)]
    ]
    images = [
        Image(file, options=Options(zones=z, ignore=i, max_detections=n)) for z, i, n in cases
    ]
    plain, *results = client.detect([file, *images], **common)
    assert len(plain.detections) > 20
    assert list(map(listed, results)) == [expected(plain, *case) for case in cases]


def test_the_models_own_limit_also_counts_only_what_is_not_ignored(client):
    most = client.list_models().models[-1].defaults.max_detections
    options = {"min_score": 0, "iou_threshold": 1, "ignore": IGNORE[1:]}
    assert len(client.detect(picture(), **options)[0].detections) == most


def test_a_box_cut_by_the_frame_stands_in_a_polygon_that_reaches_the_edge(client):
    whole = [0, 0, 1, 0, 1, 1, 0, 1]
    (result,) = client.detect(picture(), zones={"all": whole}, **EVERYTHING)
    assert result.boxes[:, 3].max() == result.height
    assert {found.zones for found in result.detections} == {("all",)}
    (result,) = client.detect(picture(), zones={"all": whole}, ignore=[whole], **EVERYTHING)
    assert result.detections == []


def test_polygons_that_share_a_name_make_one_zone(client):
    (apart,) = client.detect(picture(), zones=ZONES, **EVERYTHING)
    (one,) = client.detect(picture(), zones=[Zone("z", p) for p in ZONES.values()], **EVERYTHING)
    assert [d.zones for d in one.detections] == [("z",) * bool(d.zones) for d in apart.detections]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"zones": {"door": [0, 0, 640, 0, 0, 480]}}, "x in zone 'door' is 640"),
        ({"zones": {"door": [0, 0, 1, 1]}}, "zone 'door' has 2 corners"),
        ({"zones": {"door": [0, 0, 1, 0, 1]}}, "zones is .* it must be"),
        ({"zones": {"": [0, 0, 1, 0, 1, 1]}}, "a zone needs a name"),
        ({"ignore": [[0, 0, 1, 0, 1, float("nan")]]}, "y in a polygon to ignore is nan"),
        ({"ignore": [[0, 0, 1, 0, 1, 1]] * 33}, "the limit is 32"),
    ],
)
def test_a_bad_polygon_names_the_cause(client, url, options, message):
    with pytest.raises(DetectError, match=message):
        client.detect(picture(), **options)
    reply = requests.post(f"{url}/v1/detect", as_text(options), files={"image": picture()})
    assert reply.status_code == 400
    assert re.search(message, reply.json()["error"]["message"])

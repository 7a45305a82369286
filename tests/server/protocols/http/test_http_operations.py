"""HTTP under the same tokens, TLS, overload, metrics and drain as gRPC."""

import http.client
import json
import select
import socket
import ssl
from contextlib import ExitStack, closing

import pytest
import requests

from ssdserve import Security
from ssdserve.proto.detector_pb2_grpc import DetectorStub
from ssdserve.scripts.local_server import local_server
from tests.server.protocols import scene
from tests.server.protocols.scene import picture, self_signed
from tests.server.rig import children, refusal, request

BEARER = {"Authorization": f"Bearer {scene.TOKEN}"}


def begin(two_models, length, headers=(), path="/v1/detect"):
    """A connection on which a request's headers have been sent, and none of its body."""
    connection = http.client.HTTPConnection(two_models.http_address, timeout=60)
    connection.request("POST", path, headers={"Content-Length": length, **dict(headers)})
    return closing(connection)


def answer(connection):
    reply = connection.getresponse()
    return reply.status, json.load(reply)


def test_a_token_guards_all_but_the_page_and_health(locked_server):
    url = f"http://{locked_server.http_address}"
    for path in ("/", "/page.js", "/health/live", "/health/ready"):
        assert requests.get(url + path).ok
    for method, path in [
        ("GET", "/v1/models"),
        ("POST", "/"),
        ("POST", "/v1/detect"),
        ("POST", "/v1/vision/detection"),
        ("POST", "/v1/vision/custom/tiny"),
        ("GET", "/v1/vision/custom/list"),
    ]:
        body = {"files": {"image": picture()}} if method == "POST" else {}
        for headers in ({}, {"Authorization": "Bearer wrong"}):
            reply = requests.request(method, url + path, headers=headers, **body)
            assert (reply.status_code, reply.headers["WWW-Authenticate"]) == (401, "Bearer")
        assert requests.request(method, url + path, headers=BEARER, **body).ok


@pytest.mark.parametrize(("headers", "length", "status"), [({}, 10, 401), (BEARER, 1 << 40, 413)])
def test_refusal_comes_before_the_body(locked_server, headers, length, status):
    with begin(locked_server, length, headers) as connection:
        assert answer(connection)[0] == status
    with begin(locked_server, length, {**headers, "Expect": "100-continue"}) as connection:
        head = connection.sock.recv(4096)
    assert head.startswith(b"HTTP/1.1 %d" % status) and b"Connection: close" in head


def test_slow_uploads_give_way_when_their_memory_is_full(locked_server):
    def detect():
        return requests.post(f"http://{locked_server.http_address}", picture(), headers=BEARER)

    with ExitStack() as stack:
        slow = [stack.enter_context(begin(locked_server, 1 << 22, BEARER)) for _ in range(4)]
        for connection in slow:
            connection.send(bytes(scene.QUEUE_BYTES // 4))
        sockets = [connection.sock for connection in slow]
        ended, *_ = scene.wait_for(lambda: detect().ok and select.select(sockets, [], [], 0)[0])
        reply = next(connection for connection in slow if connection.sock is ended).getresponse()
        assert (reply.status, reply.headers["Retry-After"]) == (503, "1")
        assert json.load(reply)["error"]["code"] == "overloaded"
        assert all(detect().ok for _ in range(3))


@pytest.mark.parametrize("filled_by", ["http", "grpc"])
def test_both_protocols_share_one_queue_and_a_hang_up_leaves_it(locked_server, filled_by):
    def measured(name, **labels):
        return scene.metric(locked_server, f"ssdserve_{name}", **labels)

    def counts():
        return [measured("requests_total", code=code) for code in ("overloaded", "cancelled")]

    def by_grpc(file):
        return DetectorStub(channel).Detect.future(request(file), metadata=security.metadata)

    security, file = Security(token=scene.TOKEN), picture() + bytes(scene.QUEUE_BYTES)
    (worker,) = children(locked_server.pid, "worker")
    marks = measured("requests_total", code="unknown_model")  # with it, all before it is counted
    requests.post(f"http://{locked_server.http_address}?model=x", picture(), headers=BEARER)
    scene.wait_for(lambda: measured("requests_total", code="unknown_model") > marks)
    refused, cancelled = counts()
    with security.channel(locked_server.address) as channel, ExitStack() as stack:
        worker.suspend()
        stack.callback(worker.resume)
        with ExitStack() as caller:
            if filled_by == "http":
                caller.enter_context(begin(locked_server, len(file), BEARER)).send(file)
            else:
                caller.callback(by_grpc(file).cancel)
            scene.wait_for(lambda: measured("queued_images") == 1)
            with begin(locked_server, 10, BEARER) as unsent:
                assert answer(unsent)[1]["error"]["code"] == "overloaded"
            assert refusal(by_grpc(picture()))[1] == "overloaded"
        scene.wait_for(lambda: counts()[1] > cancelled and counts()[0] >= refused + 2)
        assert counts()[0] == refused + 2
    url = f"http://{locked_server.http_address}"
    scene.wait_for(lambda: requests.post(url, picture(), headers=BEARER).ok)


def test_strangers_cannot_crowd_out_a_token_holder(locked_server):
    def status(headers):
        url = f"http://{locked_server.http_address}{path}"
        return requests.post(url, files={"image": picture()}, headers=headers).status_code

    path, form = "/v1/vision/detection", {"Content-Type": "multipart/form-data; boundary=x"}
    with begin(locked_server, 2 * scene.QUEUE_BYTES, form, path) as slow:
        slow.send(bytes(scene.QUEUE_BYTES))
        assert [status(BEARER) for _ in range(5)] == [200] * 5
    assert status({}) == 401


def test_requests_and_refusals_are_counted(two_models, url):
    def counts():
        codes = "ok", "invalid_argument", "too_large"
        return [scene.metric(two_models, "ssdserve_requests_total", code=code) for code in codes]

    before = counts()
    with requests.Session() as session:
        for _ in range(20):
            session.post(url, picture())
            session.post(f"{url}/v1/vision/detection")
            session.post(url, files=[("image", b"")] * (scene.MOST_IMAGES + 1))
    scene.wait_for(lambda: all(now >= was + 20 for now, was in zip(counts(), before, strict=True)))


def test_a_drain_finishes_an_upload_under_way(http_packages, tiny_model, tmp_path):
    flags = "--model", tiny_model, "--use-gpu", "no", "--workers", "1", "--http-port", "0"
    file = picture()
    with (tmp_path / "log").open("wb") as log, local_server(*flags, log=log) as two_models:
        host, port = two_models.http_address.split(":")
        with socket.create_connection((host, port)) as stray:
            stray.sendall(b"GET / HTTP/1.1\r\nno header\r\n\r\n")
            assert b" 400 " in stray.recv(4096)
        with begin(two_models, len(file)) as quitter:
            quitter.send(file[:100])

        def listening():
            with socket.socket() as probe:
                return probe.connect_ex((host, int(port))) == 0

        idle = http.client.HTTPConnection(two_models.http_address, timeout=60)
        idle.request("GET", "/health/ready")
        assert answer(idle) == (200, {"ready": True})
        with begin(two_models, len(file), {"Expect": "100-continue"}) as slow, closing(idle):
            assert slow.sock.recv(4096).startswith(b"HTTP/1.1 100")  # so it has been accepted
            two_models.process.terminate()
            scene.wait_for(lambda: not listening())
            idle.request("GET", "/health/ready")
            assert answer(idle)[0] == 503
            slow.send(file)
            status, body = answer(slow)
        assert status == 200 and body["results"][0]["detections"]
        assert two_models.process.wait(60) == 0
    assert (tmp_path / "log").read_text() == ""  # callers' faults are not the server's errors


def test_mutual_tls(http_packages, tiny_model, tmp_path):
    cert, key = self_signed(tmp_path)
    with local_server(
        *("--model", tiny_model, "--use-gpu", "no", "--workers", "1", "--http-port", "0"),
        *("--tls-cert", cert, "--tls-key", key, "--tls-client-ca", cert),
    ) as two_models:
        secure = f"https://{two_models.http_address}"
        reply = requests.post(secure, picture(), verify=cert, cert=(cert, key))
        assert reply.json()["results"][0]["detections"]
        for url in (secure, f"http://{two_models.http_address}"):
            with pytest.raises((requests.ConnectionError, ssl.SSLError)):
                requests.post(url, picture(), verify=cert)

"""Callers that say too little, on every port, and web pages of other sites."""

import http.client
import resource
import select
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, suppress

import grpc
import psutil
import pytest
import requests
from grpc_health.v1 import health_pb2, health_pb2_grpc

from ssdserve import Client, DetectError
from ssdserve.scripts.local_server import _wait_until_ready
from ssdserve.server.system.origins import foreign_caller
from tests.server.protocols import scene
from tests.server.protocols.scene import picture
from tests.server.rig import CPU, PATIENCE, wait_until

DESCRIPTORS, CROWD = 1024, 1100


@pytest.fixture(scope="module")
def impatient(tiny_model):
    command = [sys.executable, "-P", "-m", "ssdserve", "serve", "--model", tiny_model]
    command += [*map(str, CPU), "--frontends=1", "--port=0", "--http-port=0", "--metrics-port=0"]
    command += ["--read-timeout=1", "--allow-host=https://Proxy.example:8443"]
    limited = ["sh", "-c", f'ulimit -n {DESCRIPTORS} && exec "$@"', "sh", *command]
    with subprocess.Popen(limited, stdout=subprocess.PIPE, text=True) as process:
        try:
            yield _wait_until_ready(process)
        finally:
            process.terminate()


def connect(address):
    host, port = address.split(":")
    return socket.create_connection((host, port), timeout=PATIENCE)


def wait_for_hang_up(connection):
    with suppress(ConnectionError):
        while connection.recv(4096):
            pass


def eventually(ask):
    """On a busy machine a good caller may be as slow as those that the server hangs up on."""

    def attempt():
        with suppress(OSError, DetectError, http.client.HTTPException):
            return [ask()]

    return wait_until(attempt)[0]


def post(url, **more):
    def ask():
        reply = requests.post(url, files={"image": picture()}, **more)
        if reply.status_code == 504:
            raise TimeoutError
        return reply

    return eventually(ask)


def rested(address):
    """A connection that has had one reply."""
    connection = http.client.HTTPConnection(address)
    connection.request("GET", "/health/live")
    connection.getresponse().read()
    return closing(connection)


def is_alive(address):
    with grpc.insecure_channel(address, [("grpc.use_local_subchannel_pool", 1)]) as channel:
        ask = health_pb2.HealthCheckRequest(service="liveness")
        return (
            health_pb2_grpc.HealthStub(channel).Check.future(ask, timeout=PATIENCE).exception()
            is None
        )


@pytest.mark.parametrize("port", ["address", "http_address", "metrics_address"])
def test_more_silent_connections_than_descriptors(impatient, port):
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, 2 * CROWD), hard))
    processes = [supervisor := psutil.Process(impatient.pid), *supervisor.children()]
    with Client(impatient.address, retry_seconds=0, connections=1) as client, ExitStack() as stack:
        eventually(client.list_models)
        for process in processes:  # so that they all arrive before the first one's deadline
            process.suspend()
        try:
            crowd = [stack.enter_context(connect(getattr(impatient, port))) for _ in range(CROWD)]
        finally:
            for process in processes:
                process.resume()
        for _ in range(5):
            assert post(f"http://{impatient.http_address}").ok
            assert client.detect(picture())[0].detections
            assert eventually(lambda: scene.metric(impatient, "ssdserve_workers")) == 1
            assert port == "address" or wait_until(lambda: is_alive(impatient.address))
            assert max(process.num_fds() for process in processes) < DESCRIPTORS / 2
        for connection in crowd:
            wait_for_hang_up(connection)
        wait_until(lambda: is_alive(impatient.address))


def trickle(connection, start):
    """Gives what the server says as it ends the request."""
    with suppress(ConnectionError):
        connection.sendall(b"POST / HTTP/1.1\r\nHost: localhost\r\n" + start)
        give_up = time.monotonic() + PATIENCE
        while not select.select([connection], [], [], 0.2)[0]:
            assert time.monotonic() < give_up
            connection.send(b"x")
        return connection.recv(4096)
    return b""


def test_trickling_headers_and_bodies_are_ended(impatient):
    def slow_body():
        with connect(impatient.http_address) as connection:
            return trickle(connection, b"Content-Length: 99999\r\n\r\n")

    with ExitStack() as stack:
        kept, used = (
            stack.enter_context(eventually(lambda: rested(impatient.http_address)))
            for _ in range(2)
        )
        threads = stack.enter_context(ThreadPoolExecutor())
        addresses = impatient.http_address, impatient.metrics_address
        connections = [used.sock, *map(stack.enter_context, map(connect, addresses))]
        headers = threads.map(trickle, connections, [b"X: "] * 3)
        assert wait_until(slow_body).startswith(b"HTTP/1.1 504")
        assert not any(b" 200 " in reply for reply in headers)
        kept.request("GET", "/health/live")  # resting between requests is no fault
        assert kept.getresponse().status == 200


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"Host": "localhost:9", "Origin": "http://localhost:9"}, 200),
        ({"Host": "[::1]:9"}, 200),
        ({"Host": "proxy.example", "Origin": "https://proxy.example"}, 200),
        ({"Origin": "https://proxy.example"}, 200),
        ({"Host": "site.example:9", "Origin": "http://site.example:9"}, 403),
        ({"Host": "localhost.site.example"}, 403),
        ({"Host": "127.0.0.1.site.example"}, 403),
        ({"Host": "["}, 403),
        ({"Origin": "https://site.example"}, 403),
        ({"Origin": "http://localhost:9"}, 403),
        ({"Origin": "null"}, 403),
    ],
)
def test_other_sites_cannot_use_a_server_without_a_token(impatient, headers, status):
    for path in ("/v1/detect", "/v1/vision/detection"):
        url = f"http://{impatient.http_address}{path}"
        reply = post(url, headers=headers)
        assert (reply.status_code, "--allow-host" in reply.text) == (status, status == 403)
    if "Host" in headers:
        url = f"http://{impatient.metrics_address}/metrics"
        assert eventually(lambda: requests.get(url, headers=headers)).status_code == status


def test_a_token_serves_under_any_name(locked_server):
    headers = {"Host": "a.example", "Origin": "https://b.example"}
    headers["Authorization"] = f"Bearer {scene.TOKEN}"
    assert requests.post(f"http://{locked_server.http_address}", picture(), headers=headers).ok


def test_beyond_loopback_any_name_passes_but_no_foreign_page():
    assert foreign_caller("nas:8080", "http://nas:8080", "0.0.0.0", ()) is None
    assert "Origin" in foreign_caller("nas:8080", "http://site.example", "0.0.0.0", ())

"""Behind a real nginx with its default limit of 1 MB a request."""

import shutil
import socket
import subprocess
import time

import pytest

from tests.client.scripted_server import ScriptedServer

NGINX = shutil.which("nginx") or shutil.which("nginx", path="/usr/sbin")
pytestmark = pytest.mark.skipif(not NGINX, reason="needs nginx")

CONFIGURATION = """
daemon off; master_process off; pid nginx.pid; error_log stderr;
events {}
http {
    access_log off;
    client_body_temp_path .; proxy_temp_path .; fastcgi_temp_path .; uwsgi_temp_path .;
    scgi_temp_path .;
    server { listen 127.0.0.1:%d http2; location / { grpc_pass grpc://%s; } }
}
"""
SIZES = range(160_000, 160_040)


@pytest.fixture(scope="module")
def address(tmp_path_factory):
    folder, server = tmp_path_factory.mktemp("nginx"), ScriptedServer()
    with socket.create_server(("127.0.0.1", 0)) as spare:
        port = spare.getsockname()[1]
    (folder / "nginx.conf").write_text(CONFIGURATION % (port, server.address))
    with subprocess.Popen([NGINX, "-p", folder, "-c", "nginx.conf", "-e", "stderr"]) as nginx:
        try:
            while not (folder / "nginx.pid").exists():
                assert nginx.poll() is None
                time.sleep(0.02)
            yield f"127.0.0.1:{port}"
        finally:
            nginx.terminate()
            server.stop()


@pytest.mark.parametrize("count", [12, 40])
def test_requests_are_split_until_they_pass(address, connect, count):
    results = connect(address, retry_seconds=0).detect(map(bytes, SIZES[:count]))
    assert [result.width for result in results] == list(SIZES[:count])


@pytest.mark.parametrize("method", ["detect", "stream"])
def test_a_photo_that_cannot_pass_fails_alone(address, connect, method):
    first, large, last = getattr(connect(address), method)([b"1", bytes(3 << 20), b"333"])
    assert (first.width, large.error.code, last.width) == (1, "too_large", 3)
    assert "client_max_body_size" in large.error.message


def test_a_stream_may_carry_far_more_than_the_limit(address, connect):
    results = connect(address, retry_seconds=0).stream(map(bytes, [*SIZES] * 3))
    assert [result.width for result in results] == [*SIZES] * 3

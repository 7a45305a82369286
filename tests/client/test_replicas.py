"""Balancing over three real servers. Each has its own weights, so a result says who answered."""

import io
import os
import sys
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress

import PIL.Image
import psutil
import pytest

from ssdserve import Client
from ssdserve.client import connection
from ssdserve.models.bundle.store import save_bundle
from ssdserve.scripts.local_server import local_server
from tests.client.name_server import NameServer
from tests.support.tiny_model import tiny_bundle

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs 127.0.0.2 and 127.0.0.3")

HOSTS = ["127.0.0.1", "127.0.0.2", "127.0.0.3"]
WIDTHS = range(8, 128)


def jpeg(width):
    file = io.BytesIO()
    PIL.Image.new("RGB", (width, 8)).save(file, "JPEG")
    return file.getvalue()


IMAGES = [jpeg(width) for width in WIDTHS]


class Replicas:
    def __init__(self, folder, stack):
        self.folder, self.stack, self.port, self.servers = folder, stack, 0, {}
        for seed, host in enumerate(HOSTS):
            save_bundle(tiny_bundle(seed=seed), folder / host)

    def revive(self):
        for host in HOSTS:
            if host not in self.servers:
                flags = f"--host {host} --port {self.port} --use-gpu no --workers 1 --frontends 1"
                flags += " --max-request-images 2 --max-connection-age 2"
                server = local_server("--model", self.folder / host, *flags.split())
                self.servers[host] = self.stack.enter_context(server)
                self.port = self.servers[host].address.rpartition(":")[2]

    def version(self, host):
        with Client(self.servers[host].address) as client:
            return client.list_models().models[0].version

    @property
    def addresses(self):
        return [f"{host}:{self.port}" for host in HOSTS]

    def processes(self, host):
        parent = psutil.Process(self.servers[host].pid)
        return [*parent.children(recursive=True), parent]


@pytest.fixture(scope="module")
def fleet(tmp_path_factory):
    with ExitStack() as stack:
        yield Replicas(tmp_path_factory.mktemp("replicas"), stack)


@pytest.fixture
def replicas(fleet, monkeypatch):
    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)
    fleet.revive()
    return fleet


def answerers(results):
    """Also asserts that every image has its own answer."""
    assert [(result.error, result.width) for result in results] == [(None, w) for w in WIDTHS]
    return Counter(result.model_version for result in results)


@pytest.mark.parametrize("spelling", ["list", "name"])
def test_three_share_the_load(replicas, connect, spelling):
    with NameServer(HOSTS) as names:
        client = connect(replicas.addresses if spelling == "list" else names.target(replicas.port))
        shares = Counter()
        # Until it has connected to all, a name's first replica gets more.
        while len(shares) < 3 or min(shares.values()) < len(IMAGES) / 10:
            shares = answerers(client.detect(IMAGES))
    assert len(shares) == 3


def test_a_replica_that_joins_the_name_gets_work(replicas):
    with NameServer(HOSTS[:2]) as names, Client(names.target(replicas.port)) as client:
        assert len(answerers(client.detect(IMAGES))) <= 2
        names.hosts = HOSTS
        while len(answerers(client.detect(IMAGES))) < 3:
            pass  # until a connection is too old, and the name is looked up again


def test_one_that_falls_silent_loses_no_request(replicas, monkeypatch):
    """As when its machine loses power, and no connection is closed."""
    for name in ("keepalive_time_ms", "keepalive_timeout_ms", "http2.ping_timeout_ms"):
        assert f"grpc.{name}" in connection._CHANNEL_OPTIONS
        monkeypatch.setitem(connection._CHANNEL_OPTIONS, f"grpc.{name}", 1500)
    with Client(replicas.addresses) as client, ExitStack() as thaw:
        client.detect(IMAGES)
        silent = replicas.version(HOSTS[0])
        for process in replicas.processes(HOSTS[0]):
            process.suspend()
            thaw.callback(process.resume)
        assert silent not in answerers(client.detect(IMAGES))


def test_killing_one_loses_no_request(replicas):
    with NameServer(HOSTS) as names, ExitStack() as stack, ThreadPoolExecutor(4) as threads:
        targets = (replicas.addresses, names.target(replicas.port))
        clients = [stack.enter_context(Client(target)) for target in targets]
        for client in clients:
            while len(answerers(client.detect(IMAGES))) < 3:
                pass
        runs = [run(IMAGES) for client in clients for run in (client.detect_iter, client.stream)]
        firsts = [next(run) for run in runs]
        # Stopped first, so that it surely dies with requests that it has not answered.
        victims, dead = replicas.processes(HOSTS[1]), replicas.version(HOSTS[1])
        for process in victims:
            process.suspend()
        rests = [threads.submit(list, run) for run in runs]
        for process in victims:
            with suppress(psutil.NoSuchProcess):
                process.kill()
        replicas.servers.pop(HOSTS[1]).process.wait()

        for first, rest in zip(firsts, rests, strict=True):
            answerers([first, *rest.result()])
        assert not any(dead in answerers(client.detect(IMAGES)) for client in clients)

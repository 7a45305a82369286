"""A real server, seen from outside: its processes, health, metrics, log and batches."""

import json
import os
import time
import urllib.request
from contextlib import contextmanager, suppress
from pathlib import Path

import grpc
import psutil
from grpc_health.v1 import health_pb2, health_pb2_grpc
from prometheus_client.parser import text_string_to_metric_families

from ssdserve import Client
from ssdserve.client.connection import Security
from ssdserve.errors import CODE_TRAILER
from ssdserve.proto import detector_pb2 as pb
from ssdserve.proto.detector_pb2_grpc import DetectorStub
from ssdserve.scripts.local_server import local_server
from tests.support import image_files as files

PATIENCE = 60  # seconds for anything that should take one
CPU = ("--use-gpu", "no", "--workers", 1)
GPU = ("--use-gpu", "yes", "--engine", "fused")
JPEG = files.saved(files.picture(), quality=90)


def tagged(tag, jpeg=JPEG):
    """The same picture with a word in it for `injection/sitecustomize.py`."""
    return files.with_segments(jpeg, files.segment(0xFE, f"<tag {tag}>".encode()))


def request(*images, **fields):
    return pb.DetectRequest(images=[pb.Image(encoded=image) for image in images], **fields)


def refusal(call):
    """(gRPC status, our code, message) of a future that must fail."""
    error = call.exception(PATIENCE)
    assert error is not None, "the call succeeded"
    code = dict(error.trailing_metadata() or ()).get(CODE_TRAILER)
    return error.code().name, code, error.details()


def wait_until(condition, seconds=PATIENCE):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.03)
    return value


def is_gone(process):
    with suppress(psutil.NoSuchProcess):
        return process.status() == psutil.STATUS_ZOMBIE
    return True


def children(pid, role):
    found = []
    for child in psutil.Process(pid).children():
        with suppress(psutil.NoSuchProcess):
            found += [child] if role in child.cmdline() else []
    return found


def faulty_environment(folder, base=None):
    base = dict(base or os.environ)
    paths = [str(Path(__file__).with_name("injection")), base.get("PYTHONPATH")]
    return base | {"PYTHONPATH": os.pathsep.join(filter(None, paths)), "FAULTS_FOLDER": str(folder)}


@contextmanager
def running(folder, *flags, env=None, security=None, frontends=1):
    usual = ["--frontends", frontends] if frontends else []
    usual += ["--metrics-port", 0, "--hang-timeout", 300]
    usual += ["--log-format", "json", "--log-level", "debug"]
    with (folder / "log").open("ab") as log:
        try:
            with local_server(*usual, *flags, env=faulty_environment(folder, env), log=log) as up:
                rig = Rig(up, folder, security or Security())
                with rig.client, rig.channel:
                    yield rig
        finally:
            lines = (folder / "log").read_text(errors="replace").splitlines()
            print(*[line for line in lines if '"debug"' not in line][-20:], sep="\n")


class Rig:
    def __init__(self, server, folder, security):
        self.process, self.address, self.folder = server.process, server.address, folder
        self._metrics_address = server.metrics_address
        self._security = security
        self.client = Client(server.address, security)
        self.channel = security.channel(server.address)
        self.stub = DetectorStub(self.channel)  # never retries

    def send(self, *images, timeout=PATIENCE, **fields):
        return self.stub.Detect.future(request(*images, **fields), timeout=timeout)

    def workers(self):
        return children(self.process.pid, "worker")

    def frontends(self):
        return children(self.process.pid, "frontend")

    def health(self, service=""):
        ask = health_pb2_grpc.HealthStub(self.channel).Check
        try:
            reply = ask(health_pb2.HealthCheckRequest(service=service), timeout=PATIENCE)
        except grpc.RpcError as error:
            return error.code().name
        return reply.ServingStatus.Name(reply.status)

    def wait_for_health(self, status="SERVING"):
        wait_until(lambda: self.health() == status)

    def samples(self):
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with opener.open(f"http://{self._metrics_address}/metrics", timeout=PATIENCE) as page:
            families = text_string_to_metric_families(page.read().decode())
        return [sample for family in families for sample in family.samples]

    def metric(self, name, **labels):
        return sum(
            sample.value
            for sample in self.samples()
            if sample.name == f"ssdserve_{name}" and labels.items() <= sample.labels.items()
        )

    def wait_for(self, name, value, **labels):
        try:
            wait_until(lambda: self.metric(name, **labels) == value)
        except AssertionError:
            raise AssertionError(f"{name} is {self.metric(name, **labels)}, not {value}") from None

    def log_text(self):
        return (self.folder / "log").read_text()

    def events(self):
        lines = self.log_text().split("\n")[:-1]
        return [json.loads(line) for line in lines if line.startswith("{")]

    def batches(self):
        """(worker's pid, tags) of each batch since the journal was last cleared."""
        return [json.loads(line) for line in (self.folder / "journal").read_text().split("\n")[:-1]]

    def tags(self):
        return [tag for _, tags in self.batches() for tag in tags]

    def clear_journal(self):
        os.truncate(self.folder / "journal", 0)

    @contextmanager
    def flag(self, name):
        (self.folder / name).touch()
        try:
            yield
        finally:
            (self.folder / name).unlink()

    @contextmanager
    def held(self, **fields):
        """Keeps a worker busy with one image, whose call it gives, until the block is left."""
        self.wait_for("queued_images", 0)
        self.clear_journal()
        with self.flag("hold"):
            call = self.send(tagged("hold"), **fields)
            wait_until(lambda: "hold" in self.tags())
            yield call

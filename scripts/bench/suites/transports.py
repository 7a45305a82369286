"""The standard workload by the other protocols, over TLS and on four cores, beside plain gRPC."""

import os
import subprocess
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

from ssdserve.client.connection import Security
from ssdserve.errors import SetupError
from ssdserve.scripts.bench.rows import Row, Setup
from ssdserve.scripts.bench.through_grpc import harness_for, in_flight, measure, streamed, unary
from ssdserve.scripts.bench.workloads import OPTIONS
from ssdserve.scripts.loadtest.harness import CONNECTIONS, Harness, default_processes
from ssdserve.scripts.loadtest.plan import Endpoint
from ssdserve.scripts.loadtest.reference import take_reference
from ssdserve.scripts.local_server import LocalServer, local_server
from ssdserve.scripts.output.terminal import note

_CORES, _BATCH = 4, 12


def run(setup: Setup) -> Iterator[Row]:
    flags = setup.server_flags

    def stream_rate(address: str, security: Security | None = None) -> float:
        load = streamed(setup.standard, in_flight(setup), setup.seconds / 2)
        with harness_for(address, setup.standard, security=security) as harness:
            return measure(harness, replace(load, warmup=2 * load.warmup)).images_per_second

    with local_server(*flags, "--http-port", "0") as server:
        yield from protocol_rows(server, setup)
        peer = "plain gRPC streams", stream_rate(server.address)
    with TemporaryDirectory() as folder:
        certificate, key = _self_signed(Path(folder))
        with local_server(*flags, "--tls-cert", certificate, "--tls-key", key) as server:
            rate = stream_rate(server.address, Security(ca=certificate))
            yield Row("gRPC streams over TLS", "images/s", rate, *peer)
    cores = sorted(os.sched_getaffinity(0))
    if len(cores) > _CORES and setup.on_gpu:
        with _held_to(cores[:_CORES]), local_server(*flags) as server, _held_to(cores[_CORES:]):
            rate = stream_rate(server.address)
            yield Row(f"A server held to {_CORES} cores", "images/s", rate, *peer)


def protocol_rows(server: LocalServer, setup: Setup) -> Iterator[Row]:
    ours = Endpoint(server.address, options=OPTIONS)
    reference = take_reference(ours, setup.standard, note)

    def rates(target: Endpoint) -> dict[int, float]:
        with Harness(target, reference, default_processes(), CONNECTIONS) as harness:
            loads = [unary(setup, batch, setup.seconds / 2) for batch in (_BATCH, 1)]
            return {load.batch: measure(harness, load).images_per_second for load in loads}

    peer = rates(ours)
    for name, target in {
        "Open Inference over gRPC": replace(ours, protocol="open inference"),
        "HTTP": replace(ours, address=str(server.http_address), protocol="http"),
    }.items():
        for batch, rate in rates(target).items():
            case = f"{name}, {batch} {'image' if batch == 1 else 'images'} a request"
            yield Row(case, "images/s", rate, "our own unary gRPC", peer[batch])


@contextmanager
def _held_to(cores: Sequence[int]) -> Iterator[None]:
    """Processes that start meanwhile inherit it."""
    before = os.sched_getaffinity(0)
    os.sched_setaffinity(0, cores)
    try:
        yield
    finally:
        os.sched_setaffinity(0, before)


def _self_signed(folder: Path) -> tuple[str, str]:
    certificate, key = str(folder / "certificate.pem"), str(folder / "key.pem")
    command = "openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=bench"
    names = "-addext", "subjectAltName=IP:127.0.0.1", "-out", certificate, "-keyout", key
    try:
        subprocess.run([*command.split(), *names], check=True, capture_output=True)
    except (OSError, subprocess.CalledProcessError) as error:
        raise SetupError(f"the TLS row needs the openssl command: {error}") from error
    return certificate, key

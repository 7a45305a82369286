"""The standard workload over HTTP, over TLS and on four cores, beside plain gRPC on all cores."""

import asyncio
import itertools
import os
import subprocess
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from multiprocessing import get_context
from pathlib import Path
from tempfile import TemporaryDirectory

import aiohttp

from ssdserve.client.connection import Security
from ssdserve.errors import SetupError
from ssdserve.scripts.bench.rows import Row, Setup
from ssdserve.scripts.bench.through_grpc import harness_for, measure, streamed
from ssdserve.scripts.bench.workloads import OPTIONS
from ssdserve.scripts.loadtest.harness import default_processes
from ssdserve.scripts.local_server import local_server

_CORES, _IN_FLIGHT, _BATCH, _WARMUP = 4, 72, 12, 0.5


def run(setup: Setup) -> Iterator[Row]:
    flags, seconds = ("--model", str(setup.model), "--use-gpu", "yes"), setup.seconds / 2

    def grpc_rate(address: str, security: Security | None = None) -> float:
        with harness_for(address, setup.standard, security=security) as harness:
            harness.run(streamed(setup.standard, _IN_FLIGHT, _WARMUP))
            return measure(harness, streamed(setup.standard, _IN_FLIGHT, seconds)).images_per_second

    with local_server(*flags, "--http-port", "0") as server:
        peer = "plain gRPC streams", grpc_rate(server.address)
        rate = _http_rate(f"http://{server.http_address}/v1/detect", setup.standard, seconds)
        yield Row(f"HTTP, {_BATCH} images a request", "images/s", rate, *peer)
    with TemporaryDirectory() as folder:
        certificate, key = _self_signed(Path(folder))
        with local_server(*flags, "--tls-cert", certificate, "--tls-key", key) as server:
            rate = grpc_rate(server.address, Security(ca=certificate))
            yield Row("gRPC streams over TLS", "images/s", rate, *peer)
    cores = sorted(os.sched_getaffinity(0))
    if len(cores) > _CORES:
        with _held_to(cores[:_CORES]), local_server(*flags) as server, _held_to(cores[_CORES:]):
            yield Row(
                f"A server held to {_CORES} cores", "images/s", grpc_rate(server.address), *peer
            )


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


def _http_rate(url: str, photos: Sequence[Path], seconds: float) -> float:
    count = default_processes()
    with ProcessPoolExecutor(count, get_context("spawn")) as processes:
        list(processes.map(_post_for, *zip(*[(url, photos, 1, 0.0)] * count, strict=True)))
        shares = [(url, photos, _IN_FLIGHT // count, seconds)] * count
        return sum(processes.map(_post_for, *zip(*shares, strict=True)))


def _post_for(url: str, photos: Sequence[Path], in_flight: int, seconds: float) -> float:
    bodies = [_form(photos[at : at + _BATCH]) for at in range(0, len(photos), _BATCH)]
    turns = itertools.cycle(enumerate(bodies))
    known: dict[int, bytes] = {}
    first = time.monotonic() + _WARMUP
    images = 0

    async def post(session: aiohttp.ClientSession) -> None:
        nonlocal images
        while time.monotonic() < first + seconds:
            index, body = next(turns)
            async with session.post(url, data=body, params=OPTIONS) as reply:
                results = (await reply.read()).partition(b'"timing"')[0]
            if not reply.ok or b'"error"' in results or known.setdefault(index, results) != results:
                raise SetupError(f"the server gave a wrong answer over HTTP: {results[:200]!r}")
            if first <= time.monotonic() < first + seconds:
                images += results.count(b'"detections"')

    async def main() -> None:
        headers = {"Content-Type": "multipart/form-data; boundary=ssdserve-bench"}
        async with aiohttp.ClientSession(headers=headers, read_bufsize=1 << 20) as session:
            await asyncio.gather(*(post(session) for _ in range(in_flight)))

    asyncio.run(main())
    return images / (seconds or 1)


def _form(photos: Sequence[Path]) -> bytes:
    head = b'--ssdserve-bench\r\nContent-Disposition: form-data; name="image"\r\n\r\n'
    return b"".join(head + p.read_bytes() + b"\r\n" for p in photos) + b"--ssdserve-bench--\r\n"

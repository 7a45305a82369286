"""The whole product on the GPU, beside the stock pipeline, and what bounds it."""

import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from ssdserve.client.sync import Client
from ssdserve.errors import SetupError
from ssdserve.limits import MIB
from ssdserve.results import Result
from ssdserve.scripts.bench.baselines import best as peer_figures
from ssdserve.scripts.bench.baselines.best import PeerFigure
from ssdserve.scripts.bench.baselines.idle_server import idle_server
from ssdserve.scripts.bench.rows import Curve, Row, Setup
from ssdserve.scripts.bench.through_grpc import (
    best_throughput,
    describe,
    harness_for,
    measure,
    streamed,
)
from ssdserve.scripts.bench.workloads import OPTIONS, workloads_of
from ssdserve.scripts.loadtest.harness import Harness, default_processes
from ssdserve.scripts.loadtest.plan import Load
from ssdserve.scripts.local_server import local_server
from ssdserve.server.detector import Detector

_IMAGES_A_CALL = 1024
_LATENCY = "latency"


def run(setup: Setup) -> Iterator[Row | Curve]:
    peers: dict[str, PeerFigure] = {}
    peer_failure = None
    # Loading the Detector while the peer starts also fills the kernel cache for the server.
    with peer_figures.start_peer(setup) as pool, Detector(setup.model, use_gpu="yes") as detector:
        try:
            pool.wait_until_ready()
            for workload in workloads_of(setup):
                peers[workload] = peer_figures.best_throughput(pool, workload, setup.seconds)
            peers[_LATENCY] = peer_figures.best_latency(pool, setup.seconds)
        except SetupError as error:
            peer_failure = error  # our own figures are still worth having
        pool.stop()
        rate = _rate_of(detector.detect, setup.standard, setup.seconds / 2)
    yield _row("Detector, in process", "images/s", rate, peers.get("standard"), "one thread")
    yield from _server_rows(setup, peers)
    yield _idle_row(setup)
    if peer_failure:
        raise peer_failure


def _server_rows(setup: Setup, peers: dict[str, PeerFigure]) -> Iterator[Row | Curve]:
    free, started = _free_gpu_bytes(), time.monotonic()
    with local_server("--model", str(setup.model), "--use-gpu", "yes") as server:
        ready_seconds = time.monotonic() - started
        with Client(server.address) as client:
            engine = f"{client.list_models().models[0].engine} engine"
            yield Row("Server ready", "s", ready_seconds, note=f"{engine}, kernels cached")
            rate = _rate_of(client.detect, setup.standard, setup.seconds / 2)
        yield _row("One ordinary Client", "images/s", rate, peers.get("standard"), "one thread")

        for workload, photos in workloads_of(setup).items():
            with harness_for(server.address, photos) as harness:
                if workload == "standard":
                    yield from _latency_rows(harness, setup.seconds / 2, peers.get(_LATENCY))
                step, sweep = best_throughput(harness, photos, setup.seconds)
                unary = measure(
                    harness, replace(step.load, stream=False, seconds=setup.seconds / 3)
                )
            case, peer = f"Through gRPC, {workload} workload", peers.get(workload)
            yield _row(case, "images/s", step.images_per_second, peer, describe(step))
            yield _row(
                "The same, unary", "images/s", unary.images_per_second, peer, describe(unary)
            )
            yield Curve(workload, tuple(sweep), peer.value if peer else None)
        used = (free - _free_gpu_bytes()) / MIB
        yield Row("Server's GPU memory", "MiB", used, note="after the load; CUDA context included")


def _latency_rows(harness: Harness, seconds: float, peer: PeerFigure | None) -> Iterator[Row]:
    for way, stream in (("on a stream", True), ("a call each", False)):
        step = measure(harness, Load(1, stream=stream, seconds=seconds, warmup=0.2))
        case = f"One image through gRPC, {way}, median"
        yield _row(case, "ms", step.latency.p50, peer, describe(step))


def _idle_row(setup: Setup) -> Row:
    processes = 2 * default_processes()
    with idle_server(processes) as address, harness_for(address, setup.standard) as harness:
        step = measure(harness, streamed(setup.standard, 60, setup.seconds / 2))
    details = f"{processes} processes; {describe(step)}"
    return Row("A server that does nothing", "images/s", step.images_per_second, note=details)


def _rate_of(detect: Callable[..., list[Result]], photos: Sequence[Path], seconds: float) -> float:
    files = [path.read_bytes() for path in photos]
    images = [files[index % len(files)] for index in range(_IMAGES_A_CALL)]
    detect(images, **OPTIONS)
    count, started = 0, time.monotonic()
    while (elapsed := time.monotonic() - started) < seconds:
        # Reading `.detections` raises for a failed image.
        count += len([result.detections for result in detect(images, **OPTIONS)])
    return count / elapsed


def _row(case: str, unit: str, ours: float, peer: PeerFigure | None, details: str) -> Row:
    if peer is None:
        return Row(case, unit, ours, note=details)
    return Row(case, unit, ours, peer.name, peer.value, details)


def _free_gpu_bytes() -> int:
    """Of the whole card, so other programs on it disturb the reading."""
    import cupy

    return int(cupy.cuda.runtime.memGetInfo()[0])

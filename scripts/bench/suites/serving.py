"""The whole product on the GPU, beside the stock pipeline."""

import time
from collections.abc import Iterator
from dataclasses import replace

from ssdserve.client.sync import Client
from ssdserve.errors import SetupError
from ssdserve.limits import MIB
from ssdserve.scripts.bench.baselines import best as peer_figures
from ssdserve.scripts.bench.baselines.best import PeerFigure
from ssdserve.scripts.bench.rows import LatencyCurve, Row, Setup
from ssdserve.scripts.bench.suites.cost import median_ms
from ssdserve.scripts.bench.through_grpc import (
    best_throughput,
    describe,
    harness_for,
    measure,
)
from ssdserve.scripts.bench.workloads import workloads_of
from ssdserve.scripts.local_server import local_server

_LATENCY = "latency"


def run(setup: Setup) -> Iterator[Row | LatencyCurve]:
    peers: dict[str, PeerFigure] = {}
    if not setup.on_gpu:  # the stock pipeline runs only there
        yield from _server_rows(setup, peers)
        return
    peer_failure = None
    with peer_figures.start_peer(setup) as pool:
        try:
            pool.wait_until_ready()
            for workload in workloads_of(setup):
                peers[workload] = peer_figures.best_throughput(pool, workload, setup.seconds)
            peers[_LATENCY] = peer_figures.best_latency(pool, setup.seconds)
        except SetupError as error:
            peer_failure = error  # our own figures are still worth having
    yield from _server_rows(setup, peers)
    if peer_failure:
        raise peer_failure


def _server_rows(setup: Setup, peers: dict[str, PeerFigure]) -> Iterator[Row | LatencyCurve]:
    free, started = _free_gpu_bytes() if setup.on_gpu else 0, time.monotonic()
    with local_server(*setup.server_flags) as server:
        ready_seconds = time.monotonic() - started
        with Client(server.address) as client:
            engine = f"{client.list_models().models[0].engine} engine"
            yield Row("Server ready", "s", ready_seconds, note=f"{engine}, kernels cached")
        latency = median_ms(server.address, setup.standard, setup.seconds / 2)
        yield _row("One image at a time, median", "ms", latency, peers.get(_LATENCY), "")

        for workload, photos in workloads_of(setup).items():
            with harness_for(server.address, photos) as harness:
                step, sweep = best_throughput(harness, photos, setup.seconds)
                unary = measure(
                    harness, replace(step.load, stream=False, seconds=setup.seconds / 3)
                )
            case, peer = f"Through gRPC, {workload} workload", peers.get(workload)
            yield _row(case, "images/s", step.images_per_second, peer, describe(step))
            yield _row(
                "The same, unary", "images/s", unary.images_per_second, peer, describe(unary)
            )
            yield LatencyCurve(workload, tuple(sweep), peer.value if peer else None)
        if setup.on_gpu:
            used, details = (
                (free - _free_gpu_bytes()) / MIB,
                "after the load; CUDA context included",
            )
            yield Row("Server's GPU memory", "MiB", used, note=details)


def _row(case: str, unit: str, ours: float, peer: PeerFigure | None, details: str) -> Row:
    if peer is None:
        return Row(case, unit, ours, note=details)
    return Row(case, unit, ours, peer.name, peer.value, details)


def _free_gpu_bytes() -> int:
    """Of the whole card, so other programs on it disturb the reading."""
    import cupy

    return int(cupy.cuda.runtime.memGetInfo()[0])

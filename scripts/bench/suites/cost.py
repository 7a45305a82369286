"""What a call costs the server and its caller, beside a grpcio server that does nothing."""

import statistics
import time
from collections.abc import Iterator, Sequence
from itertools import cycle
from pathlib import Path

import grpc
import psutil

from ssdserve.errors import SetupError
from ssdserve.options import Options
from ssdserve.proto import detector_pb2 as pb
from ssdserve.proto.detector_pb2_grpc import DetectorStub
from ssdserve.proto.options import options_message
from ssdserve.scripts.bench.baselines.idle_server import idle_server
from ssdserve.scripts.bench.rows import Row, Setup
from ssdserve.scripts.bench.through_grpc import (
    cpu_seconds,
    harness_for,
    in_flight,
    measure_cpu,
    streamed,
    unary,
)
from ssdserve.scripts.bench.workloads import OPTIONS
from ssdserve.scripts.local_server import local_server

Figures = dict[tuple[str, str], float]  # by case and unit


def run(setup: Setup) -> Iterator[Row]:
    with local_server(*setup.server_flags) as server:
        supervisor = psutil.Process(server.pid)
        processes = [supervisor, *supervisor.children()]
        frontends = sum("frontend" in process.cmdline() for process in processes)
        ours = figures_of(server.address, processes, setup)
    with idle_server(frontends) as (address, pids):
        idle = figures_of(address, list(map(psutil.Process, pids)), setup)
    for (case, unit), value in ours.items():
        yield Row(case, unit, value, f"{frontends} idle grpcio processes", idle[case, unit])


def figures_of(address: str, processes: Sequence[psutil.Process], setup: Setup) -> Figures:
    seconds, figures = setup.seconds / 2, {}
    loads = {
        "Unary, 12 images a call": unary(setup, 12, seconds),
        "Unary, 1 image a call": unary(setup, 1, seconds),
        "Streams, standard": streamed(setup.standard, in_flight(setup), seconds),
    }
    with harness_for(address, setup.standard) as harness:
        for case, load in loads.items():
            step, cpu = measure_cpu(harness, load, processes)
            figures[case, "images/s"] = step.images_per_second
            figures[f"{case}: server CPU an image", "µs"] = 1e6 * cpu
    used, started = cpu_seconds(processes), time.monotonic()
    figures["One image at a time, median", "ms"] = median_ms(address, setup.standard, seconds)
    cores = (cpu_seconds(processes) - used) / (time.monotonic() - started)
    return figures | {("One image at a time: server cores busy", "cores"): cores}


def median_ms(address: str, photos: Sequence[Path], seconds: float) -> float:
    """From a plain blocking client, which sleeps as it waits."""
    options = options_message(Options(**OPTIONS))
    images = (pb.Image(encoded=photo.read_bytes()) for photo in photos)
    requests = [pb.DetectRequest(images=[image], options=options) for image in images]
    latencies: list[float] = []
    known: dict[int, pb.Result] = {}
    with grpc.insecure_channel(address, [("grpc.enable_http_proxy", 0)]) as channel:
        stub, end = DetectorStub(channel), time.monotonic() + seconds
        for index, request in cycle(enumerate(requests)):
            if (started := time.monotonic()) > end and latencies:
                break
            (result,) = stub.Detect(request).results
            latencies.append(time.monotonic() - started)
            if result.HasField("error") or known.setdefault(index, result) != result:
                raise SetupError(f"the server gave a wrong answer for {photos[index]}")
    return 1e3 * statistics.median(latencies)

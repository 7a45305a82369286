"""PNG and WebP, which are decoded on the host, beside OpenCV decoding them on all cores."""

import itertools
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from ssdserve.scripts.bench.one_caller import files_of, large_call, rate_of
from ssdserve.scripts.bench.rows import Row, Setup
from ssdserve.scripts.bench.through_grpc import describe, harness_for, measure, unary
from ssdserve.scripts.bench.workloads import as_format
from ssdserve.scripts.local_server import local_server
from ssdserve.server.detector import Detector
from ssdserve.system.cpu_limit import cpu_limit

_PEER = "OpenCV, only decoding, on all cores"
_BATCH = 4


def run(setup: Setup) -> Iterator[Row]:
    seconds = setup.seconds / 2
    with TemporaryDirectory() as folder:
        workloads = {
            name: as_format(setup.standard, Path(folder), name) for name in ("PNG", "WebP")
        }
        peers = {name: opencv_rate(photos, seconds) for name, photos in workloads.items()}
        with Detector(setup.model, use_gpu=setup.use_gpu) as detector:
            for name, photos in workloads.items():
                rate = rate_of(detector.detect, photos, seconds, large_call(setup) // 4)
                yield Row(f"Detector, {name}", "images/s", rate, _PEER, peers[name])
        with local_server(*setup.server_flags) as server:
            # The first warm-up is also when the decoding processes start.
            load = unary(setup, _BATCH, seconds)
            for (name, photos), more in zip(workloads.items(), (seconds, 0), strict=True):
                with harness_for(server.address, photos) as harness:
                    step = measure(harness, replace(load, warmup=load.warmup + more))
                rate, case = step.images_per_second, f"Through gRPC, {name}"
                yield Row(case, "images/s", rate, _PEER, peers[name], describe(step))


def opencv_rate(photos: Sequence[Path], seconds: float) -> float | None:
    if not find_spec("cv2"):
        return None
    import cv2

    files, cores = [np.frombuffer(file, np.uint8) for file in files_of(photos)], cpu_limit()

    def decode_until(end: float, first: int) -> int:
        turns, count = itertools.islice(itertools.cycle(files), first, None), 0
        while time.monotonic() < end:
            count += cv2.imdecode(next(turns), cv2.IMREAD_COLOR) is not None
        return count

    with ThreadPoolExecutor(cores) as threads:
        for length in (seconds / 4, seconds):  # the first is to warm up
            started = time.monotonic()
            count = sum(threads.map(decode_until, [started + length] * cores, range(cores)))
        return count / (time.monotonic() - started)

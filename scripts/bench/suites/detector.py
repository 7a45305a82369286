"""`Detector` from one thread: files beside the GPU alone and DALI, and frames beside torch."""

import itertools
import statistics
import time
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from ssdserve.scripts.bench.baselines.gpu_alone import gpu_alone
from ssdserve.scripts.bench.one_caller import Calls, files_of, large_call, read_detections
from ssdserve.scripts.bench.rows import Row, Setup
from ssdserve.scripts.bench.through_grpc import beside_dali
from ssdserve.scripts.bench.workloads import ZONE, as_arrays, as_progressive
from ssdserve.server.detector import Detector


def run(setup: Setup) -> Iterator[Row]:
    seconds, count = setup.seconds / 4, large_call(setup)
    ceiling = gpu_alone(setup.model, setup.standard, seconds) if setup.on_gpu else None
    with TemporaryDirectory() as folder:
        progressive = as_progressive(setup.standard, Path(folder))
        workloads = {"standard": setup.standard, "camera": setup.camera, "progressive": progressive}
        with Detector(setup.model, use_gpu=setup.use_gpu) as detector:
            calls = {n: Calls(detector.detect, files_of(p), count) for n, p in workloads.items()}
            rates = {name: each.rate(seconds) for name, each in calls.items()}
            usual, rate = calls["standard"], rates["standard"]
            yield Row("Detector, standard", "images/s", rate, "the GPU alone", ceiling)
            for name, other in {
                "reading .detections": replace(usual, read=read_detections),
                "a zone": replace(usual, options={"zones": {"door": ZONE}}),
                "a polygon to ignore": replace(usual, options={"ignore": [ZONE]}),
                "paths": replace(usual, sources=setup.standard),
            }.items():
                yield Row(f"Detector, {name}", "images/s", other.rate(seconds), "standard", rate)
            yield from _frames(detector, setup, seconds)
        cases = {f"Detector, {name}": (rates[name], photos) for name, photos in workloads.items()}
        yield from beside_dali(cases, setup)


def _frames(detector: Detector, setup: Setup, seconds: float) -> Iterator[Row]:
    frames = as_arrays(setup.camera)
    from_opencv = [np.ascontiguousarray(frame[..., ::-1])[..., ::-1] for frame in frames]
    peer, upload = "torch's .cuda()", _upload_seconds(frames, seconds / 2) if setup.on_gpu else None
    for order, sources in ("RGB", frames), ("BGR", from_opencv):
        rate = Calls(detector.detect, sources, large_call(setup) // 4).rate(seconds)
        yield Row(f"Detector, 1080p {order} frames", "images/s", rate, peer, upload and 1 / upload)
    took = Calls(detector.detect, frames, 1).median_seconds(seconds / 2)
    yield Row("Detector, one frame a call", "ms", 1e3 * took, peer, upload and 1e3 * upload)


def _upload_seconds(frames: Sequence[np.ndarray], seconds: float) -> float:
    import torch

    turns, times = itertools.cycle(frames), list[float]()
    torch.from_numpy(next(turns)).cuda()
    while sum(times) < seconds:
        started = time.perf_counter()
        torch.from_numpy(next(turns)).cuda()
        torch.cuda.synchronize()
        times.append(time.perf_counter() - started)
    return statistics.median(times)

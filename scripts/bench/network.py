"""The network alone: the engine that the server would use, beside ONNX Runtime."""

import statistics
from functools import partial

import cupy
import numpy as np
from PIL import Image

from ssdserve.gpu.kernels import Stream
from ssdserve.model_spec import InputSpec
from ssdserve.models.bundle_store import load_bundle
from ssdserve.models.runners.gpu import GpuRunner, open_runner, run_from_host
from ssdserve.models.runners.onnxruntime_cuda import OnnxRuntimeRunner
from ssdserve.scripts.bench import gpu_clock
from ssdserve.scripts.bench.rows import Row, Setup

BATCH = 64
PEER = "ONNX Runtime (fp16, NHWC, CUDA graph)"
_ROUNDS, _RUNS_A_ROUND = 7, 10


def run(setup: Setup) -> list[Row]:
    bundle = load_bundle(setup.model)
    stream = cupy.cuda.Stream(non_blocking=True)
    ours = open_runner(bundle, "auto", stream, BATCH)
    peer = OnnxRuntimeRunner(bundle, np.float16, stream, [1, BATCH])

    images = _inputs(setup, bundle.manifest.input)
    (_, our_scores), (_, peer_scores) = (
        run_from_host(each, images, stream) for each in (ours, peer)
    )
    difference = np.abs(our_scores - peer_scores).mean()
    note = f"{ours.engine} engine; raw scores differ by {difference:.2g} on average"
    rates = [BATCH / _seconds(each, BATCH, stream) for each in (ours, peer)]
    times = [1e6 * _seconds(each, 1, stream) for each in (ours, peer)]
    return [
        Row(f"Network alone, batch {BATCH}", "images/s", rates[0], PEER, rates[1], note),
        Row("Network alone, batch 1", "µs", times[0], PEER, times[1]),
    ]


def _inputs(setup: Setup, spec: InputSpec) -> np.ndarray:
    """Real photos, because tensor cores run faster on zeros."""
    pictures = []
    for index in range(BATCH):
        with Image.open(setup.standard[index % len(setup.standard)]) as photo:
            resized = photo.convert("RGB").resize(
                (spec.width, spec.height), Image.Resampling.BILINEAR
            )
        pictures.append((np.asarray(resized) - np.array(spec.mean)) / np.array(spec.std))
    return np.stack(pictures).transpose(0, 3, 1, 2)


def _seconds(runner: GpuRunner, count: int, stream: Stream) -> float:
    """The median time of one run among others back to back, by the GPU's clock."""
    run = partial(runner.run, count)
    rounds = [gpu_clock.microseconds(run, stream, _RUNS_A_ROUND) for _ in range(_ROUNDS)]
    return statistics.median(rounds) / 1e6

"""The network alone: the engine that the server would use, beside ONNX Runtime."""

import statistics
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import cupy
import numpy as np
from PIL import Image

from ssdserve.errors import SetupError
from ssdserve.gpu.kernels import Stream
from ssdserve.models.bundle.store import load_bundle
from ssdserve.models.engines.choice import GpuRunner, open_runner, run_from_host
from ssdserve.models.engines.onnxruntime.cuda import OnnxRuntimeRunner
from ssdserve.schema.model_spec import InputSpec
from ssdserve.scripts.bench import gpu_clock
from ssdserve.scripts.bench.rows import Row, Setup

BATCH = 64
PEER = "ONNX Runtime (fp16, NHWC, CUDA graph)"
_ROUNDS, _RUNS_A_ROUND = 7, 10


def run(setup: Setup) -> Iterator[Row]:
    """A bundle that fails costs only its own rows."""
    paths, faults = setup.networks or (setup.model,), []
    for path in paths:
        try:
            yield from _measure(setup, path, named=len(paths) > 1)
        except (SetupError, MemoryError) as error:
            faults.append(f"{path.name}: {error}")
        cupy.get_default_memory_pool().free_all_blocks()
    if faults:
        raise SetupError("; ".join(faults))


def _measure(setup: Setup, path: Path, named: bool) -> list[Row]:
    bundle, stream = load_bundle(path), cupy.cuda.Stream(non_blocking=True)
    images = _inputs(setup, bundle.manifest.input)

    def timed(runner: GpuRunner) -> tuple[np.ndarray, list[float]]:
        if isinstance(runner, OnnxRuntimeRunner):
            runner.plan(1)
        scores = run_from_host(runner, images, stream)[1]
        return scores, [_seconds(runner, count, stream) for count in (BATCH, 1)]

    runner = open_runner(bundle, "auto", stream, BATCH)
    scores, ours = timed(runner)
    # The peer's figure for each size is the better of its two ways to add a bias.
    peers = [
        timed(OnnxRuntimeRunner(bundle, np.float16, stream, BATCH, fuse_bias))
        for fuse_bias in (False, True)
    ]
    peer = np.min([seconds for _, seconds in peers], axis=0).tolist()
    difference = np.abs(scores - peers[0][0]).mean()
    note = f"{runner.engine} engine; raw scores differ by {difference:.2g} on average"
    case = path.name if named else "Network alone"
    return [
        Row(f"{case}, batch {BATCH}", "images/s", BATCH / ours[0], PEER, BATCH / peer[0], note),
        Row(f"{case}, batch 1", "µs", 1e6 * ours[1], PEER, 1e6 * peer[1]),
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

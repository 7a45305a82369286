"""The CPU back end through gRPC, beside a pool of Pillow and ONNX Runtime processes."""

import itertools
from collections.abc import Iterator
from functools import partial
from io import BytesIO
from statistics import mean

import numpy as np
import onnxruntime
from PIL import Image

from ssdserve.models.bundle import INPUT
from ssdserve.models.bundle.store import load_bundle
from ssdserve.scripts.bench.baselines.pool import PeerPool, Steps
from ssdserve.scripts.bench.rows import Row, Setup
from ssdserve.scripts.bench.through_grpc import describe, harness_for, measure
from ssdserve.scripts.loadtest.plan import Load
from ssdserve.scripts.local_server import local_server
from ssdserve.system.cpu_limit import cpu_limit

_WARMUP = 0.7
_ROUNDS = 2


def run(setup: Setup) -> Iterator[Row]:
    cores = cpu_limit()
    with (
        PeerPool([partial(_build_steps, setup)] * cores) as pool,
        local_server("--model", str(setup.model), "--use-gpu", "no") as server,
        harness_for(server.address, setup.standard) as harness,
    ):
        pool.wait_until_ready()
        load = Load(cores, batch=6, seconds=setup.seconds / _ROUNDS, warmup=_WARMUP)
        steps, peer_rates = [], []
        for _ in range(_ROUNDS):  # in turns, because a shared machine's speed drifts
            steps.append(measure(harness, load))
            peer_rates.append(pool.steps_a_second("photo", cores, _WARMUP, load.seconds))
    yield Row(
        f"CPU back end through gRPC, {cores} cores",
        "images/s",
        mean(step.images_per_second for step in steps),
        f"{cores} processes of Pillow and ONNX Runtime, spared box decoding and NMS",
        mean(peer_rates),
        describe(steps[-1]),
    )


def _build_steps(setup: Setup) -> Steps:
    bundle = load_bundle(setup.model)
    spec = bundle.manifest.input
    mean, std = (np.array(each, np.float32).reshape(3, 1, 1) for each in (spec.mean, spec.std))
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(bundle.network, options, ["CPUExecutionProvider"])
    files = itertools.cycle([path.read_bytes() for path in setup.standard])

    def step() -> object:
        photo: Image.Image = Image.open(BytesIO(next(files)))
        photo = photo if photo.mode == "RGB" else photo.convert("RGB")
        resized = np.asarray(photo.resize((spec.width, spec.height), Image.Resampling.BILINEAR))
        planes = resized.transpose(2, 0, 1).astype(np.float32, order="C")
        return session.run(None, {INPUT: ((planes - mean) / std)[None]})

    step()
    return {"photo": step}

"""NVIDIA DALI alone: mixed decoding, resizing without antialiasing, and normalising.

It runs no network, so it bounds a Triton and DALI pipeline from above.
"""

import os
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from importlib.util import find_spec
from itertools import product
from pathlib import Path
from typing import Any

from ssdserve.scripts.bench.baselines.pool import PeerPool, Steps
from ssdserve.scripts.output.terminal import note

BATCH = 128
HARDWARE_LOADS = (0.65, 0.9, 1.0)
_THREADS = min(16, len(os.sched_getaffinity(0)))  # in all
_MEMBERS = {1: slice(0, 1), 2: slice(1, 3)}  # of the pool, by the number of processes
_WARM_UP = 0.15


def available() -> bool:
    return bool(find_spec("nvidia") and find_spec("nvidia.dali"))


def best_rates(
    workloads: Mapping[str, Sequence[Path]], seconds: float, side: int = 300
) -> dict[str, tuple[float, str]]:
    """Each workload's images a second, and the setting that gave it."""
    threads = _THREADS, max(_THREADS // 2, 1), max(_THREADS // 2, 1)
    with PeerPool([partial(_build_steps, workloads, side, count) for count in threads]) as pool:
        pool.wait_until_ready()
        return {name: _best(pool, name, seconds) for name in workloads}


def _best(pool: PeerPool, workload: str, seconds: float) -> tuple[float, str]:
    """Every setting briefly, then the best for longer. The peer gets its higher reading."""

    def rate(load: float, processes: int, seconds: float) -> tuple[float, str]:
        times = pool.times(f"{workload} {load}", _MEMBERS[processes], _WARM_UP, seconds)
        found = BATCH * sum(len(steps) / sum(steps) for steps in times)
        setting = f"{processes} × batch {BATCH}, hw_decoder_load {load}"
        note(f"DALI, {workload}, {setting}: {found:,.0f} images/s")
        return found, setting

    settings = product(HARDWARE_LOADS, _MEMBERS)
    brief, load, processes = max((rate(load, n, seconds / 4), load, n) for load, n in settings)
    return max(brief, rate(load, processes, seconds))


def _build_steps(workloads: Mapping[str, Sequence[Path]], side: int, threads: int) -> Steps:
    """Runs in a process of the peer: no other loads DALI."""
    return {
        f"{name} {load}": _pipeline(files, side, threads, load)
        for (name, files), load in product(workloads.items(), HARDWARE_LOADS)
    }


def _pipeline(files: Sequence[Path], side: int, threads: int, load: float) -> Callable[[], Any]:
    from nvidia.dali import Pipeline, fn, types

    pipeline = Pipeline(batch_size=BATCH, num_threads=threads, device_id=0)
    with pipeline:
        encoded, _ = fn.readers.file(files=[str(path) for path in files])
        images = fn.decoders.image(encoded, device="mixed", hw_decoder_load=load)
        images = fn.resize(images, resize_x=side, resize_y=side, antialias=False)
        pipeline.set_outputs(
            fn.crop_mirror_normalize(images, dtype=types.FLOAT16, mean=[128.0], std=[128.0])
        )
    pipeline.build()
    for _ in range(3):  # its buffers grow to the largest photos
        pipeline.run()
    step: Callable[[], Any] = pipeline.run
    return step

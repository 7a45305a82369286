"""Times the GPU peer in each of its configurations, and keeps the best."""

import itertools
import statistics
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

from ssdserve.errors import SetupError
from ssdserve.models.bundle.store import load_bundle
from ssdserve.scripts.bench.baselines.pool import PeerPool, Steps
from ssdserve.scripts.bench.rows import Setup
from ssdserve.scripts.bench.workloads import workloads_of
from ssdserve.scripts.output.terminal import note

BATCH = 64
PROCESS_COUNTS = (1, 4, 8)
VARIANTS = {"without fuse_conv_bias": False, "with fuse_conv_bias": True}


@dataclass(frozen=True)
class PeerFigure:
    value: float
    name: str


def start_peer(setup: Setup) -> PeerPool:
    """The last process is for batch 1, so that all of them build their graphs at the same time."""
    batches = [BATCH] * max(PROCESS_COUNTS) + [1]
    return PeerPool([partial(build_steps, setup, batch) for batch in batches])


def best_throughput(pool: PeerPool, workload: str, seconds: float) -> PeerFigure:
    """Every configuration briefly, then the best for longer. The peer gets its higher reading."""

    def rate(variant: str, processes: int, seconds: float) -> float:
        found = BATCH * pool.steps_a_second(f"{workload} {variant}", processes, 0.15, seconds)
        note(f"peer, {workload}, {processes} × batch {BATCH}, {variant}: {found:,.0f} images/s")
        return found

    configurations = itertools.product(VARIANTS, PROCESS_COUNTS)
    brief, variant, processes = max((rate(*c, seconds / 4), *c) for c in configurations)
    best = max(brief, rate(variant, processes, seconds))
    return PeerFigure(best, f"stock pipeline ({processes} × batch {BATCH}, {variant})")


def best_latency(pool: PeerPool, seconds: float) -> PeerFigure:
    figures = []
    for variant in VARIANTS:
        (times,) = pool.times(f"standard {variant}", slice(-1, None), 0.2, seconds / 4)
        figures.append(PeerFigure(1000 * statistics.median(times), f"stock pipeline ({variant})"))
        note(f"peer, batch 1, {variant}: median {figures[-1].value:.2f} ms")
    return min(figures, key=lambda figure: figure.value)


def build_steps(setup: Setup, batch: int) -> Steps:
    """Runs in a process of the peer: no other loads torch."""
    import torch

    from ssdserve.scripts.bench.baselines.pipeline import StockNetwork, StockPipeline, batches_of

    torch.set_num_threads(1)
    torch.cuda.set_stream(torch.cuda.Stream())  # the default stream cannot be captured
    bundle = load_bundle(setup.model)
    steps = {}
    for variant, fuse_conv_bias in VARIANTS.items():
        pipeline = StockPipeline(bundle, StockNetwork(bundle, batch, fuse_conv_bias))
        for workload, photos in workloads_of(setup).items():
            step = partial(_step, pipeline.detect, batches_of(photos, batch))
            scores = torch.cat([step()[2] for _ in range(len(photos) // batch + 2)])
            if not len(scores):  # a network that yields NaN would skip NMS, and look fast
                raise SetupError(f"the peer, {variant}, finds nothing in the {workload} photos")
            steps[f"{workload} {variant}"] = step
    return steps


def _step(detect: Callable[[list], list], batches: Iterator[list]) -> list:
    return detect(next(batches))

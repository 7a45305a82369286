"""Times the convolution kernels' tiles on this card, and fits the cost model's prices to them.

    python -m ssdserve.scripts.bench.fit_costs BUNDLE... [--write]

Name float and int8 bundles of several kinds. Each tile is a kernel to compile, so it takes minutes.
A second run does better, since it measures the tiles that the first run's prices favour.
"""

import json
from collections.abc import Iterator, Sequence
from dataclasses import astuple, dataclass
from functools import partial
from pathlib import Path

import click
import numpy as np

from ssdserve.models.bundle import Bundle
from ssdserve.models.bundle.store import load_bundle
from ssdserve.models.engines.fused.convolution.cost import (
    LEAST_HALF,
    PRICES,
    PRICES_FILE,
    Counted,
    Work,
    rank_tiles,
)

_BATCHES = 1, 12, 32
_RUNS = 12  # in one graph, so that its launch counts for little
_SPREAD = 1.4  # between the ranks of the tiles that are measured
# Only differences among a step's tiles decide anything, so an error that they share counts less.
_WEIGHT_OF_SHARED_ERROR = 0.35
_PULL = 0.15  # of each price's old value, for those that the timings say little about
_ITERATIONS = 40


@dataclass(frozen=True)
class Timings:
    """Of some tiles of one step, at one batch size."""

    work: Work
    nanoseconds: np.ndarray


def fit(timings: Sequence[Timings], prices: np.ndarray) -> np.ndarray:
    """Least squares on the logarithms of times and prices, by Gauss-Newton. A zero stays zero."""
    work = Work(*map(np.concatenate, zip(*(astuple(each.work) for each in timings), strict=True)))
    measured = np.log(np.concatenate([each.nanoseconds for each in timings]))
    sizes = np.array([len(each.nanoseconds) for each in timings])

    def residuals(change: np.ndarray) -> np.ndarray:
        errors = np.log(work.nanoseconds(prices * np.exp(change))) - measured
        shared = np.repeat(np.add.reduceat(errors, sizes.cumsum() - sizes) / sizes, sizes)
        return np.append(errors - (1 - _WEIGHT_OF_SHARED_ERROR) * shared, _PULL * change)

    change, nudges = np.zeros(len(prices)), 1e-4 * np.eye(len(prices))
    for _ in range(_ITERATIONS):
        now = residuals(change)
        slopes = np.transpose([(residuals(change + each) - now) / 1e-4 for each in nudges])
        change -= 0.5 * np.linalg.lstsq(slopes, now)[0].clip(-1, 1)
    return prices * np.exp(change)


def regret(timings: Sequence[Timings], prices: np.ndarray) -> float:
    """How much longer the model's first choices take than the quickest tiles, on average."""
    chosen = [e.nanoseconds[e.work.nanoseconds(prices).argmin()] for e in timings]
    return float(np.mean(np.divide(chosen, [each.nanoseconds.min() for each in timings]))) - 1


def as_json(prices: np.ndarray) -> str:
    pairs = zip(PRICES, prices.reshape(-1, 2), strict=True)
    lines = [f"  {json.dumps(name)}: [{pair[0]:.4g}, {pair[1]:.4g}]" for name, pair in pairs]
    return "{\n" + ",\n".join(lines) + "\n}\n"


def measure(bundle: Bundle, count: int, batches: Sequence[int] = _BATCHES) -> Iterator[Timings]:
    """`count` tiles of each shape of convolution: the likeliest, and ever fewer of the rest."""
    import cupy

    from ssdserve.gpu.kernels import start_compiling
    from ssdserve.models.engines.choice import run_from_host
    from ssdserve.models.engines.fused.convolution.conv import ConvLauncher
    from ssdserve.models.engines.fused.convolution.tiles import Shape
    from ssdserve.models.engines.fused.engine import FusedRunner
    from ssdserve.models.engines.fused.kernel.launcher import Kernel
    from ssdserve.models.engines.sample import sample_images
    from ssdserve.scripts.bench import gpu_clock

    stream, beside = (cupy.cuda.Stream(non_blocking=True) for _ in range(2))
    runner = FusedRunner(bundle, stream, 2 * max(batches))
    samples, card = sample_images(bundle.manifest.input), runner.card
    run_from_host(runner, np.tile(samples, (max(batches), 1, 1, 1)), stream)

    def enqueue(index: int, kernel: Kernel, images: int) -> None:
        beside.wait_event(stream.record())
        for _ in range(_RUNS):
            for half, lane in enumerate([stream, beside][: 1 + (images >= LEAST_HALF)]):
                runner.launch(index, kernel, half * images, images, lane, card.overlaps)
        stream.wait_event(beside.record())

    convs = {
        Shape.of(launcher.step): (index, launcher)
        for index, launcher in enumerate(runner.launchers)
        if isinstance(launcher, ConvLauncher)
    }
    ranks = sorted({max(round(_SPREAD**place) - 1, place) for place in range(count)})
    for shape, (index, launcher) in convs.items():
        for images in batches:
            ranked = rank_tiles(shape, images, card)[0]
            tiles = [ranked[rank] for rank in ranks if rank < len(ranked)]
            kernels, times = [launcher.kernel(tile, card) for tile in tiles], []
            start_compiling(kernel.program for kernel in kernels)
            for kernel in kernels:
                kernel.program.kernel(kernel.name)  # waits for the compiler
                graph = gpu_clock.as_graph(partial(enqueue, index, kernel, images), stream)
                times.append(1000 * gpu_clock.microseconds(graph, stream, 2) / _RUNS)
            yield Timings(Counted(shape, tiles).work(images, card), np.array(times))


@click.command()
@click.argument("bundles", nargs=-1, required=True, type=click.Path(path_type=Path))
@click.option("--tiles", type=click.IntRange(2), default=16, help="To time, of each step.")
@click.option("--write", is_flag=True, help="Replace prices.json. Otherwise they are printed.")
def main(bundles: tuple[Path, ...], tiles: int, write: bool) -> None:
    """Fit the prices of the fused engine's cost model to the layers of BUNDLES, on this GPU."""
    timings = [each for path in bundles for each in measure(load_bundle(path), tiles)]
    old = np.ravel([*PRICES.values()]).astype(float)
    new = fit(timings, old)
    if write:
        PRICES_FILE.write_text(as_json(new), encoding="utf-8")
    else:
        click.echo(as_json(new), nl=False)
    click.echo(
        f"Of {sum(len(each.nanoseconds) for each in timings):,} tiles, the first choices take "
        f"{regret(timings, new):.1%} longer than the quickest; before, {regret(timings, old):.1%}.",
        err=True,
    )


if __name__ == "__main__":
    main()

"""Picks a tile by a model of its time, because compiling and timing the choices takes minutes."""

from functools import cache

import numpy as np

from ssdserve.models.fused.plan import Step
from ssdserve.models.fused.tiles import Card, Shape, Tile, ceil_div, possible_tiles

# Clocks for a unit of each term of `work`.
_CLOCKS = np.array([1.2, 0.05, 0.4, 0.1, 0.5, 1500, 150, 8, 20, 60])


def work(shape: Shape, tile: Tile, images: int, card: Card) -> list[float]:
    """What the busiest multiprocessor does: first what its blocks queue for, then what each wave
    of them waits for."""
    blocks = ceil_div(tile.blocks(shape, images), card.multiprocessors)
    waves = max(1, blocks / tile.resident)
    slices = ceil_div(shape.depth, tile.slice)
    steps = slices * tile.slice // 2
    products = steps * tile.warp_rows // 16 * tile.warp_chunks
    fragments = steps * (tile.warp_rows // 16 + ceil_div(tile.warp_chunks, 2))
    copies = shape.depth * (tile.rows + 8 * tile.chunks)
    filtered = 0
    if patch := tile.patch:
        strips = patch.tile_height // patch.strip * patch.tile_width
        filtered = ceil_div(strips, tile.threads // tile.chunks) * (patch.strip + 1)
    warps = blocks * tile.threads // 32
    return [
        warps * products,
        warps * fragments * 32,
        blocks * copies,
        blocks * tile.rows * tile.chunks,
        warps * filtered * 30,
        waves,
        waves * slices / (tile.stages - 1),
        waves * products,
        waves * copies / tile.threads,
        waves * filtered,
    ]


def clocks(shape: Shape, tile: Tile, images: int, card: Card) -> float:
    return float(_CLOCKS @ work(shape, tile, images, card))


def tuned_batches(max_batch: int) -> list[int]:
    """The sizes that get tiles of their own. Every tile is a kernel to compile, so they are few."""
    return sorted({1, min(12, max_batch), max_batch})


def choose_tiles(step: Step, buckets: list[int], card: Card) -> list[Tile | None]:
    """For each bucket, the tile of the nearest tuned size; None for a step with no convolution."""
    if step.conv is None:
        return [None] * len(buckets)
    tuned = tuned_batches(buckets[-1])
    best = _best_tiles(Shape.of(step), tuple(tuned), card)
    return [best[np.abs(np.log(np.divide(tuned, bucket))).argmin()] for bucket in buckets]


@cache
def _best_tiles(shape: Shape, batches: tuple[int, ...], card: Card) -> list[Tile]:
    tiles = list(possible_tiles(shape, card))
    return [min(tiles, key=lambda tile: clocks(shape, tile, images, card)) for images in batches]

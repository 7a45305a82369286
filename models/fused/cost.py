"""Picks a tile by a model of its time, because compiling and timing the choices takes minutes."""

from functools import cache

import numpy as np

from ssdserve.models.fused.layers import Conv, ceil_div
from ssdserve.models.fused.plan import Step
from ssdserve.models.fused.tiles import Card, Shape, Tile, possible_tiles


def nanoseconds(shape: Shape, tile: Tile, images: int, card: Card) -> float:
    """The time of the busiest multiprocessor. The weights are a least-squares fit to the measured
    times of 475 tiles of the default model's layers, at batch 1, 12 and 64, on an H100."""
    blocks = ceil_div(tile.blocks(shape, images), card.multiprocessors)
    slices = ceil_div(shape.depth, tile.slice)
    steps = slices * tile.slice // 2
    warps = tile.threads // 32
    products = steps * tile.warp_rows // 16 * tile.warp_chunks  # of a warp
    fragments = steps * (tile.warp_rows // 16 + ceil_div(tile.warp_chunks, 2))
    copies = shape.depth * (tile.rows + 8 * tile.chunks)  # of a block
    results = tile.rows * tile.chunks
    filtered = 0.0
    if patch := tile.patch:
        strips = patch.tile_height // patch.strip * patch.tile_width
        filtered = ceil_div(strips, tile.threads // tile.chunks) * (patch.strip + 1)
        filtered *= shape.axes[0].size * shape.axes[1].size / 9 if shape.axes else 0

    # What a block takes of units that all blocks share, and what it waits for while others work.
    queueing = warps * (1.42 + 1.72 * fragments + 13.6 * filtered) + 0.09 * copies + 0.3 * results
    waiting = (
        443
        + 125 * slices / (tile.stages - 1)
        + (0.095 + 0.273 * warps) * products
        + (0.0074 + 6.03 / tile.threads) * copies
        + 0.141 * results
    )
    return blocks * queueing + max(1, blocks / tile.resident) * waiting


def tuned_batches(max_batch: int) -> list[int]:
    """The sizes that get tiles of their own. Every tile is a kernel to compile, so they are few."""
    return sorted({1, min(12, max_batch), max_batch})


def choose_tiles(step: Step, buckets: list[int], card: Card) -> list[Tile | None]:
    """For each bucket, the tile of the nearest tuned size; None for a step with no convolution."""
    if not isinstance(step.layer, Conv):
        return [None] * len(buckets)
    tuned = tuned_batches(buckets[-1])
    best = _best_tiles(Shape.of(step), tuple(tuned), card)
    return [best[np.abs(np.log(np.divide(tuned, bucket))).argmin()] for bucket in buckets]


@cache
def _best_tiles(shape: Shape, batches: tuple[int, ...], card: Card) -> list[Tile]:
    tiles = [tile for tile in possible_tiles(shape, card) if not tile.warpgroups]
    return [min(tiles, key=lambda t: nanoseconds(shape, t, images, card)) for images in batches]

"""Picks a tile by a model of its time, because compiling and timing the choices takes minutes."""

from functools import cache

import numpy as np

from ssdserve.models.fused.layers import Conv, ceil_div
from ssdserve.models.fused.plan import Step
from ssdserve.models.fused.tiles import Card, Shape, Tile, possible_tiles

# Nanoseconds for one of each thing that a tile does: what it takes of units that all blocks share,
# and what it waits while others work. A least-squares fit to times measured on an H100.
_PRICES = {
    "tile": (1.86, 317),
    "block": (1.86, 317),
    "product": (0.309, 1.2),
    "group product": (0.281, 1.2),
    "fragment": (1.29, 4.17),
    "group fragment": (0.941, 4.07),
    "slice": (0, 0),
    "drained slice": (0, 16.9),
    "fetch": (9.27, 147),
    "input": (4.85, 8.5),
    "window input": (5.41, 0),
    "narrow input": (0.848, 0),
    "weight": (1.97, 5.98),
    "result": (24.1, 14.7),
    "narrow result": (1.5, 85.2),
    "strip": (12.8, 208),
    "filter tap": (0.366, 0),
    "filter load": (0.115, 3.71),
    "crowding": (3.17, 77.5),
}


def counts(shape: Shape, tile: Tile) -> tuple[float, ...]:
    """How many of each of _PRICES one warp does for one tile."""
    slices, threads, groups = ceil_div(shape.depth, tile.slice), tile.threads, tile.warpgroups
    steps, tall, wide = slices * tile.slice // 2, tile.warp_rows // 16, tile.warp_chunks
    products = steps * tall * wide
    inputs, results = slices * tile.slice * tile.rows / threads, tall * wide / 2
    keeps_weights = tile.persistent and slices <= tile.stages
    strips = taps = loads = 0.0
    if (patch := tile.patch) and shape.axes:
        down, across = shape.axes
        all_strips = patch.tile_height // patch.strip * patch.tile_width
        strips = ceil_div(all_strips, threads // tile.chunks)
        taps = strips * patch.strip * down.size * across.size
        loads = strips * ((patch.strip - 1) * down.stride + down.size) * across.size
        loads += strips * down.size * across.size * (down.size > 3)
    crowded = max(tile.registers * threads * tile.resident / 65536, tile.registers / 255) - 0.85
    return (
        1,
        not tile.persistent,
        products * (not groups),
        products * groups,
        steps * (tall + ceil_div(wide, 2)) * (not groups),
        steps * tall * groups,
        slices,
        slices * (groups and tile.ahead + 1 == tile.stages),
        (slices - tile.persistent * min(slices, tile.ahead)) / tile.ahead,
        inputs * (shape.taps == 1),
        inputs * (shape.taps > 1),
        inputs * (tile.slice < min(8, shape.depth)),
        shape.depth * 8 * tile.chunks / threads * (not keeps_weights),
        results,
        (taps / 9 or results) * (tile.chunks < shape.chunks) * (1 + tile.chunks % 2) / tile.chunks,
        strips,
        taps,
        loads,
        max(crowded, 0) * (inputs + results),
    )


def nanoseconds(work: np.ndarray, sizes: np.ndarray, prices: np.ndarray, card: Card) -> np.ndarray:
    """The time of the busiest multiprocessor, for rows of `counts` and of `sizes_of`."""
    tiles, warps, resident = sizes.T
    queueing, waiting = (work @ prices).T
    turns = np.ceil(tiles / card.multiprocessors)
    waves = (np.ceil(turns / resident) + np.maximum(turns / resident, 1)) / 2
    return np.hypot(turns * warps * queueing, waves * waiting)


def sizes_of(shape: Shape, tile: Tile, images: int) -> tuple[int, int, int]:
    return tile.blocks(shape, images), tile.threads // 32, tile.resident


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
    tiles = [tile for tile in possible_tiles(shape, card) if not tile.persistent]
    prices = np.array([*_PRICES.values()])
    work = np.array([counts(shape, tile) for tile in tiles], float)
    sizes = (np.array([sizes_of(shape, tile, images) for tile in tiles]) for images in batches)
    return [tiles[nanoseconds(work, each, prices, card).argmin()] for each in sizes]

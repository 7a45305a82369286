"""Ranks tiles by a model of their time, because compiling and timing them all takes minutes."""

from functools import cache

import numpy as np

from ssdserve.models.engines.fused.convolution.tiles import Shape, Tile, possible_tiles
from ssdserve.models.engines.fused.kernel.launcher import Card
from ssdserve.models.engines.fused.network import Step
from ssdserve.models.engines.fused.tensors import ceil_div

# Nanoseconds for each thing that a warp does for a tile: what it takes of units that all warps
# share, and what it waits while others work. They are a least-squares fit to the measured times of
# 2,300 tiles of 12 networks' layers, at batch 1 to 64 on an H100, and rank them to about 7%.
_PRICES = {
    "tile": (0, 584),
    "product": (0.41, 0.15),
    "warpgroup product": (0.36, 0.55),
    "fragment": (1.1, 3.68),
    "warpgroup fragment": (0.8, 0),
    "barrier": (0, 21.7),
    "wait for products": (0, 16),
    "wait for copies": (7.4, 58.8),
    "input copy": (2.29, 8.28),
    "window copy": (4.67, 0),
    "weight copy": (0.76, 1.75),
    "result": (7.61, 9.87),
    "store of part of a pixel": (7.6, 92.8),
    "patch row": (3.42, 5.7),
    "filter copy": (23.5, 0),
    "filter strip": (0, 102),
    "filter tap": (1.07, 0),
    "ending with few neighbours": (1.34, 0),
    "shortage of registers": (0, 61),
}
_WORTH_A_TRIAL = 6000  # nanoseconds


def choose_tiles(step: Step, images: int, card: Card, most: int = 1) -> list[Tile]:
    """The likeliest to be quickest, each of another size. A short step gets only one, since each
    is a kernel to compile."""
    shape = Shape.of(step)
    tiles, queueing, waiting = _priced_tiles(shape, card)
    # The busiest multiprocessor takes `turns` tiles, and holds `resident` of them at a time.
    turns = np.ceil([tile.blocks(shape, images) / card.multiprocessors for tile in tiles])
    waves = np.ceil(turns / [tile.resident for tile in tiles])
    times = turns * queueing + waves * waiting
    times[(waves == 1) & [tile.persistent for tile in tiles]] *= 2  # there is no next tile to fetch
    by_size: dict[tuple[int, int], Tile] = {}
    for index in times.argsort(kind="stable"):
        by_size.setdefault((tiles[index].rows, tiles[index].chunks), tiles[index])
        if len(by_size) == most or times.min() < _WORTH_A_TRIAL:
            break
    return list(by_size.values())


@cache
def _priced_tiles(shape: Shape, card: Card) -> tuple[list[Tile], np.ndarray, np.ndarray]:
    tiles = list(possible_tiles(shape, card))
    counts = np.array([_counts(shape, tile) for tile in tiles], float)
    queueing, waiting = (counts[:, :, None] * [*_PRICES.values()]).sum(axis=1).T
    return tiles, queueing * [tile.threads // 32 for tile in tiles], waiting


def _counts(shape: Shape, tile: Tile) -> tuple[float, ...]:
    """Of each of _PRICES, in order."""
    threads, chunks, patch, groups = tile.threads, tile.chunks, tile.patch, tile.warpgroups
    slices = ceil_div(shape.depth, tile.slice)
    steps, tall, wide = slices * tile.slice // 2, tile.warp_rows // 16, tile.warp_chunks
    inputs, results = slices * tile.slice * tile.rows / threads, tall * wide / 2
    keeps_weights = tile.persistent and slices <= tile.stages
    strips = taps = filtered = 0.0
    if patch and shape.axes:
        window = shape.axes[0].size * shape.axes[1].size
        strips = ceil_div(patch.tile_height // patch.strip * patch.tile_width, threads // chunks)
        taps = patch.tile_height * patch.tile_width * chunks * window / threads
        filtered = strips * patch.strip * window / 9
    crowding = tile.registers * max(threads * tile.resident / 65536, 1 / 255) - 0.85
    return (
        1,
        steps * tall * wide * (not groups),
        steps * tall * wide * groups,
        steps * (tall + ceil_div(wide, 2)) * (not groups),
        steps * tall * groups,
        (slices + 2) * threads / 128,
        slices * (groups and tile.ahead + 1 == tile.stages),
        (slices - tile.persistent * min(slices, tile.ahead)) / tile.ahead,
        inputs * (shape.taps == 1),
        inputs * (shape.taps > 1),
        shape.depth * 8 * chunks / threads * (not keeps_weights),
        results,
        (filtered or results) * (chunks < shape.chunks) * (1 + chunks % 2) / chunks,
        patch.height * 32 / threads if patch else 0,
        bool(patch and not tile.persistent),
        strips,
        taps,
        (results + filtered) / tile.resident,
        max(crowding, 0) * (inputs + results),
    )

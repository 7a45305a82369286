"""Ranks tiles by a model of their time, because compiling and timing them all takes minutes.

The model counts what a warp does, and prices.json gives each count two prices in nanoseconds: what
it takes of units that all warps share, and what the warp waits while others work. That time runs
beside the tensor cores' and the memory's, so the longest of the three counts most.

`python -m ssdserve.scripts.bench.fit_costs` measures tiles and fits the prices. These are an
H100's. For another card they are scaled by its clock, its tensor cores and its memory's bandwidth.
"""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache, lru_cache
from itertools import groupby
from pathlib import Path

import numpy as np

from ssdserve.models.engines.fused.convolution.counts import (
    block_counts,
    bytes_read_again,
    tensor_cycles,
    tile_counts,
)
from ssdserve.models.engines.fused.convolution.stationary.tiles import (
    StationaryTile,
    stationary_tiles,
)
from ssdserve.models.engines.fused.convolution.tiles import Shape, Tile, possible_tiles
from ssdserve.models.engines.fused.kernel.launcher import Card
from ssdserve.models.engines.fused.network import Step
from ssdserve.models.engines.fused.tensors import ceil_div

AnyTile = Tile | StationaryTile
PRICES_FILE = Path(__file__).with_name("prices.json")
PRICES: dict[str, list[float]] = json.loads(PRICES_FILE.read_text(encoding="utf-8"))
LEAST_HALF = 24  # a launch for this many images is taken for one of two halves, side by side

_H100 = Card(132, 232448, 90)
# How many times an H100's cycles a warp's product takes. On the cards not named it is 2.5.
_SLOWER_PRODUCTS = {80: 1.25, 87: 1.25, 90: 1.0, 100: 1.25, 103: 1.25}
_COLUMNS = {name: index for index, name in enumerate(PRICES)}
_RANKED = 200
_WORTH_A_TRIAL = 5500  # nanoseconds, for each half
_CLOSE = 1.25  # times the quickest; a tile of the other kernel within this gets a trial


@dataclass(frozen=True)
class Work:
    """What some tiles would do on the busiest multiprocessor, by tile and then by price."""

    busy: np.ndarray
    tensor: np.ndarray
    memory: np.ndarray
    launch: np.ndarray

    def nanoseconds(self, prices: np.ndarray) -> np.ndarray:
        """`prices` are those of PRICES, flattened."""
        cubes = sum((each @ prices) ** 3 for each in (self.busy, self.tensor, self.memory))
        return self.launch @ prices + np.cbrt(cubes)


def choose_tiles(step: Step, images: int, card: Card, most: int = 1) -> list[AnyTile]:
    """The likeliest to be quickest, each of another size. A short step gets only one, since each
    is a kernel to compile."""
    tiles, times = rank_tiles(Shape.of(step), images, card)
    if most == 1 or times[0] < _WORTH_A_TRIAL * (1 + (images >= LEAST_HALF)):
        return tiles[:1]
    by_size: dict[object, AnyTile] = {}
    for tile, time in zip(tiles, times, strict=True):
        if len(by_size) >= most and time > _CLOSE * times[0]:
            break
        by_size.setdefault((type(tile), tile.rows, tile.chunks), tile)
    chosen = list(by_size.values())
    others = [tile for tile in chosen if type(tile) is not type(tiles[0])]
    return list(dict.fromkeys([*chosen[: most - 1], *others[:1], *chosen]))[:most]


@cache
def rank_tiles(shape: Shape, images: int, card: Card) -> tuple[list[AnyTile], np.ndarray]:
    """The quickest, in order, with their times."""
    counted = _all_counted(shape, card)
    times = counted.work(images, card).nanoseconds(np.ravel([*PRICES.values()]))
    order = times.argsort(kind="stable")[:_RANKED]
    return [counted.tiles[index] for index in order], times[order]


class Counted:
    """Some tiles of a step, with all that does not depend on the batch or the card."""

    def __init__(self, shape: Shape, tiles: Sequence[AnyTile]) -> None:
        self._shape, self.tiles = shape, tiles
        self._counts = np.zeros((2, len(tiles), len(PRICES)))  # for a tile, and once for a block
        for table, count in zip(self._counts, (tile_counts, block_counts), strict=True):
            start = 0
            for _, alike in groupby(tiles, type):
                rows = [count(shape, tile) for tile in alike]
                columns = [_COLUMNS[name] for name in rows[0]]
                table[start : start + len(rows), columns] = [[*row.values()] for row in rows]
                start += len(rows)
        self._cycles = np.array([tensor_cycles(shape, tile) for tile in tiles])
        self._bytes_again = np.array([bytes_read_again(shape, tile) for tile in tiles])

    def work(self, images: int, card: Card) -> Work:
        shape, launches = self._shape, 1 + (images >= LEAST_HALF)
        loads = np.array([_load(shape, tile, images, launches, card) for tile in self.tiles], float)
        slowness = _H100.gigahertz / card.gigahertz
        busy = slowness * self._counts.transpose(1, 2, 0) @ loads[:, :4].reshape(-1, 2, 2)
        tensor, memory, launch = np.zeros((3, *busy.shape))
        products = _SLOWER_PRODUCTS.get(card.capability, 2.5)
        busy[:, _COLUMNS["product"]] *= products
        tensor[:, _COLUMNS["tensor cycle"], 0] = loads[:, 4] * self._cycles * slowness * products
        share = launches * images / card.gigabytes_a_second
        memory[:, _COLUMNS["byte at full bandwidth"], 0] = shape.moved_bytes * share
        memory[:, _COLUMNS["byte read again"], 0] = self._bytes_again * share
        launch[:, _COLUMNS["launch"], 1] = 1
        return Work(*(each.reshape(len(loads), -1) for each in (busy, tensor, memory, launch)))


@lru_cache(1)  # a step's batch sizes are ranked one after another
def _all_counted(shape: Shape, card: Card) -> Counted:
    return Counted(shape, [*possible_tiles(shape, card), *stationary_tiles(shape, card)])


def _load(shape: Shape, tile: AnyTile, images: int, launches: int, card: Card) -> tuple[int, ...]:
    """On the busiest multiprocessor: the warps of its tiles, and how many tiles follow one another;
    the same two of its blocks; and its tiles."""
    if isinstance(tile, Tile):
        turns = ceil_div(launches * tile.blocks(shape, images), card.multiprocessors)
        waves = ceil_div(turns, tile.resident)
        idle = 1 + (tile.persistent and waves <= launches)  # there is no next tile to fetch
        return idle * turns * tile.threads // 32, idle * waves, 0, 0, turns
    grid = tile.grid(shape, images)
    blocks = ceil_div(launches * grid, card.multiprocessors)
    rounds = ceil_div(blocks, tile.resident)
    each = ceil_div(tile.pixel_tiles(shape, images) * ceil_div(shape.chunks, tile.chunks), grid)
    waves = rounds * ceil_div(each, tile.teams)
    return 4 * blocks * each, waves, 4 * blocks * tile.teams, rounds, blocks * each

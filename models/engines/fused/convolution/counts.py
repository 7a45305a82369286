"""What a warp does for a tile, under the names that prices.json prices."""

from ssdserve.models.engines.fused.convolution.stationary.tiles import StationaryTile
from ssdserve.models.engines.fused.convolution.tiles import Patch, Shape, Tile
from ssdserve.models.engines.fused.tensors import ceil_div

Counts = dict[str, float]


def tile_counts(shape: Shape, tile: Tile | StationaryTile) -> Counts:
    return _general(shape, tile) if isinstance(tile, Tile) else _stationary(shape, tile)


def block_counts(shape: Shape, tile: Tile | StationaryTile) -> Counts:
    """What it does once, however many tiles follow."""
    if isinstance(tile, Tile):
        return {}
    copies = shape.depth * 8 * tile.chunks / tile.threads
    return {"stationary block": 1, "stationary weight copy": copies}


def tensor_cycles(shape: Shape, tile: Tile | StationaryTile) -> float:
    """On an H100, where a narrow product waits for its operands from shared memory."""
    steps, columns = ceil_div(shape.depth, 2), 8 * tile.chunks
    return steps * tile.rows / 64 * max(columns / 2, 16 + columns / 4)


def bytes_read_again(shape: Shape, tile: Tile | StationaryTile) -> float:
    """Of an image's input, by blocks that overlap or have other channels."""
    pixels = tile.patch.per_image * tile.rows if tile.patch else shape.pixels
    again = ceil_div(shape.chunks, tile.chunks) * pixels - shape.pixels
    down, across = shape.window.strides
    return again * 16 * shape.in_chunks * down * across


def _general(shape: Shape, tile: Tile) -> Counts:
    threads, chunks, patch, groups = tile.threads, tile.chunks, tile.patch, tile.warpgroups
    slices = ceil_div(shape.depth, tile.slice)
    steps, tall, wide = slices * tile.slice // 2, tile.warp_rows // 16, tile.warp_chunks
    inputs, results = slices * tile.slice * tile.rows / threads, tall * wide / 2
    keeps_weights = tile.persistent and slices <= tile.stages
    strips, taps, filtered = _filtering(shape, patch, threads, chunks)
    crowding = tile.registers * max(threads * tile.resident / 65536, 1 / 255) - 0.85
    return {
        "tile": 1,
        "product": steps * tall * wide * (not groups),
        "warpgroup product": steps * tall * wide * groups,
        "fragment": steps * (tall + ceil_div(wide, 2)) * (not groups),
        "warpgroup fragment": steps * tall * groups,
        "barrier": (slices + 2) * threads / 128,
        "wait for products": slices * (groups and tile.ahead + 1 == tile.stages),
        "wait for copies": (slices - tile.persistent * min(slices, tile.ahead)) / tile.ahead,
        "input copy": inputs * (shape.taps == 1),
        "window copy": inputs * (shape.taps > 1),
        "weight copy": shape.depth * 8 * chunks / threads * (not keeps_weights),
        "result": results,
        "store of part of a pixel": (filtered or results)
        * (chunks < shape.chunks)
        * (1 + chunks % 2)
        / chunks,
        "patch row": patch.height * 32 / threads if patch else 0,
        "filter copy": bool(patch and not tile.persistent),
        "filter strip": strips,
        "filter tap": taps,
        "ending with few neighbours": (results + filtered) / tile.resident,
        "shortage of registers": max(crowding, 0) * (inputs + results),
        "scaled result": results * (shape.operands == "int8"),
        "slow activation": results * shape.slow_activation,
        "term": results * shape.terms,
    }


def _stationary(shape: Shape, tile: StationaryTile) -> Counts:
    slices, results = ceil_div(shape.in_chunks, tile.slice), tile.rows * tile.chunks / 128
    height, width = tile.input_sides
    row = width * tile.slice
    copies = slices * ceil_div(height, max(128 // row, 1)) * ceil_div(row, 128)
    fetched = slices * height * row / 128
    strips, taps, _ = _filtering(shape, tile.patch, 128, tile.chunks)
    is_narrow = tile.chunks % 4 != 0 and not tile.patch
    crowding = tile.registers * tile.threads * tile.resident / 65536 - 0.85
    return {
        "stationary tile": 1,
        "stationary slice": slices,
        "stationary wait for copies": slices / (tile.stages - 1),
        "stationary product": ceil_div(shape.depth, 2) * tile.rows / 64,
        "stationary tensor cycle": tensor_cycles(shape, tile) / 4,
        "stationary copy": copies,
        "stationary fetch": fetched,
        "stationary scattered fetch": fetched * (tile.row_chunks == 1 and tile.slice > 1),
        "stationary result": results,
        "stationary scaled result": results * (shape.operands == "int8"),
        "stationary slow activation": results * shape.slow_activation,
        "stationary narrow store": results * is_narrow * (1 + tile.chunks % 2),
        "stationary term": results * shape.terms,
        "stationary wait for terms": ceil_div(int(results), 8) * bool(shape.terms),
        "stationary shortage of registers": max(crowding, 0) * results,
        "stationary filter with few neighbours": taps / (tile.teams * tile.resident) ** 2,
        "stationary filter in a large block": taps * (tile.teams > 1),
        "stationary filter strip": strips,
        "stationary filter tap": taps * (1 + 2 * shape.float_sums),
    }


def _filtering(
    shape: Shape, patch: Patch | None, threads: int, chunks: int
) -> tuple[float, float, float]:
    """A thread's strips and taps of a joined depthwise layer, and its longest run in 3×3 pixels."""
    if not patch:
        return 0, 0, 0
    strips = ceil_div(patch.strips, threads // chunks)
    taps = patch.tile_height * patch.tile_width * chunks * shape.filter_taps / threads
    return strips, taps, strips * patch.strip * shape.filter_taps / 9

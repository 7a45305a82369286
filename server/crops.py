"""The rectangles of an upright image that the network is shown."""

from ssdserve.options import Options, Region, Tiles
from ssdserve.preprocess.views import Rect


def is_tiled(options: Options) -> bool:
    return options.tiles is not None and options.tiles.rows * options.tiles.columns > 1


def crops_of(options: Options, width: int, height: int) -> list[Rect]:
    """The regions; or the whole frame, followed by any tiles."""
    if options.regions:
        return [_region(region, width, height) for region in options.regions]
    whole = Rect(0, 0, width, height)
    if options.tiles is not None and is_tiled(options):
        return [whole, *_tiles(options.tiles, width, height)]
    return [whole]


def _region(region: Region, width: int, height: int) -> Rect:
    x, y = min(round(region.x1 * width), width - 1), min(round(region.y1 * height), height - 1)
    return Rect(x, y, max(1, round(region.x2 * width) - x), max(1, round(region.y2 * height) - y))


def _tiles(tiles: Tiles, width: int, height: int) -> list[Rect]:
    return [
        Rect(x, y, tile_width, tile_height)
        for y, tile_height in _spans(height, tiles.rows, tiles.overlap)
        for x, tile_width in _spans(width, tiles.columns, tiles.overlap)
    ]


def _spans(length: int, count: int, overlap: float) -> list[tuple[int, int]]:
    side = length / (count - (count - 1) * overlap)
    spans = []
    for index in range(count):
        exact = index * side * (1 - overlap)
        start = min(round(exact), length - 1)
        spans.append((start, max(1, min(round(exact + side), length) - start)))
    return spans

"""The ways in which conv.cu can cut a step into blocks, and what each needs of a card."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from itertools import product

from ssdserve.models.fused.plan import Step

_WARP_GRIDS = ((1, 2), (2, 1), (1, 4), (2, 2), (4, 1), (2, 4), (4, 2), (8, 1), (4, 3), (6, 2))
_WARP_ROWS = (16, 32, 48, 64, 96, 112)
_WARP_CHUNKS = (1, 2, 3, 4, 6, 8)
_REGISTERS = 65536  # of a multiprocessor
_RESERVED_SHARED_BYTES = 1024  # by CUDA, for each block


@dataclass(frozen=True)
class Card:
    multiprocessors: int
    shared_bytes: int  # the most that one block may have


@dataclass(frozen=True)
class Axis:
    """One direction of a depthwise layer."""

    source: int
    target: int
    stride: int
    pad: int

    def reach(self, tile: int) -> int:
        """The most source pixels that any run of `tile` target pixels reads."""
        starts = range(-self.pad, self.target * self.stride - self.pad, tile * self.stride)
        span = (tile - 1) * self.stride + 3
        return max(min(start + span, self.source) - max(start, 0) for start in starts)


@dataclass(frozen=True)
class Shape:
    """All of a step that bears on its speed. Steps of one shape are tiled alike."""

    pixels: int
    chunks: int
    depth: int  # chunks summed for one result
    taps: int
    axes: tuple[Axis, Axis] | None  # down and across, if a depthwise layer follows

    @classmethod
    def of(cls, step: Step) -> "Shape":
        assert step.conv
        middle, axes = step.conv.target, None
        if after := step.depthwise:
            axes = (
                Axis(middle.height, after.target.height, after.strides[0], after.pads[0]),
                Axis(middle.width, after.target.width, after.strides[1], after.pads[1]),
            )
        taps = step.conv.weights[0, 0].size
        return cls(
            middle.height * middle.width, middle.chunks, taps * step.conv.source.chunks, taps, axes
        )


@dataclass(frozen=True)
class Patch:
    """A block's tile of the depthwise output, and the convolution's pixels that it reads."""

    tile_height: int
    tile_width: int
    strip: int  # pixels that a thread filters in one go; divides tile_height
    height: int
    width: int
    per_image: int


@dataclass(frozen=True)
class Tile:
    warps_down: int
    warps_across: int
    warp_rows: int
    warp_chunks: int
    slice: int  # chunks of the depth in one stage of the pipeline
    stages: int
    patch: Patch | None
    shared_bytes: int
    resident: int  # blocks that a multiprocessor can hold

    @property
    def threads(self) -> int:
        return 32 * self.warps_down * self.warps_across

    @property
    def rows(self) -> int:
        return self.warps_down * self.warp_rows

    @property
    def chunks(self) -> int:
        return self.warps_across * self.warp_chunks

    def blocks(self, shape: Shape, images: int) -> int:
        down = (
            images * self.patch.per_image
            if self.patch
            else ceil_div(images * shape.pixels, self.rows)
        )
        return down * ceil_div(shape.chunks, self.chunks)


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def possible_tiles(shape: Shape, card: Card) -> Iterator[Tile]:
    for (down, across), warp_rows, warp_chunks in product(_WARP_GRIDS, _WARP_ROWS, _WARP_CHUNKS):
        threads, rows, chunks = 32 * down * across, down * warp_rows, across * warp_chunks
        if ceil_div(shape.chunks, chunks) * chunks > 1.2 * shape.chunks:
            continue
        patch = _best_patch(shape.axes, rows, threads // chunks) if shape.axes else None
        # A patch leaves most of the rows idle only where no block is smaller.
        if shape.axes and (patch is None or rows >= max(2 * patch.height * patch.width, 48)):
            continue
        for slice_, stages in _pipelines(shape.depth):
            slices = ceil_div(shape.depth, slice_)
            pitch = slice_ if slice_.bit_count() == 1 else slice_ | 1
            pipeline = min(slices, stages) * (rows * pitch + slice_ * 8 * chunks)
            filters = ceil_div(10 * chunks, 8) * 8 if patch else 0
            shared_bytes = 16 * (filters + max(pipeline, rows * (chunks | 1)))

            # Sums, fragments, and the loader's addresses if it must keep them through the loop.
            passes = ceil_div(rows, threads // slice_) if slices >= stages else 0
            registers = warp_rows * warp_chunks // 4 + 2 * warp_chunks + 36
            registers += passes * (2 if shape.taps == 1 else 4)
            registers = ceil_div(max(registers, 80 if patch else 64), 8) * 8
            resident = min(
                _REGISTERS // (threads * registers),
                (card.shared_bytes + _RESERVED_SHARED_BYTES)
                // (shared_bytes + _RESERVED_SHARED_BYTES),
            )
            if resident and registers < 256:
                yield Tile(
                    down,
                    across,
                    warp_rows,
                    warp_chunks,
                    slice_,
                    stages,
                    patch,
                    shared_bytes,
                    resident,
                )


def _pipelines(depth: int) -> list[tuple[int, int]]:
    """Pairs of a slice, which must be even, and a number of stages."""
    if depth <= 8:
        return [(depth + depth % 2, 2)]
    if depth <= 12:
        return [(4, 2), (4, 4), (depth + depth % 2, 2)]
    return [(4, 3), (4, 4), (8, 2), (8, 3), (8, 4), (16, 4)]


@cache
def _best_patch(axes: tuple[Axis, Axis], rows: int, strips_a_pass: int) -> Patch | None:
    """Of the patches that fit in `rows`: the fewest to an image, then the quickest to filter."""

    def cost(patch: Patch) -> tuple[int, int, int]:
        passes = ceil_div(patch.tile_height // patch.strip * patch.tile_width, strips_a_pass)
        return patch.per_image, passes * (patch.strip + 1), patch.height * patch.width

    return min(_patches(axes, rows), key=cost, default=None)


@cache
def _patches(axes: tuple[Axis, Axis], rows: int) -> list[Patch]:
    down, across = axes
    patches = []
    for tile_height, height in _cuts(down):
        fitting = [cut for cut in _cuts(across) if height * cut[1] <= rows]
        if fitting:
            tile_width, width = fitting[-1]
            count = ceil_div(down.target, tile_height) * ceil_div(across.target, tile_width)
            patches += [
                Patch(tile_height, tile_width, strip, height, width, count)
                for strip in range(1, 11)
                if tile_height % strip == 0
            ]
    return patches


@cache
def _cuts(axis: Axis) -> list[tuple[int, int]]:
    """Tile sizes that divide an axis about evenly, rising, each with its reach."""
    even = {ceil_div(axis.target, parts) for parts in range(1, axis.target + 1)}
    return [(tile, axis.reach(tile)) for tile in sorted(even | {size + size % 2 for size in even})]

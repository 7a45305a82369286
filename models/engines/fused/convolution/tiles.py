"""The ways in which conv.cu can cut a step into blocks, and what each needs of a card."""

from collections.abc import Iterable, Iterator
from dataclasses import astuple, dataclass
from functools import cache, cached_property
from itertools import product
from typing import NamedTuple

from ssdserve.models.engines.fused.convolution.layers import Conv, Depthwise, Window
from ssdserve.models.engines.fused.convolution.weights import depth_group
from ssdserve.models.engines.fused.formulas import is_activation, operands
from ssdserve.models.engines.fused.kernel.formula_code import Macros, as_clamp
from ssdserve.models.engines.fused.kernel.instructions import Operands, find_instruction
from ssdserve.models.engines.fused.kernel.launcher import RESERVED_SHARED_BYTES, Card
from ssdserve.models.engines.fused.network import Step
from ssdserve.models.engines.fused.tensors import FLOAT32, ceil_div

_WARP_GRIDS = ((1, 2), (2, 1), (1, 4), (2, 2), (4, 1), (2, 4), (4, 2), (8, 1), (4, 3), (6, 2))
_WARP_ROWS = (16, 32, 48, 64, 96, 112)
_WARP_CHUNKS = (1, 2, 3, 4, 6, 8)
_WARPGROUP_GRIDS = ((4, 1), (8, 1), (4, 2), (12, 1), (16, 1), (8, 2))
_WARPGROUP_ROWS = (16, 32, 48)
_WARPGROUP_CHUNKS = (4, 6, 8, 10, 12, 16, 18, 24, 32)
_REGISTERS = 65536  # of a multiprocessor


@dataclass(frozen=True)
class Axis:
    """One direction of a depthwise layer."""

    source: int
    target: int
    size: int
    stride: int
    pad: int

    def reach(self, tile: int) -> int:
        """The most source pixels that any run of `tile` target pixels reads."""
        starts = range(-self.pad, self.target * self.stride - self.pad, tile * self.stride)
        span = (tile - 1) * self.stride + self.size
        return max(min(start + span, self.source) - max(start, 0) for start in starts)


@dataclass(frozen=True)
class Shape:
    """All of a step that bears on its speed. Steps of one shape are tiled alike."""

    sides: tuple[int, int]  # of the convolution's result
    chunks: int
    in_chunks: int  # of 16 bytes
    depth_group: int
    window: Window
    flat: bool  # each pixel reads only itself
    operands: Operands
    gated: bool
    float_results: bool
    terms: int  # that the formula loads
    slow_activation: bool
    moved_bytes: int  # read and written for an image, at the least
    axes: tuple[Axis, Axis] | None  # down and across, if a depthwise layer follows
    float_sums: bool  # in that layer
    stores_both: bool

    @classmethod
    def of(cls, step: Step) -> "Shape":
        conv, axes = step.layer, None
        assert isinstance(conv, Conv)
        if after := step.then:
            assert isinstance(after, Depthwise)
            sides, window = (conv.target.shape[1:], after.target.shape[1:]), after.window
            down, across = map(Axis, *sides, window.size, window.strides, window.pads)
            axes = down, across
        source, target, terms = conv.sources[0].tensor, conv.target, operands(step.last.formula)
        in_chunks = conv.weights.shape[1] // conv.lanes
        others = [step.last.target, *[target] * step.stores_both, *{e.tensor for e in terms}]
        return cls(
            sides=(target.height, target.width),
            chunks=target.chunks,
            in_chunks=in_chunks,
            depth_group=depth_group(conv),
            window=conv.window,
            flat=conv.is_pointwise,
            operands=conv.operands,
            gated=conv.gate is not None,
            float_results=target.type is FLOAT32,
            terms=0 if is_activation(step.last.formula) else max(len(set(terms)), 1),
            slow_activation=as_clamp(conv.formula) is None,
            moved_bytes=16 * in_chunks * source.pixels + sum(each.image_bytes for each in others),
            axes=axes,
            float_sums=isinstance(after, Depthwise) and after.float_sums,
            stores_both=step.stores_both,
        )

    @cached_property
    def pixels(self) -> int:
        return self.sides[0] * self.sides[1]

    @cached_property
    def taps(self) -> int:
        return self.window.taps

    @cached_property
    def filter_taps(self) -> int:
        return self.axes[0].size * self.axes[1].size if self.axes else 0

    @cached_property
    def constant_chunks(self) -> int:
        """Of shared memory, for each chunk of channels: filters and their bias, and scalings."""
        return self.filter_taps + bool(self.axes) + 4 * (self.operands == "int8")

    @cached_property
    def least_registers(self) -> int:
        return 144 if self.float_sums else 80 if self.axes else 64

    @cached_property
    def depth(self) -> int:
        """The chunks that are summed for one result."""
        return self.taps * self.in_chunks


@dataclass(frozen=True)
class Patch:
    """A block's tile of the depthwise output, and the convolution's pixels that it reads."""

    tile_height: int
    tile_width: int
    strip: int  # pixels that a thread filters in one go; divides tile_height
    height: int
    width: int
    per_image: int

    @property
    def strips(self) -> int:
        return self.tile_height // self.strip * self.tile_width

    def macros(self) -> Macros:
        names = "TILE_HEIGHT", "TILE_WIDTH", "STRIP", "PATCH_HEIGHT", "PATCH_WIDTH"
        return dict(zip(names, astuple(self), strict=False))


class Tile(NamedTuple):
    warps_down: int
    warps_across: int
    warp_rows: int
    warp_chunks: int
    slice: int  # chunks of the depth in one stage of the pipeline
    stages: int
    ahead: int  # stages being filled; any beyond those and the current one are still being read
    warpgroups: bool
    patch: Patch | None
    shared_bytes: int
    resident: int  # blocks that a multiprocessor can hold
    most_blocks: int  # if not 0, each block goes through many tiles
    registers: int  # that a thread needs, roughly

    @property
    def persistent(self) -> bool:
        return self.most_blocks > 0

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

    def grid(self, shape: Shape, images: int) -> int:
        """A persistent block keeps to its channels, so their number is a multiple of `across`."""
        blocks, across = self.blocks(shape, images), ceil_div(shape.chunks, self.chunks)
        return (
            min(blocks, max(self.most_blocks // across, 1) * across) if self.persistent else blocks
        )


def possible_tiles(shape: Shape, card: Card) -> Iterator[Tile]:
    yield from _tiles(shape, card, product(_WARP_GRIDS, _WARP_ROWS, _WARP_CHUNKS), False)
    if find_instruction(shape.operands, card.capability, warpgroup=True) and shape.depth >= 4:
        grids = product(_WARPGROUP_GRIDS, _WARPGROUP_ROWS, _WARPGROUP_CHUNKS)
        yield from _tiles(shape, card, grids, True)


def resident_blocks(card: Card, threads: int, registers: int, shared_bytes: int) -> int:
    """How many a multiprocessor can hold."""
    return min(
        _REGISTERS // (threads * registers),
        (card.shared_bytes + RESERVED_SHARED_BYTES) // (shared_bytes + RESERVED_SHARED_BYTES),
    )


def _tiles(
    shape: Shape, card: Card, grids: Iterable[tuple[tuple[int, int], int, int]], warpgroups: bool
) -> Iterator[Tile]:
    pipelines = _pipelines(shape.depth, card, warpgroups)
    for (down, across), warp_rows, warp_chunks in grids:
        threads, rows, chunks = 32 * down * across, down * warp_rows, across * warp_chunks
        if ceil_div(shape.chunks, chunks) * chunks > 1.2 * shape.chunks:
            continue
        patch = best_patch(shape.axes, rows, threads // chunks) if shape.axes else None
        # A patch leaves most of the rows idle only where no block is smaller.
        if shape.axes and (patch is None or rows >= max(2 * patch.height * patch.width, 48)):
            continue
        start = ceil_div(shape.constant_chunks * chunks, 64) * 64
        for (slice_, stages, ahead), persistent in product(pipelines, (False, True)):
            slices = ceil_div(shape.depth, slice_)
            pitch = slice_ if slice_.bit_count() == 1 else slice_ | 1
            pipeline = min(slices, stages) * (rows * pitch + slice_ * 8 * chunks)
            both = pipeline, rows * (chunks << shape.float_results | 1)  # the second is the results
            shared_bytes = 16 * (start + (sum(both) if persistent else max(both)))

            # Sums, fragments, and the loader's addresses if it must keep them through the loop.
            passes = ceil_div(rows, threads // slice_) if slices > ahead else 0
            registers = warp_rows * warp_chunks // 4 + (30 if warpgroups else 2 * warp_chunks + 36)
            registers += passes * (2 if shape.taps == 1 else 4)
            if not card.async_copies:  # the next slice waits in registers
                span = threads // slice_
                registers += 4 * (ceil_div(rows, span) + ceil_div(8 * chunks, span))
            registers = ceil_div(max(registers, shape.least_registers) + 8 * persistent, 8) * 8
            resident = resident_blocks(card, threads, registers, shared_bytes)
            if resident and registers < 256:
                grid = down, across, warp_rows, warp_chunks
                most_blocks = persistent * resident * card.multiprocessors
                needs = shared_bytes, resident, most_blocks, registers
                yield Tile(*grid, slice_, stages, ahead, warpgroups, patch, *needs)


def _pipelines(depth: int, card: Card, warpgroups: bool) -> list[tuple[int, int, int]]:
    """A slice, which must be even, a number of stages, and how many are filled ahead."""
    if warpgroups:
        if depth <= 8:
            return [(4 if depth == 4 else 8, 2, 1)]
        return [(4, 4, 3), (4, 5, 3), (8, 2, 1), (8, 3, 2), (8, 4, 2)]
    if depth <= 8:
        return [(depth + depth % 2, 2, 1)]
    if not card.async_copies:
        return [(4, 2, 1), (8, 2, 1)]
    if depth <= 12:
        return [(4, 2, 1), (4, 4, 3), (depth + depth % 2, 2, 1)]
    return [(4, 3, 2), (4, 4, 3), (8, 2, 1), (8, 3, 2), (8, 4, 3), (16, 4, 3)]


@cache
def best_patch(
    axes: tuple[Axis, Axis], rows: int, strips_a_pass: int, columns: int = 0
) -> Patch | None:
    """Of the patches that fit in `rows`: the fewest to an image, then the quickest to filter.

    With `columns`, those rows are a rectangle of that width.
    """

    def cost(patch: Patch) -> tuple[int, int, int]:
        pixels = ceil_div(patch.strips, strips_a_pass) * (patch.strip + axes[0].size // 2)
        return patch.per_image, pixels, patch.height * patch.width

    return min(_patches(axes, rows, columns), key=cost, default=None)


@cache
def _patches(axes: tuple[Axis, Axis], rows: int, columns: int) -> list[Patch]:
    down, across = axes
    patches = []
    for tile_height, height in _cuts(down):
        widest = columns * (height * columns <= rows) if columns else rows // height
        fitting = [cut for cut in _cuts(across) if cut[1] <= widest]
        if fitting:
            tile_width, width = fitting[-1]
            sides = (rows // columns, columns) if columns else (height, width)
            count = ceil_div(down.target, tile_height) * ceil_div(across.target, tile_width)
            patches += [
                Patch(tile_height, tile_width, strip, *sides, count)
                for strip in range(1, 11 if down.size * across.size <= 9 else 6)
                if tile_height % strip == 0
            ]
    return patches


@cache
def _cuts(axis: Axis) -> list[tuple[int, int]]:
    """Tile sizes that divide an axis about evenly, rising, each with its reach."""
    even = {ceil_div(axis.target, parts) for parts in range(1, axis.target + 1)}
    return [(tile, axis.reach(tile)) for tile in sorted(even | {size + size % 2 for size in even})]

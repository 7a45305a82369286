"""The ways in which stationary.cu can cut a step into blocks, and what each needs of a card."""

from collections.abc import Iterator
from itertools import product
from math import prod
from typing import NamedTuple

from ssdserve.models.engines.fused.convolution.tiles import (
    Patch,
    Shape,
    best_patch,
    resident_blocks,
)
from ssdserve.models.engines.fused.kernel.formula_code import Macros
from ssdserve.models.engines.fused.kernel.instructions import find_instruction
from ssdserve.models.engines.fused.kernel.launcher import Card
from ssdserve.models.engines.fused.tensors import ceil_div

_FLAT_PARTS = ((1, 1), (2, 1), (4, 1))
_PARTS = ((1, 1), (2, 1), (1, 2), (3, 1), (2, 2), (5, 1), (4, 2))
_JOINED_PARTS = ((2, 1), (2, 2), (3, 2), (2, 3), (2, 4), (3, 3))
_CHUNKS = (1, 2, 3, 4, 6, 8, 10, 12, 16, 18, 24, 32)
_MOST_WASTE = 1.7  # pixels that are computed, for each that exists
_MOST_INSTRUCTIONS = 200  # of the tensor cores, for a stage; they are unrolled
_MOST_TEAMS = 6  # on a multiprocessor; more leave too few registers


class StationaryTile(NamedTuple):
    teams: int  # warpgroups in a block
    stages: int
    shared_bytes: int
    resident: int  # blocks that a multiprocessor can hold
    most_blocks: int
    parts_down: int  # of 8×8 pixels, in a team's tile
    parts_across: int
    chunks: int
    slice: int  # chunks of each input pixel in one stage of the pipeline
    row_chunks: int  # of those, how many lie together
    input_sides: tuple[int, int]  # of what a tile reads
    plane_size: int
    stage_size: int
    patch: Patch | None
    registers: int  # that a thread needs, roughly

    @property
    def threads(self) -> int:
        return 128 * self.teams

    @property
    def rows(self) -> int:
        return 64 * self.parts_down * self.parts_across

    def pixel_tiles(self, shape: Shape, images: int) -> int:
        return _count(shape, self.parts_down, self.parts_across, self.patch, images)

    def grid(self, shape: Shape, images: int) -> int:
        across = ceil_div(shape.chunks, self.chunks)
        return across * min(self.pixel_tiles(shape, images), max(self.most_blocks // across, 1))

    def macros(self, shape: Shape) -> Macros:
        macros: Macros = {
            "TEAMS": self.teams,
            "PARTS_DOWN": self.parts_down,
            "PARTS_ACROSS": self.parts_across,
            "WARP_CHUNKS": self.chunks,
            "SLICE": self.slice,
            "STAGES": self.stages,
            "ROW_CHUNKS": self.row_chunks,
            "PLANE_SIZE": self.plane_size,
            "STAGE_SIZE": self.stage_size,
            "SHARED_BYTES": self.shared_bytes,
            "RESIDENT_BLOCKS": self.resident,
            "FLAT": int(shape.flat),
            "STORE_BATCH": 8 if shape.terms else 1,
            "WARPGROUPS": 1,
        }
        return macros | (self.patch.macros() if self.patch else {})


def stationary_tiles(shape: Shape, card: Card) -> Iterator[StationaryTile]:
    if not _suits(shape) or not find_instruction(shape.operands, card.capability, warpgroup=True):
        return
    for down, across, chunks, slice_, patch in _cuts(shape):
        parts, stage_depth = down * across, 2 * ceil_div(shape.taps * slice_, 2)
        registers = 4 * parts * chunks + 40 + 16 * bool(shape.terms)
        registers = 8 * ceil_div(max(registers, shape.least_registers + 16), 8)
        if registers > 255 or parts * stage_depth // 2 > _MOST_INSTRUCTIONS:
            continue
        sides = _input_sides(shape, down, across)
        row_chunks, plane_size, stage_size = _layout(shape, sides, slice_)
        stage_size = 64 * ceil_div(max(stage_size, bool(patch) * 64 * parts * (chunks | 1)), 64)
        depth = ceil_div(shape.in_chunks, slice_) * stage_depth
        constants = chunks * (8 * depth + shape.constant_chunks + 2 * (shape.operands == "fp16"))
        rest = down, across, chunks, slice_, row_chunks, sides, plane_size, stage_size, patch
        for teams, stages in product((1, 2, 3, 4), (2, 3)):
            shared_bytes = 16 * (teams * stages * stage_size + constants)
            resident = resident_blocks(card, 128 * teams, registers, shared_bytes)
            if resident := min(resident, _MOST_TEAMS // teams):
                blocks = resident * card.multiprocessors
                yield StationaryTile(
                    teams, stages, shared_bytes, resident, blocks, *rest, registers
                )


def _cuts(shape: Shape) -> Iterator[tuple[int, int, int, int, Patch | None]]:
    """Parts down and across, chunks, a slice and a patch, that waste little."""
    all_parts = _FLAT_PARTS if shape.flat else _JOINED_PARTS if shape.axes else _PARTS
    for (down, across), chunks in product(all_parts, _CHUNKS):
        parts, padded = down * across, ceil_div(shape.chunks, chunks) * chunks
        if chunks < min(shape.chunks, 4) or padded > 1.34 * shape.chunks:
            continue
        if chunks % 2 and parts % 2 and not shape.axes:  # such chunks are stored in fours of rows
            continue
        patch = shape.axes and best_patch(shape.axes, 64 * parts, 128 // chunks, 8 * across)
        if shape.axes and not patch:
            continue
        if parts * _count(shape, down, across, patch, 64) <= _MOST_WASTE * shape.pixels:
            yield from ((down, across, chunks, slice_, patch) for slice_ in _slices(shape))


def _suits(shape: Shape) -> bool:
    """A window that skips pixels would have them all copied. Without a window, a joined depthwise
    layer is quicker in conv.cu, whose patches can be of any size."""
    window = shape.window
    skips = any(size < stride for size, stride in zip(window.size, window.strides, strict=True))
    is_plain = not (shape.gated or shape.float_results or shape.stores_both)
    return is_plain and not skips and not (shape.axes and shape.taps == 1)


def _slices(shape: Shape) -> list[int]:
    """With a window, the order of the depth decides."""
    if shape.taps > 1:
        return [shape.depth_group]
    depth = shape.in_chunks + shape.in_chunks % 2
    cuts = [size for size in (6, 8, 12, 16) if size < depth and -depth % size <= depth // 8]
    return [depth, *cuts] if depth <= 16 else cuts


def _layout(shape: Shape, sides: tuple[int, int], slice_: int) -> tuple[int, int, int]:
    """The chunks of a row, of a plane and of a stage. Swizzled rows are copied in half the time,
    but an odd slice cannot have them, since one instruction then reads from two taps."""
    stride = shape.window.strides[1]
    pixels = sides[0] * ceil_div(sides[1], stride) * stride
    if slice_ % 2:
        pixels += (ceil_div(8, slice_) - pixels) % 8  # so a pixel's chunks are in different banks
        return 1, pixels, slice_ * pixels
    row = min(1 << (slice_ - 1).bit_length(), 8)
    return row, pixels * row, ceil_div(slice_, row) * pixels * row


def _count(shape: Shape, down: int, across: int, patch: Patch | None, images: int) -> int:
    if shape.flat:
        return ceil_div(images * shape.pixels, 64 * down)
    if patch:
        return images * patch.per_image
    return images * prod(map(ceil_div, shape.sides, (8 * down, 8 * across)))


def _input_sides(shape: Shape, down: int, across: int) -> tuple[int, int]:
    if shape.flat:
        return 64 * down, 1
    window = shape.window
    axes = zip((down, across), window.size, window.strides, window.dilations, strict=True)
    height, width = (
        (8 * parts - 1) * stride + (size - 1) * dilation + 1
        for parts, size, stride, dilation in axes
    )
    return height, width

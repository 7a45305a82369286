"""Follows values through operators that only move them.

Each element of each tensor has a number. A view is an array of those numbers, for one image, with
-1 for a zero. Reshapes, transposes, slices and the like are done to the numbers, however an
exporter spelt them, and whatever computes next reads off where its input really lies.
"""

from bisect import bisect_right
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from hashlib import sha1
from typing import TypeAlias

import numpy as np

from ssdserve.models.engines.fused.formulas import Formula, constant, total
from ssdserve.models.engines.fused.layers.map import Map
from ssdserve.models.engines.fused.network import Layer
from ssdserve.models.engines.fused.tensors import NotCovered, Operand, Scattered, Tensor, read_of

_MOST_PIECES = 32


@dataclass(frozen=True, eq=False)
class View:
    numbers: np.ndarray


Value: TypeAlias = Tensor | View | np.ndarray  # a tensor stands for all of itself, as [1, C, H, W]


def shape_of(value: Value) -> tuple[int, ...]:
    if isinstance(value, Tensor):
        return 1, *value.shape
    return value.numbers.shape if isinstance(value, View) else value.shape


def fingerprint(array: np.ndarray) -> bytes:
    return f"{array.dtype}{array.shape}".encode() + sha1(np.ascontiguousarray(array).data).digest()


def moved(value: Value, move: Callable[[np.ndarray], np.ndarray], views: "Views") -> Value:
    """A constant stays one."""
    return move(value) if isinstance(value, np.ndarray) else View(move(views.numbers(value)))


class Views:
    """The layers so far, and the numbering of their targets."""

    def __init__(self, images: Tensor) -> None:
        self.makers: dict[Tensor, Layer] = {}  # in order
        self._starts = {images: 0}
        self._tensors = [images]
        self._bounds = [0, images.channels * images.pixels]
        self.copies: list[Tensor] = []  # those that only rearrange others, in order
        self._copies: dict[bytes, Tensor] = {}

    def add(self, layer: Layer) -> Tensor:
        target = layer.target
        self.makers[target], self._starts[target] = layer, self._bounds[-1]
        self._tensors.append(target)
        self._bounds.append(self._bounds[-1] + target.channels * target.pixels)
        if self._bounds[-1] >= 2**31:
            raise NotCovered("the network has over 2³¹ values for one image")
        return target

    def map(self, formula: Formula, shape: Sequence[int]) -> Tensor:
        if isinstance(formula, Operand) and formula.is_whole:
            return formula.tensor
        channels, height, width = shape
        return self.add(Map(Tensor(height, width, channels), formula=formula))

    def numbers(self, value: Value) -> np.ndarray:
        """A constant is first made a tensor, with its last axis as the channels."""
        if isinstance(value, View):
            return value.numbers
        if isinstance(value, Tensor):
            start = self._starts[value]
            span = np.arange(start, start + value.channels * value.pixels, dtype=np.int32)
            return span.reshape(shape_of(value))
        if not value.any():
            return np.full(value.shape, -1, np.int32)
        planes = value.reshape(-1, 1, *value.shape[-1:] or (1,)).transpose(2, 0, 1)
        stored = self.numbers(self.map(constant(planes), planes.shape))
        return stored[0].transpose(1, 2, 0).reshape(value.shape)

    def locate(self, numbers: np.ndarray) -> dict[Tensor, np.ndarray]:
        """For each tensor that has some of them, their places in it, with -1 for the rest."""
        found, left = {}, numbers
        while (top := left.max()) >= 0:
            tensor = self.owner(top)
            start = self._starts[tensor]
            found[tensor] = left - start
            if left.min() >= start:
                break
            np.maximum(found[tensor], -1, out=found[tensor])
            left = np.where(left < start, left, -1)
        return dict(reversed(found.items()))

    def start(self, tensor: Tensor) -> int:
        return self._starts[tensor]

    def owner(self, number: int) -> Tensor:
        return self._tensors[bisect_right(self._bounds, number) - 1]

    def formula(self, planes: Value) -> Formula:
        """For a [C, H, W], or a whole tensor."""
        if isinstance(planes, np.ndarray):
            return constant(planes)
        if isinstance(planes, Tensor):
            return Operand.of(planes)
        return total([read_of(*each) for each in self.locate(planes.numbers).items()])

    def tensor(self, value: Value) -> Tensor:
        """A [1, C, H, W] as a tensor of its own, by a copy if it is not one."""
        if isinstance(value, Tensor):
            return value
        planes = self._planes(value)
        if (key := fingerprint(planes)) not in self._copies:
            self._copies[key] = self._copy(self.formula(View(planes)), planes.shape)
        return self._copies[key]

    def pieces(self, value: Value) -> list[Operand]:
        """Operands whose sum is `value`, a [1, C, H, W]; failing that, a copy. No two overlap."""
        return self.pieces_in_place(value) or [Operand.of(self.tensor(value))]

    def pieces_in_place(self, value: Value) -> list[Operand]:
        if isinstance(value, Tensor):
            return [Operand.of(value)]
        pieces = []
        for tensor, elements in self.locate(self._planes(value)).items():
            read = read_of(tensor, elements)
            found = [read] if isinstance(read, Operand) else _split_by_pixels(read)
            pieces += found
            if not found or len(pieces) > _MOST_PIECES:
                return []
        return pieces

    def gather(self, pieces: list[Operand]) -> Operand:
        """Copies the channels that `pieces` fill to a tensor, and stands in for their sum."""
        filled = np.any([piece.channels >= 0 for piece in pieces], axis=0)
        narrow = [replace(piece, channels=piece.channels[filled]) for piece in pieces]
        copy = self._copy(total(narrow), [len(table) for table in narrow[0].tables])
        return replace(Operand.of(copy), channels=np.where(filled, filled.cumsum() - 1, -1))

    def _copy(self, formula: Formula, shape: Sequence[int]) -> Tensor:
        count, tensor = len(self.makers), self.map(formula, shape)
        self.copies += [tensor] * (len(self.makers) > count)
        return tensor

    def _planes(self, value: Value) -> np.ndarray:
        numbers = self.numbers(value)
        if numbers.ndim != 4 or len(numbers) != 1:
            raise NotCovered(f"its input, of shape {numbers.shape}, is not a feature map")
        planes: np.ndarray = numbers[0]
        return planes


def _split_by_pixels(read: Scattered) -> list[Operand]:
    """An Operand for each set of channels that move their pixels alike, as in space-to-depth.
    There are none if it takes too many, or mixes rows and columns."""
    tensor, left = read.tensor, read.elements.copy()
    groups: dict[tuple[int, bytes], Operand] = {}
    for channel, plane in enumerate(left):
        for turn in range(_MOST_PIECES + 1):
            if (own := int(plane.max()) // tensor.pixels) < 0:
                break
            pixels = np.maximum(plane - own * tensor.pixels, -1)
            plane[pixels >= 0] = -1
            if (key := (turn, pixels.tobytes())) not in groups:
                first = read_of(tensor, pixels[None])
                if not isinstance(first, Operand) or len(groups) == _MOST_PIECES:
                    return []
                groups[key] = replace(first, channels=np.full(len(left), -1))
            groups[key].channels[channel] = own
    return list(groups.values())

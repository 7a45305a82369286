"""Follows values through operators that only move them.

Each element of each tensor has a number. A view is an array of those numbers, for one image, with
-1 for a zero. Reshapes, transposes, slices and the like are done to the numbers, however an
exporter spelt them, and whatever computes next reads off where its input really lies.
"""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import TypeAlias

import numpy as np

from ssdserve.models.engines.fused.formulas import Constant, Formula, total
from ssdserve.models.engines.fused.layers.map import Map
from ssdserve.models.engines.fused.network import Layer, Level
from ssdserve.models.engines.fused.tensors import NotCovered, Operand, Tensor

_MOST_PIECES = 32


@dataclass(frozen=True, eq=False)
class View:
    numbers: np.ndarray


Value: TypeAlias = Tensor | View | np.ndarray  # a tensor stands for all of itself, as [1, C, H, W]


def shape_of(value: Value) -> tuple[int, ...]:
    if isinstance(value, Tensor):
        return 1, *value.shape
    return value.numbers.shape if isinstance(value, View) else value.shape


class Views:
    """The layers so far, and the numbering of their targets."""

    def __init__(self, images: Tensor) -> None:
        self.layers: list[Layer] = []
        self._tensors = [images]
        self._starts = [0, images.channels * images.pixels]

    def add(self, layer: Layer) -> Tensor:
        self.layers.append(layer)
        self._tensors.append(layer.target)
        self._starts.append(self._starts[-1] + layer.target.channels * layer.target.pixels)
        return layer.target

    def numbers(self, value: Value) -> np.ndarray:
        if isinstance(value, View):
            return value.numbers
        if isinstance(value, Tensor):
            index = self._tensors.index(value)
            span = np.arange(*self._starts[index : index + 2], dtype=np.int32)
            return span.reshape(shape_of(value))
        if value.any():
            raise NotCovered("it has a constant where a feature map should be")
        return np.full(value.shape, -1, np.int32)

    def pieces(self, value: Value) -> list[Operand]:
        """Operands whose sum is `value`, a [1, C, H, W]. No two overlap."""
        if isinstance(value, Tensor):
            return [Operand.of(value)]
        numbers = self.numbers(value)
        if numbers.ndim != 4 or len(numbers) != 1:
            raise NotCovered(f"its input, of shape {numbers.shape}, is not a feature map")
        left, pieces = numbers[0].copy(), list[Operand]()
        while left.max() >= 0:
            pieces += self._take_planes(left)
            if len(pieces) > _MOST_PIECES:
                raise NotCovered("its input is scattered over too many places")
        return pieces

    def tensor(self, value: Value) -> Tensor:
        """`value` as a tensor of its own, by a copy if it is not one."""
        pieces = self.pieces(value)
        if len(pieces) == 1 and pieces[0].is_whole:
            return pieces[0].tensor
        return self.map(total(pieces), shape_of(value)[1:])

    def map(self, formula: Formula, shape: Sequence[int]) -> Tensor:
        channels, height, width = shape
        return self.add(Map(Tensor(height, width, channels), formula=formula))

    def gather(self, pieces: list[Operand]) -> Operand:
        """Copies the channels that `pieces` fill to a tensor, and stands in for their sum."""
        filled = np.any([piece.channels >= 0 for piece in pieces], axis=0)
        narrow = [replace(piece, channels=piece.channels[filled]) for piece in pieces]
        copy = self.map(total(narrow), [len(table) for table in narrow[0].tables])
        return replace(Operand.of(copy), channels=np.where(filled, filled.cumsum() - 1, -1))

    def elementwise(self, build: Callable[..., Formula], values: Sequence[Value]) -> Value:
        """`build` makes the formula from one for each of `values`."""
        shape = np.broadcast_shapes(*map(shape_of, values))
        if len(shape) == 4 and not any(isinstance(value, View) for value in values):
            terms = [
                Operand.of(value, shape[1:]) if isinstance(value, Tensor) else _constant(value)
                for value in values
                if not isinstance(value, View)
            ]
            return self.map(build(*terms), shape[1:])

        arrays = [
            np.broadcast_to(value if isinstance(value, np.ndarray) else self.numbers(value), shape)
            for value in values
        ]
        varies = [not isinstance(value, np.ndarray) for value in values]
        leads = [array for array, varying in zip(arrays, varies, strict=True) if varying]
        for parts in self._arrangements(leads):
            with suppress(NotCovered):
                numbers = np.empty(shape, np.int32)
                for places in parts:
                    taken = [array.ravel()[places][None] for array in arrays]
                    formulas = [
                        total(self.pieces(View(each))) if varying else _constant(each)
                        for each, varying in zip(taken, varies, strict=True)
                    ]
                    target = self.map(build(*formulas), places.shape)
                    numbers.ravel()[places] = self.numbers(target)[0]
                return View(numbers)
        raise NotCovered("its inputs are not laid out as feature maps")

    def levels(self, value: Value) -> list[Level]:
        """Cuts an output, [1, anchors, columns], where it passes to another feature map."""
        rows, levels = self.numbers(value)[0], []
        while len(rows):
            levels.append(level := self._first_level(rows))
            rows = rows[level.height * level.width * level.cell_anchors :]
        return levels

    def _first_level(self, rows: np.ndarray) -> Level:
        owners = self._owners(rows[:, 0])
        tensor = self._tensors[owners[0]]
        alike = np.array([each.shape[1:] == tensor.shape[1:] for each in self._tensors])[owners]
        first_cell = alike & ((rows[:, 0] - np.take(self._starts, owners)) % tensor.pixels == 0)
        own, in_cell = (int(np.append(each, False).argmin()) for each in (alike, first_cell))
        # A head that ends in depth-to-space has a finer grid than its tensor.
        finer = [scale for scale in (2, 3, 4) if own == scale * in_cell * tensor.pixels]
        for scale in [*(scale for scale in finer if in_cell % scale == 0), 1]:
            cell_anchors = in_cell // scale
            height, width = scale * tensor.height, scale * tensor.width
            if 0 < (count := height * width * cell_anchors) <= len(rows):
                cells = rows[:count].reshape(1, height, width, -1).transpose(0, 3, 1, 2)
                with suppress(NotCovered):
                    return Level(height, width, cell_anchors, self.pieces(View(cells)))
        raise NotCovered("its outputs do not follow the pixels of feature maps")

    def _owners(self, numbers: np.ndarray) -> np.ndarray:
        return np.searchsorted(self._starts, numbers, side="right") - 1

    def _take_planes(self, left: np.ndarray) -> list[Operand]:
        """For each channel, takes out of `left` all that comes from one channel of one tensor."""
        groups: dict[tuple[int, bytes], Operand] = {}
        tops = left.max(axis=(1, 2))
        for channel, (top, owner) in enumerate(zip(tops, self._owners(tops), strict=True)):
            if top < 0:
                continue
            tensor, start = self._tensors[owner], self._starts[owner]
            own = int(top - start) // tensor.pixels
            pixels = np.maximum(left[channel] - (start + own * tensor.pixels), -1)
            left[channel][pixels >= 0] = -1
            key = owner, pixels.tobytes()
            if key not in groups:
                groups[key] = Operand(tensor, np.full(len(left), -1), *_axes(pixels, tensor.width))
            groups[key].channels[channel] = own
        return list(groups.values())

    def _arrangements(self, leads: list[np.ndarray]) -> list[list[np.ndarray]]:
        """Ways to see arrays of one shape as feature maps, best first. Each is a list of
        [C, H, W] arrays of flat places. The best follow an input's own tensors."""
        ways = [way for lead in leads if (way := self._by_tensor(lead.ravel()))]
        ways.sort(key=lambda parts: (-max(part[0].size for part in parts), len(parts)))
        places = np.arange(leads[0].size).reshape(leads[0].shape)[0]
        return ways + ([[places], [places.transpose(2, 0, 1)]] if places.ndim == 3 else [])

    def _by_tensor(self, numbers: np.ndarray) -> list[np.ndarray]:
        """Empty, unless `numbers` are whole channels, each once."""
        order = np.argsort(numbers, kind="stable")
        rising, parts = numbers[order], []
        if rising[0] < 0 or (np.diff(rising) == 0).any():
            return []
        cuts = np.searchsorted(rising, self._starts)
        for tensor, start, low, high in zip(
            self._tensors, self._starts, cuts, cuts[1:], strict=False
        ):
            if low == high:
                continue
            pixels = (rising[low:high] - start) % tensor.pixels
            if (
                len(pixels) % tensor.pixels
                or (pixels != np.arange(high - low) % tensor.pixels).any()
            ):
                return []
            parts.append(order[low:high].reshape(-1, tensor.height, tensor.width))
        return parts


def _axes(pixels: np.ndarray, width: int) -> tuple[np.ndarray, np.ndarray]:
    """The rows and the columns of a tensor that make up this array of its pixels."""
    down, across = pixels.max(axis=1), pixels.max(axis=0)
    rows, columns = down // width, np.where(across < 0, -1, across % width)
    inside = (rows[:, None] >= 0) & (columns >= 0)
    if (np.where(inside, rows[:, None] * width + columns, -1) != pixels).any():
        raise NotCovered("its input mixes the rows and columns of a feature map")
    return rows, columns


def _constant(values: np.ndarray) -> Constant | float:
    values = np.array(values, np.float32, ndmin=4)[0]
    for axis in range(3):
        if (values == (first := values.take([0], axis))).all():
            values = first
    return values.item() if values.size == 1 else Constant(values)

"""Tensors in device memory, and the ways in which a layer can read one."""

from dataclasses import dataclass
from typing import TypeAlias

import numpy as np


class NotCovered(Exception):
    """The fused engine cannot run this network on this card. The message says why."""


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


@dataclass(frozen=True)
class ElementType:
    name: str  # in CUDA C++
    dtype: type[np.generic]
    lanes: int  # channels in a chunk, which is what a thread loads or stores at a time
    zero: int = 0  # what is stored for a zero
    step: float = 0  # in bytes, what each count above that stands for

    @property
    def chunk_bytes(self) -> int:
        return self.lanes * np.dtype(self.dtype).itemsize


FLOAT16 = ElementType("__half", np.float16, 8)
FLOAT32 = ElementType("float", np.float32, 8)


@dataclass(frozen=True, eq=False)
class Tensor:
    """A feature map in device memory. The channels that fill its last chunk are finite junk."""

    height: int
    width: int
    channels: int
    type: ElementType = FLOAT16

    @property
    def chunks(self) -> int:
        """A pixel's channels are stored in whole chunks."""
        return ceil_div(self.channels, self.type.lanes)

    @property
    def pitch(self) -> int:
        """The chunks from one pixel to the next, which make a multiple of 16 bytes."""
        return self.chunks + self.chunks * self.type.chunk_bytes % 16 // 8

    @property
    def image_bytes(self) -> int:
        return self.pixels * self.pitch * self.type.chunk_bytes

    @property
    def pixels(self) -> int:
        return self.height * self.width

    @property
    def shape(self) -> tuple[int, int, int]:
        return self.channels, self.height, self.width


@dataclass(frozen=True, eq=False)
class Operand:
    """A tensor as a layer reads it: for each of the layer's channels, rows and columns, the
    tensor's, or -1 for zeros. Slices, shuffles, padding, upsampling and broadcasts are all this."""

    tensor: Tensor
    channels: np.ndarray
    rows: np.ndarray
    columns: np.ndarray

    @classmethod
    def of(cls, tensor: Tensor, shape: tuple[int, ...] | None = None) -> "Operand":
        """The whole tensor, broadcast to `shape`."""
        sizes = zip(tensor.shape, shape or tensor.shape, strict=True)
        return cls(tensor, *(np.arange(wanted) % size for size, wanted in sizes))

    @property
    def tables(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        return self.channels, self.rows, self.columns

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(map(len, self.tables))

    @property
    def elements(self) -> np.ndarray:
        """As in Scattered."""
        channels, rows, columns = (table.astype(np.int32) for table in self.tables)
        pixels = rows[:, None] * self.tensor.width + columns
        elements = channels[:, None, None] * self.tensor.pixels + pixels
        elements[channels < 0] = elements[:, rows < 0] = elements[:, :, columns < 0] = -1
        return elements

    @property
    def keeps_pixels(self) -> bool:
        tensor = self.tensor
        return _counts_to(self.rows, tensor.height) and _counts_to(self.columns, tensor.width)

    @property
    def is_whole(self) -> bool:
        return self.keeps_pixels and _counts_to(self.channels, self.tensor.channels)


@dataclass(frozen=True, eq=False)
class Scattered:
    """Any rearrangement that is no Operand, such as one that turns channels into rows."""

    tensor: Tensor
    # [C, H, W]: places in the tensor's own flattened [C, H, W], or -1 for zeros.
    elements: np.ndarray
    is_whole = False

    @property
    def shape(self) -> tuple[int, ...]:
        return self.elements.shape


Read: TypeAlias = Operand | Scattered


def read_of(tensor: Tensor, elements: np.ndarray) -> Read:
    """An Operand, if there is one with these elements."""
    channel, row, column = np.unravel_index(elements.argmax(), elements.shape)
    lines = elements[:, row, column], elements[channel, :, column], elements[channel, row]
    tables = (
        np.where(line < 0, -1, line // step % size)
        for line, step, size in zip(
            lines, (tensor.pixels, tensor.width, 1), tensor.shape, strict=True
        )
    )
    operand = Operand(tensor, *tables)
    return operand if np.array_equal(operand.elements, elements) else Scattered(tensor, elements)


@dataclass(frozen=True)
class Span:
    """Consecutive chunks of a tensor."""

    tensor: Tensor
    first: int
    chunks: int

    @classmethod
    def of(cls, tensor: Tensor) -> "Span":
        return cls(tensor, 0, tensor.chunks)


def whole_chunks(places: np.ndarray) -> np.ndarray | None:
    """The chunks that hold these channels along the first axis, if they are in their own lanes."""
    chunks = places[::8] // 8
    for lane in range(1, 8):
        own = places[lane::8]
        if ((8 * chunks[: len(own)] + lane).clip(-1) != own).any():
            return None
    return chunks if ((8 * chunks).clip(-1) == places[::8]).all() else None


def _counts_to(table: np.ndarray, size: int) -> bool:
    return len(table) == size and bool((table == np.arange(size)).all())

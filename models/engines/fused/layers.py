"""A network as the fused engine sees it: four kinds of layer, each ending in a formula."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Literal, TypeAlias

import numpy as np


class NotCovered(Exception):
    """The fused engine cannot run this network on this card. The message says why."""


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


@dataclass(frozen=True, eq=False)
class Tensor:
    """A feature map in device memory. The channels that fill its last chunk are finite junk."""

    height: int
    width: int
    channels: int

    @property
    def chunks(self) -> int:
        """A pixel's channels are stored in whole chunks of 8."""
        return ceil_div(self.channels, 8)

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
    def keeps_pixels(self) -> bool:
        tensor = self.tensor
        return _counts_to(self.rows, tensor.height) and _counts_to(self.columns, tensor.width)

    @property
    def is_whole(self) -> bool:
        return self.keeps_pixels and _counts_to(self.channels, self.tensor.channels)


@dataclass(frozen=True, eq=False)
class Constant:
    values: np.ndarray  # [channels, height, width], any of which may be 1


@dataclass(frozen=True)
class Call:
    code: str  # a C expression of floats, with {0}, {1}, ... for the arguments
    arguments: tuple["Formula", ...]


@dataclass(frozen=True)
class Own:
    """In a layer's formula: the result of its convolution or pooling."""


OWN = Own()
Formula: TypeAlias = Call | Operand | Constant | Own | float
MAXIMUM, MINIMUM, SUM, PRODUCT = "fmaxf({0}, {1})", "fminf({0}, {1})", "({0} + {1})", "({0} * {1})"
SIGMOID = "sigmoid({0})"


def leaves(formula: Formula) -> Iterator[Formula]:
    if isinstance(formula, Call):
        for argument in formula.arguments:
            yield from leaves(argument)
    else:
        yield formula


def operands(formula: Formula) -> list[Operand]:
    return [leaf for leaf in leaves(formula) if isinstance(leaf, Operand)]


def substitute(formula: Formula, change: Callable[[Formula], Formula]) -> Formula:
    """The formula with `change` applied to each leaf."""
    if isinstance(formula, Call):
        return Call(formula.code, tuple(substitute(each, change) for each in formula.arguments))
    return change(formula)


def total(terms: list[Operand] | list[Formula]) -> Formula:
    return Call(SUM, (total(terms[:-1]), terms[-1])) if len(terms) > 1 else (terms or [0.0])[0]


def is_activation(formula: Formula) -> bool:
    """Whether it needs nothing but a value and its channel."""
    constants = [leaf.values for leaf in leaves(formula) if isinstance(leaf, Constant)]
    return not operands(formula) and all(each.shape[1:] == (1, 1) for each in constants)


@dataclass(frozen=True)
class Window:
    """Each is for down, then across."""

    size: tuple[int, ...] = (1, 1)
    strides: tuple[int, ...] = (1, 1)
    pads: tuple[int, ...] = (0, 0)  # top and left; the target's size implies the others
    dilations: tuple[int, ...] = (1, 1)

    @property
    def taps(self) -> int:
        return self.size[0] * self.size[1]


@dataclass(frozen=True)
class Span:
    """Consecutive chunks of a tensor."""

    tensor: Tensor
    first: int
    chunks: int


@dataclass(frozen=True, eq=False)
class Conv:
    """It reads its sources side by side, so a concatenation before it costs no copy."""

    target: Tensor
    sources: tuple[Span, ...]
    window: Window
    weights: np.ndarray  # [target channels, 8 × the sources' chunks, height, width]
    bias: np.ndarray
    formula: Formula = OWN
    gate: Tensor | None = None  # one pixel, which scales each channel of its one source


@dataclass(frozen=True, eq=False)
class Depthwise:
    """A window over each channel alone: a depthwise convolution, or pooling."""

    target: Tensor
    source: Tensor
    window: Window
    kind: Literal["filter", "max", "average"]  # pooling leaves the padding out
    filters: np.ndarray | None = None  # [taps + 1, channels]: the last row is the bias
    formula: Formula = OWN

    @property
    def float_sums(self) -> bool:
        """Sums in halves cost boxes before SiLU, and over more than nine taps."""
        return self.kind == "filter" and (
            max(self.window.size) > 3 or _calls(self.formula, SIGMOID)
        )


@dataclass(frozen=True, eq=False)
class Reduce:
    """The mean or the maximum of each channel, or the L2 norm of each pixel."""

    target: Tensor
    source: Tensor
    kind: Literal["mean", "max", "norm"]
    formula: Formula = OWN


@dataclass(frozen=True, eq=False)
class Map:
    """A formula alone."""

    target: Tensor
    formula: Formula


Layer: TypeAlias = Conv | Depthwise | Reduce | Map


def sources_of(layer: Layer) -> list[Tensor]:
    if isinstance(layer, Conv):
        return [span.tensor for span in layer.sources] + ([layer.gate] if layer.gate else [])
    return [] if isinstance(layer, Map) else [layer.source]


def reads_of(layer: Layer) -> list[Tensor]:
    return sources_of(layer) + [operand.tensor for operand in operands(layer.formula)]


@dataclass(frozen=True)
class Level:
    """Consecutive rows of an output: for each pixel of a feature map, those of its anchors."""

    height: int
    width: int
    cell_anchors: int
    pieces: list[Operand]  # their sum has cell_anchors × the output's columns as its channels


@dataclass(frozen=True)
class Network:
    input: Tensor
    layers: list[Layer]  # each after those it reads
    boxes: list[Level]
    scores: list[Level]


def _calls(formula: Formula, code: str) -> bool:
    return isinstance(formula, Call) and (
        formula.code == code or any(_calls(each, code) for each in formula.arguments)
    )


def _counts_to(table: np.ndarray, size: int) -> bool:
    return len(table) == size and bool((table == np.arange(size)).all())

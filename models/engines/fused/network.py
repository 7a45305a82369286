"""A network as the fused engine sees it: layers, and the steps of one kernel each that run them."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Self

from ssdserve.models.engines.fused.formulas import OWN, Formula, operands
from ssdserve.models.engines.fused.tensors import Operand, Tensor


@dataclass(frozen=True, eq=False)
class Layer:
    """It computes a value for each element of its target, and stores its formula of that value."""

    target: Tensor
    formula: Formula = field(default=OWN, kw_only=True)
    # Formulas that it takes as inputs, so that the arithmetic before it needs no kernel.
    prologue: tuple[Formula, ...] = field(default=(), kw_only=True)

    @property
    def inputs(self) -> list[Tensor]:
        """What it reads apart from its formulas, which must be halves."""
        return []

    @cached_property
    def reads(self) -> list[Tensor]:
        return self.inputs + [read.tensor for each in self.formulas for read in operands(each)]

    @property
    def formulas(self) -> tuple[Formula, ...]:
        return *self.prologue, self.formula

    def with_formulas(self, change: Callable[[Formula], Formula]) -> Self:
        return replace(
            self, formula=change(self.formula), prologue=tuple(map(change, self.prologue))
        )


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
    origins: dict[Tensor, frozenset[str]]  # the names of the graph's values that each holds


@dataclass(frozen=True)
class Destination:
    """Where a head writes: `run` chunks in each of its anchors' rows."""

    offset: int  # of its first chunk, within an image
    run: int
    row_chunks: int
    image_chunks: int


@dataclass(frozen=True, eq=False)
class Step:
    """A layer, or a convolution that feeds a depthwise layer through shared memory."""

    layer: Layer
    then: Layer | None = None
    stores_both: bool = False  # where others read the convolution too
    place: Destination | None = None  # of a head

    @property
    def last(self) -> Layer:
        return self.then or self.layer

    @property
    def reads(self) -> list[Tensor]:
        return self.layer.reads + (self.then.reads[1:] if self.then else [])

    @property
    def writes(self) -> list[Tensor]:
        """The tensors that later steps read."""
        return [self.layer.target] * self.stores_both + [self.last.target] * (not self.place)

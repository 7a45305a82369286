"""The elementwise arithmetic that ends every layer."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np

from ssdserve.models.engines.fused.tensors import Operand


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


def calls(formula: Formula, code: str) -> bool:
    return isinstance(formula, Call) and (
        formula.code == code or any(calls(each, code) for each in formula.arguments)
    )

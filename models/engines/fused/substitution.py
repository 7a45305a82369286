"""Writes one formula into another, through the rearrangement that lay between them."""

from dataclasses import replace
from functools import partial

import numpy as np

from ssdserve.models.engines.fused.formulas import (
    CHOICE,
    Constant,
    Formula,
    Reduction,
    call,
    constant,
    substitute,
)
from ssdserve.models.engines.fused.tensors import Operand, Read, read_of


def seen_through(formula: Formula, use: Read) -> Formula:
    """What `use` would read from a tensor that held this formula. If that has reductions, `use`
    must take each pixel from one pixel."""
    if use.is_whole:
        return formula
    inner_uses: dict[int, Read] = {}

    def move(part: Formula, use: Read) -> Formula | None:
        if isinstance(part, Reduction):
            if part.width not in inner_uses:
                inner_uses[part.width] = _whole_pixels(use, part.width)
            inner = inner_uses[part.width]
            if part not in reduced:
                argument = substitute(part.argument, partial(move, use=inner))
                reduced[part] = replace(part, argument=argument)
            return reduced[part]
        if isinstance(part, Operand) and isinstance(use, Operand):
            tables = zip(part.tables, use.tables, strict=True)
            return Operand(part.tensor, *(np.append(own, -1)[outer] for own, outer in tables))
        if isinstance(part, Read):
            return read_of(part.tensor, np.append(part.elements, np.int32(-1))[use.elements])
        if isinstance(part, Constant) and isinstance(use, Operand):
            values = part.values
            for axis, table in enumerate(use.tables):
                values = values.take(table, axis) if values.shape[axis] > 1 else values
            return constant(values)
        if isinstance(part, Constant):
            return constant(np.broadcast_to(part.values, use.tensor.shape).ravel()[use.elements])
        return None

    reduced: dict[Reduction, Reduction] = {}
    result = substitute(formula, partial(move, use=use))
    if isinstance(use, Operand) and min(table.min() for table in use.tables) >= 0:
        return result
    return call(CHOICE, constant(use.elements >= 0), result, 0.0)


def source_pixels(use: Read) -> np.ndarray | None:
    """[H, W]: the one pixel that each of its pixels comes from, if there is only one."""
    elements = use.elements
    pixels = np.where(elements < 0, -1, elements % use.tensor.pixels)
    top: np.ndarray = pixels.max(axis=0)
    return top if ((pixels == top) | (pixels < 0)).all() else None


def _whole_pixels(use: Read, channels: int) -> Read:
    tensor = replace(use.tensor, channels=channels)
    if isinstance(use, Operand):
        return replace(use, tensor=tensor, channels=np.arange(channels))
    pixels = source_pixels(use)
    assert pixels is not None
    starts = tensor.pixels * np.arange(channels, dtype=np.int32)[:, None, None]
    return read_of(tensor, np.where(pixels < 0, -1, starts + pixels))

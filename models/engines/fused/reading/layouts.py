"""Lays arrays of any shape out as feature maps, where possible as their inputs already lie.

A list of tokens thus keeps the height and width of the map that it was flattened from, and one that
joins several maps is computed map by map.
"""

from collections.abc import Callable, Sequence
from math import prod
from typing import TypeAlias

import numpy as np

from ssdserve.models.engines.fused.formulas import Formula, operands
from ssdserve.models.engines.fused.reading.views import Value, View, Views, moved, shape_of
from ssdserve.models.engines.fused.tensors import Operand, Tensor

_MOST_PARTS = 8
Layout: TypeAlias = list[np.ndarray]  # [C, H, W] arrays of places in the flattened array


def elementwise(views: Views, build: Callable[..., Formula], values: Sequence[Value]) -> Value:
    """`build` makes the formula from one for each of `values`."""
    shape = np.broadcast_shapes(*map(shape_of, values))
    if len(shape) == 4 and shape[0] == 1 and not any(isinstance(each, View) for each in values):
        terms = [
            Operand.of(each, shape[1:]) if isinstance(each, Tensor) else views.formula(each)
            for each in values
        ]
        return views.map(build(*terms), shape[1:])
    if result := _on_whole_tensors(views, build, values, shape):
        return result

    def formula_at(places: np.ndarray) -> Formula:
        def take(array: np.ndarray) -> np.ndarray:
            return np.broadcast_to(array, shape).ravel()[places]

        return build(
            *(
                views.formula(each if _is_scalar(each) else moved(each, take, views))
                for each in values
            )
        )

    options = []
    for layout in _layouts(views, values, shape):
        options.append([(places, formula_at(places)) for places in layout])
        reads = [read for _, formula in options[-1] for read in operands(formula)]
        if all(isinstance(read, Operand) for read in reads):
            del options[:-1]
            break
    numbers = np.empty(shape, np.int32)
    for places, formula in options[0]:
        numbers.ravel()[places] = views.numbers(views.map(formula, places.shape))[0]
    return View(numbers)


def by_rows(views: Views, rows: np.ndarray, compute: Callable[[View], Value]) -> np.ndarray:
    """Maps the numbers of rows, [..., length], to those of other rows. `compute` takes and gives a
    [1, C, H, W] with a row in each pixel."""
    flat = rows.reshape(-1, rows.shape[-1])
    layout = _in_place(views, flat[:, 0])
    if not layout or any(len(places) > 1 for places in layout):
        layout = [np.arange(len(flat)).reshape(1, -1, 1)]
    parts = [
        views.numbers(compute(View(flat[places].transpose(0, 3, 1, 2))))[0] for places in layout
    ]
    results = np.empty((len(flat), len(parts[0])), np.int32)
    for places, part in zip(layout, parts, strict=True):
        results[places[0]] = part.transpose(1, 2, 0)
    return results.reshape(*rows.shape[:-1], -1)


def _on_whole_tensors(
    views: Views, build: Callable[..., Formula], values: Sequence[Value], shape: tuple[int, ...]
) -> View | None:
    """A short cut, where all but the scalars are tensors of one shape, rearranged alike."""
    terms, lead = list[Formula](), None
    for value in values:
        if _is_scalar(value):
            terms.append(views.formula(value))
            continue
        if not isinstance(value, View) or value.numbers.shape != shape:
            return None
        tensor = views.owner(value.numbers.max())
        elements = value.numbers - views.start(tensor)
        lead = lead or (tensor.shape, elements)
        is_alike = tensor.shape == lead[0] and np.array_equal(elements, lead[1])
        if not is_alike or elements.size != prod(tensor.shape) or elements.min() < 0:
            return None
        terms.append(Operand.of(tensor))
    return lead and View(lead[1] + views.start(views.map(build(*terms), lead[0])))


def _is_scalar(value: Value) -> bool:
    return isinstance(value, np.ndarray) and value.size == 1


def _layouts(views: Views, values: Sequence[Value], shape: tuple[int, ...]) -> list[Layout]:
    """Best first."""
    size = prod(shape)
    leads = [e for e in values if not isinstance(e, np.ndarray) and prod(shape_of(e)) == size]
    layouts = [found for lead in leads if (found := _in_place(views, views.numbers(lead).ravel()))]
    if layouts:
        return sorted(layouts, key=lambda parts: (-max(each[0].size for each in parts), len(parts)))
    places = np.arange(size).reshape(shape)
    as_tokens = [places.reshape(-1, 1, *shape[-1:] or (1,)).transpose(2, 0, 1)]
    if len(shape) == 4 and shape[0] == 1:
        return [[places[0]], [places[0].transpose(2, 0, 1)], as_tokens]
    return [as_tokens, [places.reshape(1, -1, 1)]]


def _in_place(views: Views, numbers: np.ndarray) -> Layout:
    """The layout that they have. It is empty unless they are whole channels, each once."""
    located = views.locate(numbers) if numbers.min() >= 0 else {}
    layout = []
    for tensor, elements in located.items():
        places = np.full(prod(tensor.shape) + 1, -1)  # the last takes those of other tensors
        places[elements] = np.arange(len(numbers))
        planes = places[:-1].reshape(tensor.shape)
        layout.append(planes[planes[:, 0, 0] >= 0])
    is_exact = sum(part.size for part in layout) == len(numbers)
    is_whole = all(part.size and part.min() >= 0 for part in layout)
    return layout if is_exact and is_whole and len(layout) <= _MOST_PARTS else []

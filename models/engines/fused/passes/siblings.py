"""Joins convolutions that read the same input side by side, such as those of queries and keys."""

from dataclasses import replace
from functools import partial
from itertools import accumulate
from math import prod

import numpy as np

from ssdserve.models.engines.fused.convolution.layers import Conv
from ssdserve.models.engines.fused.formulas import (
    OWN,
    SUM,
    Constant,
    Formula,
    Operation,
    Own,
    call,
    constant,
    leaves,
    operands,
    substitute,
)
from ssdserve.models.engines.fused.layers.attention import Attention, TokenRows
from ssdserve.models.engines.fused.layers.sampling import Sampling
from ssdserve.models.engines.fused.network import Layer
from ssdserve.models.engines.fused.tensors import Operand, Read, Scattered, Span, Tensor

# Products by zero that are worth a launch, where one convolution reads only some of the input.
_MOST_WASTED_PRODUCTS = 50e6


def merge_siblings(
    layers: list[Layer], outputs: set[Tensor], origins: dict[Tensor, frozenset[str]]
) -> list[Layer]:
    """It adds each new tensor to `origins`."""
    whole = outputs | {tensor for layer in layers for tensor in _read_whole(layer)}
    families: dict[Tensor, list[Conv]] = {}  # by the first one's target
    for layer in layers:
        if isinstance(layer, Conv) and layer.target not in whole and _can_merge(layer):
            hosts = (first for first, convs in families.items() if _fits(layer, convs[0]))
            families.setdefault(next(hosts, layer.target), []).append(layer)

    merged: dict[Tensor, Conv] = {}
    places: dict[Tensor, tuple[Tensor, int]] = {}  # each part's new tensor, and first chunk there
    for first, convs in families.items():
        if len(convs) > 1:
            merged[first] = _side_by_side(convs)
            if all(conv.target in origins for conv in convs):
                names = (origins[conv.target] for conv in convs)
                origins[merged[first].target] = frozenset().union(*names)
            starts = accumulate((conv.target.chunks for conv in convs), initial=0)
            places |= {
                e.target: (merged[first].target, at) for e, at in zip(convs, starts, strict=False)
            }
    kept = [merged.get(e.target, e) for e in layers if e.target in merged or e.target not in places]
    return [_redirected(layer, places) for layer in kept]


def _read_whole(layer: Layer) -> list[Tensor]:
    """The inputs that it cannot read as a part of a wider tensor."""
    if isinstance(layer, Conv):
        return layer.inputs if layer.gate else []
    return [] if isinstance(layer, Attention | Sampling) else layer.inputs


def _can_merge(conv: Conv) -> bool:
    return (
        not conv.gate
        and not operands(conv.formula)
        and (
            _offset(conv) is not None
            or not any(isinstance(leaf, Constant) for leaf in leaves(conv.formula))
        )
    )


def _offset(conv: Conv) -> np.ndarray | None:
    """[C, H, W], if its formula only adds constants, as a position embedding leaves it."""
    match conv.formula:
        case Own():
            return np.zeros((conv.target.channels, 1, 1), np.float32)
        case Operation(code, (Own(), Constant(values))) if code == SUM:
            return values
    return None


def _fits(conv: Conv, host: Conv) -> bool:
    are_linear = _offset(conv) is not None and _offset(host) is not None
    shapes = {(each.window, each.target.shape[1:]) for each in (conv, host)}
    unread = host.weights[0].size - conv.weights[0].size
    return (
        len(shapes) == 1
        and (are_linear or conv.formula == host.formula)
        and len(set(host.sources)) == len(host.sources)
        and set(conv.sources) <= set(host.sources)
        and unread * prod(conv.target.shape) <= _MOST_WASTED_PRODUCTS
    )


def _side_by_side(convs: list[Conv]) -> Conv:
    host, (_, height, width) = convs[0], convs[0].target.shape
    target = Tensor(height, width, 8 * sum(conv.target.chunks for conv in convs))
    columns = dict(
        zip(host.sources, accumulate((8 * e.chunks for e in host.sources), initial=0), strict=False)
    )
    weights = np.zeros((target.channels, *host.weights.shape[1:]), np.float32)
    bias, row = np.zeros(target.channels, np.float32), 0
    offsets = (
        np.zeros(target.shape, np.float32)
        if any(e.formula != host.formula for e in convs)
        else None
    )
    for conv in convs:
        rows = slice(row, row + conv.target.channels)
        for span, part in conv.weights_by_source():
            weights[rows, columns[span] : columns[span] + 8 * span.chunks] += part
        bias[rows] = conv.bias
        if offsets is not None:
            offsets[rows] = _offset(conv)
        row += 8 * conv.target.chunks
    formula = host.formula if offsets is None else call(SUM, OWN, constant(offsets))
    return replace(host, target=target, weights=weights, bias=bias, formula=formula)


def _redirected(layer: Layer, places: dict[Tensor, tuple[Tensor, int]]) -> Layer:
    def span(old: Span) -> Span:
        tensor, first = places.get(old.tensor, (old.tensor, 0))
        return Span(tensor, first + old.first, old.chunks)

    def tokens(old: TokenRows) -> TokenRows:
        tensor, first = places.get(old.tensor, (old.tensor, 0))
        return replace(
            old, tensor=tensor, starts=tuple((p, first + chunk) for p, chunk in old.starts)
        )

    def read(old: Formula) -> Formula | None:
        if not isinstance(old, Read) or old.tensor not in places:
            return None
        tensor, first = places[old.tensor]
        if isinstance(old, Operand):
            return replace(old, tensor=tensor, channels=_shifted(old.channels, 8 * first))
        return Scattered(tensor, _shifted(old.elements, 8 * first * tensor.pixels))

    if isinstance(layer, Conv):
        layer = replace(layer, sources=tuple(map(span, layer.sources)))
    elif isinstance(layer, Sampling):
        layer = replace(layer, maps=tuple(replace(e, source=span(e.source)) for e in layer.maps))
    elif isinstance(layer, Attention):
        queries, keys, values = map(tokens, (layer.queries, layer.keys, layer.values))
        layer = replace(layer, queries=queries, keys=keys, values=values)
    return layer.with_formulas(partial(substitute, change=read))


def _shifted(table: np.ndarray, offset: int) -> np.ndarray:
    return np.where(table < 0, -1, table + offset)

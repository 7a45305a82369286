"""Lets the 1×1 convolutions that are a tensor's only readers read what it was made from."""

from dataclasses import replace
from itertools import permutations

import numpy as np

from ssdserve.models.engines.fused.convolution.layers import Conv
from ssdserve.models.engines.fused.formulas import (
    MIX,
    OWN,
    PRODUCT,
    SUM,
    Constant,
    Formula,
    Operation,
    Own,
    call,
    constant,
    substitute,
)
from ssdserve.models.engines.fused.layers.map import Map
from ssdserve.models.engines.fused.network import Layer
from ssdserve.models.engines.fused.tensors import Operand, Span, Tensor

# Past this many outputs in all, reading two tensors costs more than a kernel that adds them.
_MOST_DOUBLED_CHANNELS = 640


def bypass_linear_layers(layers: list[Layer], outputs: set[Tensor]) -> list[Layer]:
    by_target = {layer.target: layer for layer in layers}
    for tensor in reversed(list(by_target)):
        readers = [layer for layer in by_target.values() if tensor in layer.reads]
        convs = [
            each for each in readers if isinstance(each, Conv) and _reads_plainly(each, tensor)
        ]
        if tensor in outputs or len(convs) < len(readers):
            continue
        maker = by_target[tensor]
        if changed := _after_product(maker, convs) or _after_map(maker, convs):
            del by_target[tensor]
            by_target |= {conv.target: conv for conv in changed}
    return list(by_target.values())


def _reads_plainly(conv: Conv, tensor: Tensor) -> bool:
    return (
        conv.is_pointwise and conv.sources == (Span.of(tensor),) and conv.reads.count(tensor) == 1
    )


def _after_product(maker: Layer, convs: list[Conv]) -> list[Conv]:
    """If `maker` is a 1×1 convolution with no activation, and that saves arithmetic."""
    if not isinstance(maker, Conv) or not maker.is_pointwise or maker.formula != OWN or maker.gate:
        return []
    middle, depth = maker.weights.shape[:2]
    columns = sum(conv.target.channels for conv in convs)
    if depth * columns > middle * (depth + columns):
        return []
    return [
        replace(
            conv,
            sources=maker.sources,
            weights=np.tensordot(conv.weights[:, :middle, 0, 0], maker.weights, 1),
            bias=conv.bias + conv.weights[:, :middle, 0, 0] @ maker.bias,
        )
        for conv in convs
    ]


def _after_map(maker: Layer, convs: list[Conv]) -> list[Conv]:
    """If `maker` adds two tensors, such as tokens and their positions, or masks pixels."""
    if not isinstance(maker, Map) or not isinstance(formula := maker.formula, Operation):
        return []
    is_cheap = sum(conv.target.channels for conv in convs) <= _MOST_DOUBLED_CHANNELS
    for x, y in permutations(formula.arguments) if formula.code in (SUM, PRODUCT) else ():
        if not isinstance(x, Operand) or not x.is_whole:
            continue
        sources = (Span.of(x.tensor),)
        if formula.code == SUM and is_cheap and isinstance(y, Operand) and y.is_whole:
            both = *sources, Span.of(y.tensor)
            return [
                replace(e, sources=both, weights=np.tile(e.weights, (1, 2, 1, 1))) for e in convs
            ]
        if formula.code == SUM and is_cheap and isinstance(y, Constant):
            return [_ending(e, sources, call(SUM, OWN, _projected(y, e, x.shape))) for e in convs]
        if formula.code == PRODUCT and isinstance(y, Constant) and len(y.values) == 1:
            biases = [constant(conv.bias.reshape(-1, 1, 1)) for conv in convs]
            return [
                _ending(e, sources, call(MIX, b, OWN, y))
                for e, b in zip(convs, biases, strict=True)
            ]
    return []


def _projected(term: Constant, conv: Conv, shape: tuple[int, ...]) -> Formula:
    return constant(
        np.tensordot(conv.weights[:, : shape[0], 0, 0], np.broadcast_to(term.values, shape), 1)
    )


def _ending(conv: Conv, sources: tuple[Span, ...], own: Formula) -> Conv:
    formula = substitute(conv.formula, lambda part: own if isinstance(part, Own) else None)
    return replace(conv, sources=sources, formula=formula)

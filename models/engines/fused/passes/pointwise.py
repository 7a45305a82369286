"""Lets a 1×1 convolution do the work of the layer before it, whose result is then never stored."""

from dataclasses import replace
from itertools import permutations

import numpy as np

from ssdserve.models.engines.fused.convolution.layers import Conv
from ssdserve.models.engines.fused.formulas import OWN, PRODUCT, SUM, Formula, Operation
from ssdserve.models.engines.fused.layers.map import Map
from ssdserve.models.engines.fused.network import Layer
from ssdserve.models.engines.fused.passes.fusion import count_readers
from ssdserve.models.engines.fused.tensors import Operand, Span, Tensor

_MOST_FOLDED_CHUNKS = 4  # a deeper product costs more than the copy that it saves


def absorb_makers(layers: list[Layer], outputs: set[Tensor]) -> list[Layer]:
    readers, done = count_readers(layers, outputs), dict[Tensor, Layer]()
    for layer in layers:
        done[layer.target] = layer
        if not isinstance(layer, Conv) or not layer.is_pointwise:
            continue
        source = layer.sources[0].tensor
        alone = readers[source] == 1 and layer.reads.count(source) == 1
        if not alone or layer.sources != (Span.of(source),) or source not in done:
            continue
        if both := _with_gate(done[source], layer) or _with_projection(done[source], layer):
            done[layer.target] = both
            del done[source]
    return list(done.values())


def _with_gate(maker: Layer, conv: Conv) -> Conv | None:
    """If `maker` is the product that ends a squeeze-and-excite."""
    for values, gate in _arguments(maker.formula, PRODUCT) if isinstance(maker, Map) else []:
        if isinstance(values, Operand) and values.is_whole and isinstance(gate, Operand):
            same_channels = np.array_equal(gate.channels, values.channels)
            everywhere = not gate.rows.any() and not gate.columns.any()
            if same_channels and everywhere and gate.tensor.shape == (len(gate.channels), 1, 1):
                return replace(conv, sources=(Span.of(values.tensor),), gate=gate.tensor)
    return None


def _with_projection(maker: Layer, conv: Conv) -> Conv | None:
    """If `maker` is a shallow 1×1 convolution with no activation, and perhaps a residual."""
    if not isinstance(maker, Conv) or not maker.is_pointwise or maker.gate:
        return None
    residuals = [
        Span.of(other.tensor)
        for own, other in _arguments(maker.formula, SUM)
        if own == OWN and isinstance(other, Operand) and other.is_whole
    ]
    sources = (*maker.sources, *residuals)
    linear = residuals or maker.formula == OWN
    if not linear or sum(span.chunks for span in sources) > _MOST_FOLDED_CHUNKS:
        return None
    outer = conv.weights[:, : maker.target.channels, 0, 0]
    product = np.tensordot(outer, maker.weights, 1)
    weights = np.concatenate([product, *[conv.weights] * len(residuals)], axis=1)
    return replace(conv, sources=sources, weights=weights, bias=conv.bias + outer @ maker.bias)


def _arguments(formula: Formula, code: str) -> list[tuple[Formula, ...]]:
    """In both orders, if it is that call."""
    if isinstance(formula, Operation) and formula.code == code:
        return list(permutations(formula.arguments))
    return []

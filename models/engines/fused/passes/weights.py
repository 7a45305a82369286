"""Moves into a convolution's weights the linear work that follows it, before formulas are fused."""

from dataclasses import replace
from itertools import permutations

import numpy as np

from ssdserve.models.engines.fused.convolution.layers import Conv, Window
from ssdserve.models.engines.fused.formulas import SUM, Constant, Formula, Operation, operands
from ssdserve.models.engines.fused.layers.map import Map
from ssdserve.models.engines.fused.network import Layer
from ssdserve.models.engines.fused.passes.fusion import count_readers
from ssdserve.models.engines.fused.tensors import Operand, Span, Tensor


def fold_into_weights(layers: list[Layer], outputs: set[Tensor]) -> list[Layer]:
    readers, done = count_readers(layers, outputs), dict[Tensor, Layer]()
    for layer in layers:
        reads = operands(layer.formula) if isinstance(layer, Map) else []
        convs = [
            conv
            for read in reads
            if isinstance(conv := done.get(read.tensor), Conv) and readers[read.tensor] == 1
        ]
        if len(convs) == len(reads) and (merged := _merged(layer.formula, convs)):
            *copies, last = merged
            layer = replace(last, target=layer.target)
            done |= {copy.target: copy for copy in copies}
            for conv in convs:
                done.pop(conv.target, None)
        done[layer.target] = layer
    return list(done.values())


def _merged(formula: Formula, convs: list[Conv]) -> list[Layer]:
    """The convolution that does it all, after any copy that it needs."""
    terms = (
        formula.arguments
        if isinstance(formula, Operation) and formula.code == SUM
        else (formula, 0.0)
    )
    for first, second in permutations(terms):
        if not isinstance(first, Operand) or not first.keeps_pixels or not convs:
            continue
        if isinstance(second, float):
            return [_rearranged(convs[0], first.channels, second)]
        if isinstance(second, Constant) and second.values.shape[1:] == (1, 1):
            return [_rearranged(convs[0], first.channels, second.values.ravel())]
        if isinstance(second, Operand) and first.is_whole and second.is_whole:
            large, small = sorted(convs, key=lambda e: (-e.window.taps, e.window.strides))
            copies, small = _unstrided(small) if large.window == Window() else ([], small)
            return [*copies, both] if (both := _summed(large, small)) else []
    return []


def _unstrided(conv: Conv) -> tuple[list[Layer], Conv]:
    """A strided 1×1 convolution as a plain one, after a copy of the pixels that it reads."""
    (span, *others), strides = conv.sources, conv.window.strides
    rows, columns = (
        step * np.arange(n) for step, n in zip(strides, conv.target.shape[1:], strict=True)
    )
    is_inside = rows[-1] < span.tensor.height and columns[-1] < span.tensor.width
    if others or not is_inside or strides == (1, 1) or conv.window != Window(strides=strides):
        return [], conv
    channels = np.arange(span.tensor.channels)[8 * span.first :][: 8 * span.chunks]
    copy = Tensor(len(rows), len(columns), len(channels))
    read = Operand(span.tensor, channels, rows, columns)
    return [Map(copy, formula=read)], replace(conv, sources=(Span.of(copy),), window=Window())


def _rearranged(conv: Conv, channels: np.ndarray, bias: np.ndarray | float) -> Conv:
    """With those of its channels, or zeros, and a further bias."""
    if np.array_equal(channels, range(conv.target.channels)):
        return replace(conv, bias=conv.bias + bias)
    weights = conv.weights[channels] * (channels >= 0)[:, None, None, None]
    return replace(conv, weights=weights, bias=conv.bias[channels] * (channels >= 0) + bias)


def _summed(large: Conv, small: Conv) -> Conv | None:
    """If they read the same pixels, as the branches of a RepVGG block do, or have one window, as
    the last layer of a ResNet block and the projection beside it do."""
    outer, inner = large.window, small.window
    sides = {span.tensor.shape[1:] for span in large.sources + small.sources}
    if large.sources != small.sources and outer == inner and len(sides) == 1:
        weights = np.concatenate([large.weights, small.weights], axis=1)
        sources = large.sources + small.sources
        return replace(large, sources=sources, weights=weights, bias=large.bias + small.bias)
    if large.sources != small.sources or outer.strides != inner.strides:
        return None
    taps = [
        slice(a - b, a - b + n) for a, b, n in zip(outer.pads, inner.pads, inner.size, strict=True)
    ]
    is_inside = all(
        cut.start >= 0 and cut.stop <= n for cut, n in zip(taps, outer.size, strict=True)
    )
    if not is_inside or {*outer.dilations, *inner.dilations} != {1}:
        return None
    weights = large.weights.copy()
    weights[:, :, taps[0], taps[1]] += small.weights
    return replace(large, weights=weights, bias=large.bias + small.bias)

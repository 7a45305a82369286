"""Lets convolutions read tensors whose values pass fp16's range, and so are stored as floats."""

from collections.abc import Mapping
from dataclasses import replace
from math import ceil, log2

import numpy as np

from ssdserve.models.engines.fused.convolution.layers import Conv, Depthwise
from ssdserve.models.engines.fused.formulas import PRODUCT, call
from ssdserve.models.engines.fused.layers.map import Map
from ssdserve.models.engines.fused.network import Layer
from ssdserve.models.engines.fused.tensors import NotCovered, Operand, Tensor
from ssdserve.models.engines.large_values import LARGEST_HALF


def large_tensors(
    origins: Mapping[Tensor, frozenset[str]], peaks: Mapping[str, float]
) -> dict[Tensor, float]:
    """Each with its largest magnitude."""
    return {
        tensor: max(peaks.get(name, 0) for name in names)
        for tensor, names in origins.items()
        if names & peaks.keys()
    }


def shrink_inputs(layers: list[Layer], large: Mapping[Tensor, float]) -> list[Layer]:
    """A convolution reads a copy that is smaller by a power of two, and has larger weights."""
    result: list[Layer] = []
    copies: dict[Tensor, tuple[Tensor, float]] = {}
    for layer in layers:
        reads_large = any(tensor in large for tensor in layer.inputs)
        if reads_large and isinstance(layer, Conv) and not layer.gate:
            layer = _reading_copies(layer, copies)
        elif reads_large or (isinstance(layer, Depthwise) and layer.target in large):
            raise NotCovered(f"a {type(layer).__name__} layer's values pass fp16's range")
        result.append(layer)
        if (tensor := layer.target) in large:
            factor = 2.0 ** ceil(log2(large[tensor] / LARGEST_HALF))
            copies[tensor] = replace(tensor), factor
            formula = call(PRODUCT, Operand.of(tensor), 1 / factor)
            result.append(Map(copies[tensor][0], formula=formula))
    return result


def _reading_copies(conv: Conv, copies: Mapping[Tensor, tuple[Tensor, float]]) -> Conv:
    sources, factors = [], []
    for span in conv.sources:
        tensor, factor = copies.get(span.tensor, (span.tensor, 1.0))
        sources.append(replace(span, tensor=tensor))
        factors += [factor] * (8 * span.chunks)
    weights = conv.weights * np.array(factors, np.float32)[:, None, None]
    return replace(conv, sources=tuple(sources), weights=weights)

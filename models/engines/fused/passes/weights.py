"""Moves into a convolution's weights what a map after it would do."""

from dataclasses import replace

import numpy as np

from ssdserve.models.engines.fused.convolution.layers import Conv
from ssdserve.models.engines.fused.formulas import OWN, SUM, Call, Constant, Formula, operands
from ssdserve.models.engines.fused.layers.map import Map
from ssdserve.models.engines.fused.network import Layer
from ssdserve.models.engines.fused.passes.fusion import count_readers
from ssdserve.models.engines.fused.tensors import Operand, Tensor


def fold_into_weights(layers: list[Layer], outputs: set[Tensor]) -> list[Layer]:
    readers, done = count_readers(layers, outputs), dict[Tensor, Layer]()
    for layer in layers:
        done[layer.target] = layer
        reads = operands(layer.formula) if isinstance(layer, Map) else []
        if len(reads) != 1 or not isinstance(read := reads[0], Operand) or not read.keeps_pixels:
            continue
        conv = done.get(read.tensor)
        if not isinstance(conv, Conv) or conv.formula != OWN or readers[read.tensor] > 1:
            continue
        if (bias := _added(layer.formula, read)) is not None:
            del done[read.tensor]
            is_filled = read.channels >= 0
            done[layer.target] = replace(
                conv,
                target=layer.target,
                weights=conv.weights[read.channels] * is_filled[:, None, None, None],
                bias=conv.bias[read.channels] * is_filled + bias,
            )
    return list(done.values())


def _added(formula: Formula, read: Operand) -> np.ndarray | float | None:
    """For each channel, if the formula only adds that to `read`, which may reorder them."""
    if formula is read:
        return 0.0
    if isinstance(formula, Call) and formula.code == SUM and read in formula.arguments:
        (other,) = (each for each in formula.arguments if each is not read)
        if isinstance(other, Constant) and other.values.shape[1:] == (1, 1):
            return other.values.ravel()
        return other if isinstance(other, float) else None
    return None

"""Stores in 8 bits the tensors that a bundle has scales for, and multiplies them as integers."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields, is_dataclass, replace
from typing import Any

import numpy as np

from ssdserve.models.engines.fused.convolution.layers import Conv, Depthwise
from ssdserve.models.engines.fused.formulas import MAXIMUM, MINIMUM, OWN, call
from ssdserve.models.engines.fused.kernel.formula_code import HALF_MAX, as_clamp
from ssdserve.models.engines.fused.network import Layer, Step
from ssdserve.models.engines.fused.tensors import ElementType, Span, Tensor
from ssdserve.models.quantisation.scales import Scale, round_weights

Origins = Mapping[Tensor, frozenset[str]]


@dataclass(frozen=True)
class ScaleGroup:
    """Values, and all the convolutions that read them. A convolution's sources have one type, and
    a tensor is stored once, so a group is in int8 as a whole or not at all."""

    values: frozenset[str]
    convs: tuple[Conv, ...]


def find_groups(steps: Sequence[Step], origins: Origins) -> list[ScaleGroup]:
    """Those that could be in int8."""
    layers = [step.layer for step in steps]
    made = {tensor for step in steps for tensor in step.writes}
    barred = {tensor for layer in layers if not _reads_bytes(layer) for tensor in layer.inputs}
    groups: list[ScaleGroup] = []
    for conv in (layer for layer in layers if isinstance(layer, Conv)):
        # A tensor with no origin still ties its readers together.
        values = frozenset().union(*(origins.get(t, {f"?{id(t)}"}) for t in conv.inputs))
        tied = [group for group in groups if group.values & values]
        groups = [group for group in groups if not group.values & values]
        convs = (*(each for group in tied for each in group.convs), conv)
        groups.append(ScaleGroup(values.union(*(group.values for group in tied)), convs))
    usable = (made & origins.keys()) - barred
    return [group for group in groups if all(usable.issuperset(c.inputs) for c in group.convs)]


def to_int8(steps: Sequence[Step], origins: Origins, scales: Mapping[str, Scale]) -> list[Step]:
    groups = [group for group in find_groups(steps, origins) if group.values <= scales.keys()]
    convs = {conv for group in groups for conv in group.convs}
    by_tensor = {
        tensor: Scale.covering(scales[name] for name in sorted(origins[tensor]))
        for conv in convs
        for tensor in conv.inputs
    }
    steps = [
        _clamped_to_one(replace(step, layer=_in_integers(step.layer, by_tensor)))
        if isinstance(step.layer, Conv) and step.layer in convs
        else step
        for step in steps
    ]
    swaps = {id(t): replace(t, type=_element_type(scale)) for t, scale in by_tensor.items()}
    return list(_swapped(tuple(steps), swaps))


def _reads_bytes(layer: Layer) -> bool:
    return isinstance(layer, Depthwise) or (isinstance(layer, Conv) and not layer.gate)


def _element_type(scale: Scale) -> ElementType:
    bits = np.float32(scale.step).view(np.uint32)
    return ElementType(f"Byte<{bits:#x}, {scale.zero}>", np.uint8, 8, scale.zero, scale.step)


def _in_integers(conv: Conv, scales: Mapping[Tensor, Scale]) -> Conv:
    """The tensor cores read two chunks at a time, so a span may grow, with weights of zero."""
    spans, parts, by_channel = [], [], []
    for span, weights in conv.weights_by_source():
        before, after = span.first % 2, (span.first + span.chunks) % 2
        spans.append(span := Span(span.tensor, span.first - before, before + span.chunks + after))
        parts.append(np.pad(weights, ((0, 0), (8 * before, 8 * after), (0, 0), (0, 0))))
        scale, means = scales[span.tensor], np.zeros(8 * (span.tensor.chunks + 1))
        if len(scale.means) == span.tensor.channels:
            means[: len(scale.means)] = scale.means
        read = means[8 * span.first :][: 8 * span.chunks]
        by_channel += [(scale.step, scale.zero, mean) for mean in read]
    weights, (steps, zeros, means) = np.concatenate(parts, axis=1), np.transpose(by_channel)
    rounded = round_weights(weights.reshape(*weights.shape[:2], -1), steps, means)
    bias = conv.bias + rounded.drift - rounded.scales * (rounded.integers.sum(axis=2) @ zeros)
    integers = rounded.integers.reshape(weights.shape)
    return replace(conv, sources=tuple(spans), weights=integers, bias=bias, scales=rounded.scales)


def _clamped_to_one(step: Step) -> Step:
    """A clamp from 0 to 1 is free where a sum is scaled, so ReLU6 gives its 6 to the filter."""
    conv, after = step.layer, step.then
    assert isinstance(conv, Conv) and conv.scales is not None
    low, high = as_clamp(conv.formula) or (-HALF_MAX, HALF_MAX)
    if not isinstance(after, Depthwise) or after.filters is None or step.stores_both:
        return step
    if low != 0 or not 1 < high < HALF_MAX:
        return step
    unit = call(MINIMUM, call(MAXIMUM, OWN, 0.0), 1.0)
    conv = replace(conv, scales=conv.scales / high, bias=conv.bias / high, formula=unit)
    filters = np.concatenate([after.filters[:-1] * high, after.filters[-1:]])
    return replace(step, layer=conv, then=replace(after, filters=filters))


def _swapped(thing: Any, swaps: dict[int, Any]) -> Any:
    """A step, or any part of one, with tensors replaced by their `id`. What was shared stays so."""
    if id(thing) not in swaps:
        if isinstance(thing, tuple):
            swaps[id(thing)] = tuple(_swapped(each, swaps) for each in thing)
        elif is_dataclass(thing) and not isinstance(thing, type | Tensor):
            parts = {f.name: _swapped(getattr(thing, f.name), swaps) for f in fields(thing)}
            swaps[id(thing)] = replace(thing, **parts)
    return swaps.get(id(thing), thing)

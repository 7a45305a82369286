"""Groups a network's layers into steps of one kernel each. It needs no GPU."""

from collections import Counter
from dataclasses import dataclass, replace

import numpy as np

from ssdserve.models.bundle import Bundle
from ssdserve.models.engines.fused.convolution.layers import Conv, Depthwise, Window
from ssdserve.models.engines.fused.formulas import is_activation
from ssdserve.models.engines.fused.layers.map import Map
from ssdserve.models.engines.fused.network import Layer, Network, Step
from ssdserve.models.engines.fused.passes.fusion import count_readers, drop_unread, fuse_formulas
from ssdserve.models.engines.fused.passes.heads import FusedHeads, make_heads
from ssdserve.models.engines.fused.passes.int8 import Origins, to_int8
from ssdserve.models.engines.fused.passes.linear import bypass_linear_layers
from ssdserve.models.engines.fused.passes.overflow import large_tensors, shrink_inputs
from ssdserve.models.engines.fused.passes.pointwise import absorb_makers
from ssdserve.models.engines.fused.passes.precision import widen
from ssdserve.models.engines.fused.passes.siblings import merge_siblings
from ssdserve.models.engines.fused.passes.weights import fold_into_weights
from ssdserve.models.engines.fused.reading.reader import read_network
from ssdserve.models.engines.fused.tensors import (
    FLOAT16,
    FLOAT32,
    ElementType,
    NotCovered,
    Span,
    Tensor,
    ceil_div,
)
from ssdserve.models.engines.large_values import large_values_of
from ssdserve.models.quantisation.scales import scales_of


@dataclass(frozen=True)
class Plan:
    input: Tensor  # one chunk a "pixel", which holds `input_packing` real ones
    input_packing: int
    steps: tuple[Step, ...]
    # The output has a row an anchor: its scores, and its box from `box_column` on.
    row_chunks: int
    box_column: int
    row_type: ElementType
    origins: Origins


def make_plan(bundle: Bundle) -> Plan:
    manifest, peaks = bundle.manifest, large_values_of(bundle)
    if manifest.precision == "fp32" and not peaks:
        raise NotCovered(f"the bundle asks for {manifest.precision}")
    network = read_network(bundle.network, manifest.input.height, manifest.input.width)
    large = large_tensors(network.origins, peaks)
    layers, heads = _fuse(network, set(large))
    # A transformer's boxes are whole positions, which halves would round to a 2,000th of the image.
    row_type = FLOAT16 if bundle.anchors.size else FLOAT32
    exact = {*large, *(heads.places if row_type is FLOAT32 else ())}
    layers, floats = widen(shrink_inputs(layers, large), exact)
    places = {(floats[t] if t in exact else t): place for t, place in heads.places.items()}
    layers = drop_unread(layers, set(places))
    readers = count_readers(layers, set())
    packing, images, layers = _pack_input(network.input, layers, readers)
    steps = [replace(s, place=places.get(s.last.target)) for s in _join(layers, readers)]
    if manifest.precision == "int8":
        steps = to_int8(steps, network.origins, scales_of(bundle))
    rows = heads.row_chunks, heads.box_column, row_type
    return Plan(images, packing, tuple(steps), *rows, network.origins)


def describe_engine(bundle: Bundle) -> str:
    """What `--engine auto` picks on a card that has the fused engine, and why if it is not that."""
    try:
        make_plan(bundle)
    except NotCovered as reason:
        return f"ONNX Runtime, not the fused engine: {reason}"
    return "fused"


def _fuse(network: Network, large: set[Tensor]) -> tuple[list[Layer], FusedHeads]:
    """The passes that remove layers. A convolution's sum is rounded to a half before its formula,
    so one whose sums are `large` takes none."""
    outputs = {piece.tensor for level in network.scores + network.boxes for piece in level.pieces}
    if outputs & large:
        raise NotCovered("its outputs pass fp16's range")
    layers = fold_into_weights(drop_unread(network.layers, outputs), outputs)
    sums = {layer.target for layer in layers if not isinstance(layer, Map)} & large
    layers = fuse_formulas(layers, outputs | sums)
    heads = make_heads(network.scores, network.boxes, layers)
    layers = fuse_formulas(layers + heads.layers, {*heads.places, *sums})
    kept = {*heads.places, *large}
    layers = bypass_linear_layers(absorb_makers(layers, kept), kept)
    return merge_siblings(layers, kept, network.origins), heads


def _join(layers: list[Layer], readers: Counter[Tensor]) -> list[Step]:
    """A depthwise layer joins the convolution before it, not the one after: that way the widest
    tensors, those before a stride of 2, never reach memory."""
    steps: dict[Tensor, Step] = {}
    order = {layer.target: index for index, layer in enumerate(layers)}
    for layer in layers:
        if isinstance(layer, Depthwise) and (before := steps.get(layer.source)) and not before.then:
            ready = all(order.get(each, -1) < order[layer.source] for each in layer.reads[1:])
            shared = readers[layer.source] > 1
            if ready and _can_join(before.layer, layer, shared):
                steps[layer.source] = Step(before.layer, layer, stores_both=shared)
                continue
        steps[layer.target] = Step(layer)
    return list(steps.values())


def _can_join(conv: Layer, depthwise: Depthwise, shared: bool) -> bool:
    """The kernel computes only the pixels that `depthwise` reads; others may need them all."""
    window, sides = depthwise.window, (depthwise.source.shape[1:], depthwise.target.shape[1:])
    axes = zip(window.size, window.strides, window.pads, *sides, strict=True)
    return (
        isinstance(conv, Conv)
        and depthwise.target.type is FLOAT16
        and depthwise.chunks is None
        and is_activation(conv.formula)
        and window.dilations == (1, 1)
        and all(
            stride <= size <= 5
            and 0 <= pad < size
            and (not shared or (target - 1) * stride - pad + size >= source)
            for size, stride, pad, source, target in axes
        )
    )


def _pack_input(
    images: Tensor, layers: list[Layer], readers: Counter[Tensor]
) -> tuple[int, Tensor, list[Layer]]:
    """A stem of even stride reads two pixels of 4 channels as one of 8, which halves its input."""
    stem, *rest = layers
    if readers[images] > 1 or not isinstance(stem, Conv) or stem.reads != [images]:
        return 1, images, layers
    window = stem.window
    if window.strides[1] % 2 or window.dilations[1] > 1:
        return 1, images, layers
    (height, width), shift = window.size, window.pads[1] % 2
    weights = np.pad(stem.weights[:, :4], ((0, 0), (0, 0), (0, 0), (shift, (shift + width) % 2)))
    weights = weights.reshape(len(weights), 4, height, -1, 2).transpose(0, 4, 1, 2, 3)
    weights = weights.reshape(len(weights), 8, height, -1)
    paired = Tensor(images.height, ceil_div(images.width, 2), 8)
    window = Window(
        weights.shape[2:],
        (window.strides[0], window.strides[1] // 2),
        (window.pads[0], (window.pads[1] + shift) // 2),
        window.dilations,
    )
    stem = replace(stem, sources=(Span(paired, 0, 1),), window=window, weights=weights)
    return 2, paired, [stem, *rest]

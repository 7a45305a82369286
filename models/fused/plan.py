"""Groups a network's layers into steps of one kernel each, and fixes the layouts at both ends."""

from collections import Counter
from dataclasses import dataclass, replace

import numpy as np

from ssdserve.models.fused.layers import Layer, Network, NotCovered, Tensor


@dataclass(frozen=True)
class HeadPlace:
    """Where a head writes: `run` chunks in each of its anchors' rows of the output."""

    offset: int  # of its first chunk, within an image
    run: int
    row_chunks: int
    image_chunks: int


@dataclass(frozen=True, eq=False)
class Step:
    """A convolution, a depthwise layer, or the one feeding the other through shared memory."""

    conv: Layer | None
    depthwise: Layer | None = None
    stores_conv: bool = True  # false where only the depthwise layer reads it
    head: HeadPlace | None = None

    @property
    def reads(self) -> list[Tensor]:
        first = self.conv or self.depthwise
        assert first
        return [first.source, first.residual] if first.residual else [first.source]

    @property
    def writes(self) -> list[Tensor]:
        """The tensors that later steps read."""
        conv = self.conv if self.stores_conv and not self.head else None
        return [layer.target for layer in (conv, self.depthwise) if layer]


@dataclass(frozen=True)
class Plan:
    input: Tensor  # one chunk a "pixel", which holds `input_packing` real ones
    input_packing: int
    steps: tuple[Step, ...]
    # The output has a row an anchor: its scores, and its box from `box_column` on.
    row_chunks: int
    box_column: int


def make_plan(network: Network, anchors: int, columns: int) -> Plan:
    packing, images, layers = _pack_input(network)
    readers = Counter(tensor for each in layers for tensor in (each.source, each.residual))
    readers.update(network.boxes + network.scores)
    makers = {layer.target: layer for layer in layers}
    pairs = _head_pairs(network, makers, readers, anchors, columns)

    # Where every pair of heads can share a kernel, a box fits in the slack after its scores.
    merged = all(_same_window(*pair) for pair in pairs)
    box_column = _round_up(columns, 4 if merged else 8)
    row_chunks = _round_up(box_column + 4, 8) // 8
    heads: list[Step] = []
    offset = 0
    for boxes, scores in pairs:
        parts = [(scores, 0), (boxes, box_column)]
        for group in [parts] if merged else [parts[:1], parts[1:]]:
            layer, run = _head_layer(group, boxes.target.channels // 4)
            place = HeadPlace(offset + group[0][1] // 8, run, row_chunks, anchors * row_chunks)
            heads.append(Step(layer, head=place))
        offset += _anchors_of(boxes) * row_chunks

    body = [layer for layer in layers if layer.target not in network.boxes + network.scores]
    return Plan(images, packing, (*_fuse(body, readers), *heads), row_chunks, box_column)


def _fuse(layers: list[Layer], readers: Counter) -> list[Step]:
    """A depthwise layer joins the convolution before it, not the one after: that way the widest
    tensors, those before a stride of 2, never reach memory."""
    steps: dict[Tensor, Step] = {}
    for layer in layers:
        before = steps.get(layer.source)
        if not layer.depthwise:
            steps[layer.target] = Step(layer)
        elif before and before.conv and not before.depthwise and _can_join(before.conv, layer):
            steps[layer.source] = Step(before.conv, layer, stores_conv=readers[layer.source] > 1)
        else:
            steps[layer.target] = Step(None, layer)
    return list(steps.values())


def _can_join(conv: Layer, depthwise: Layer) -> bool:
    """The fused kernel computes only the pixels that `depthwise` reads, so it must read all."""
    stride, (top, left), target = depthwise.strides[0], depthwise.pads, depthwise.target
    return (
        conv.residual is None
        and stride <= 2
        and (target.height - 1) * stride - top + 3 >= conv.target.height
        and (target.width - 1) * stride - left + 3 >= conv.target.width
    )


def _pack_input(network: Network) -> tuple[int, Tensor, list[Layer]]:
    """A stem of even stride reads two pixels of 4 channels as one of 8, which halves its input."""
    images, (stem, *rest) = network.input, network.layers
    shared = any(images in (layer.source, layer.residual) for layer in rest)
    if shared or stem.depthwise or stem.residual or stem.strides[1] % 2:
        return 1, images, [stem, *rest]
    channels, _, height, width = stem.weights.shape
    shift = stem.pads[1] % 2
    weights = np.pad(stem.weights, ((0, 0), (0, 1), (0, 0), (shift, (shift + width) % 2)))
    weights = weights.reshape(channels, 4, height, -1, 2).transpose(0, 4, 1, 2, 3)
    paired = replace(images, width=-(-images.width // 2), channels=8)
    stem = replace(
        stem,
        source=paired,
        weights=weights.reshape(channels, 8, height, -1),
        strides=(stem.strides[0], stem.strides[1] // 2),
        pads=(stem.pads[0], (stem.pads[1] + shift) // 2),
    )
    return 2, paired, [stem, *rest]


def _head_pairs(
    network: Network, makers: dict[Tensor, Layer], readers: Counter, anchors: int, columns: int
) -> list[tuple[Layer, Layer]]:
    for tensor in network.boxes + network.scores:
        layer = makers.get(tensor)
        if layer is None or layer.depthwise or layer.residual or readers[tensor] > 1:
            raise NotCovered("a head is not a plain convolution of its own")
    pairs = [
        (makers[boxes], makers[scores])
        for boxes, scores in zip(network.boxes, network.scores, strict=False)
    ]
    expected = tuple(
        replace(
            boxes.target, name=scores.target.name, channels=boxes.target.channels // 4 * columns
        )
        for boxes, scores in pairs
    )
    if expected != network.scores or sum(_anchors_of(boxes) for boxes, _ in pairs) != anchors:
        raise NotCovered("its box and score heads do not pair up with the anchors")
    return pairs


def _same_window(first: Layer, second: Layer) -> bool:
    def window(layer: Layer) -> tuple:
        return layer.source, layer.weights.shape[1:], layer.strides, layer.pads, layer.clamp

    return window(first) == window(second)


def _head_layer(parts: list[tuple[Layer, int]], cell_anchors: int) -> tuple[Layer, int]:
    """One convolution whose channels are, for each anchor of a cell, a run of whole chunks that
    holds each of `parts` at its column. Also the length of that run."""
    (first, start), (last, last_column) = parts[0], parts[-1]
    width = _round_up(last_column - start + last.target.channels // cell_anchors, 8)
    window = first.weights.shape[1:]
    weights = np.zeros((cell_anchors, width, *window), np.float32)
    bias = np.zeros((cell_anchors, width), np.float32)
    for layer, column in parts:
        span = slice(column - start, column - start + layer.target.channels // cell_anchors)
        weights[:, span] = layer.weights.reshape(cell_anchors, -1, *window)
        bias[:, span] = layer.bias.reshape(cell_anchors, -1)
    target = replace(first.target, channels=bias.size)
    return replace(
        first, target=target, weights=weights.reshape(-1, *window), bias=bias.ravel()
    ), width // 8


def _anchors_of(boxes: Layer) -> int:
    return boxes.target.height * boxes.target.width * (boxes.target.channels // 4)


def _round_up(value: int, multiple: int) -> int:
    return -(-value // multiple) * multiple

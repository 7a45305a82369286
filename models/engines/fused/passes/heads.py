"""The layers that write the output: a row an anchor, with its scores and then its box."""

from dataclasses import dataclass, replace

import numpy as np

from ssdserve.models.engines.fused.convolution.layers import Conv
from ssdserve.models.engines.fused.formulas import Constant, leaves, total
from ssdserve.models.engines.fused.layers.map import Map
from ssdserve.models.engines.fused.network import Destination, Layer, Level
from ssdserve.models.engines.fused.tensors import Operand, Tensor, ceil_div

_MANY_ANCHORS = 1000


@dataclass(frozen=True)
class FusedHeads:
    layers: list[Layer]
    places: dict[Tensor, Destination]
    row_chunks: int
    box_column: int


def make_heads(scores: list[Level], boxes: list[Level], layers: list[Layer]) -> FusedHeads:
    makers = {layer.target: layer for layer in layers}
    columns, box_columns = _columns(scores[0]), _columns(boxes[0])
    # Where each level's two heads can share a kernel, a box fits in the slack after its scores.
    merged = list(map(_cells, scores)) == list(map(_cells, boxes)) and all(
        _one_conv(first.pieces + second.pieces, makers)
        for first, second in zip(scores, boxes, strict=True)
    )
    box_column = 4 * ceil_div(columns, 4) if merged else 8 * ceil_div(columns, 8)
    row_chunks = ceil_div(box_column + box_columns, 8)
    anchors = sum(int(np.prod(_cells(level))) for level in scores)
    # Otherwise each kernel writes whole sectors of 32 bytes, or L2 would first fetch the rest.
    if by_sectors := not merged and anchors >= _MANY_ANCHORS:
        box_column = 16 * ceil_div(columns, 16)
        row_chunks = box_column // 8 + 2 * ceil_div(box_columns, 16)
    parts = [(scores, 0), (boxes, box_column)]

    heads = FusedHeads([], {}, row_chunks, box_column)
    for group in [parts] if merged else [parts[:1], parts[1:]]:
        start, row = group[0][1], 0
        width = group[-1][1] + _columns(group[-1][0][0]) - start
        width += -width % 16 * by_sectors
        run = ceil_div(width, 8)
        for index, level in enumerate(group[0][0]):
            channels = (level.cell_anchors - 1) * 8 * run + width
            pieces = [
                _spread(piece, level.cell_anchors, column - start, 8 * run, channels)
                for levels, column in group
                for piece in levels[index].pieces
            ]
            target = Tensor(level.height, level.width, channels)
            heads.layers.append(_head(target, pieces, makers))
            offset = row * row_chunks + start // 8
            heads.places[target] = Destination(offset, run, row_chunks, anchors * row_chunks)
            row += int(np.prod(_cells(level)))
    return heads


def _cells(level: Level) -> tuple[int, int, int]:
    return level.height, level.width, level.cell_anchors


def _columns(level: Level) -> int:
    return len(level.pieces[0].channels) // level.cell_anchors


def _spread(piece: Operand, cell_anchors: int, column: int, pitch: int, channels: int) -> Operand:
    """The piece with each anchor's channels at `column` of a run of its own."""
    own = piece.channels.reshape(cell_anchors, -1)
    spread = np.pad(own, ((0, 0), (column, pitch - column - own.shape[1])), constant_values=-1)
    return replace(piece, channels=spread.ravel()[:channels])


def _one_conv(pieces: list[Operand], makers: dict[Tensor, Layer]) -> list[Conv]:
    """The convolutions that make the pieces, if they differ only in their weights."""
    convs = [layer for piece in pieces if isinstance(layer := makers.get(piece.tensor), Conv)]
    if len(convs) < len(pieces) or not all(piece.keeps_pixels for piece in pieces):
        return []
    alike = len({(conv.sources, conv.window, conv.formula) for conv in convs}) == 1
    plain = not any(isinstance(leaf, Constant | Operand) for leaf in leaves(convs[0].formula))
    return convs if alike and plain else []


def _head(target: Tensor, pieces: list[Operand], makers: dict[Tensor, Layer]) -> Layer:
    """A convolution with its channels in the output's order, or failing that, a copy."""
    if not (convs := _one_conv(pieces, makers)):
        return Map(target, formula=total(pieces))
    weights = np.zeros((target.channels, *convs[0].weights.shape[1:]), np.float32)
    bias = np.zeros(target.channels, np.float32)
    for piece, conv in zip(pieces, convs, strict=True):
        filled = piece.channels >= 0
        weights[filled] = conv.weights[piece.channels[filled]]
        bias[filled] = conv.bias[piece.channels[filled]]
    return replace(convs[0], target=target, weights=weights, bias=bias)

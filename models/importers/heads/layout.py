"""Gives a network's heads one layout, whatever the exporter made of them."""

from math import prod

import numpy as np
import onnx

from ssdserve.models.importers import graph
from ssdserve.models.importers.graph import Builder, Session, attribute, floats
from ssdserve.models.importers.structure import origins


def straighten_head(model: onnx.ModelProto, head: str, shapes: dict[str, graph.Shape]) -> None:
    """Rewrites a head as Transpose, Reshape and Concat, if its rows run layer, row, column, shape.

    Where each value goes is learnt by sending numbered values through. A head in any other
    order is left as it is, which is as right and only slower.
    """
    maps = origins(graph.producers(model.graph), head)
    if any(len(shapes.get(name, ())) != 4 for name in maps):
        return
    starts = np.cumsum([0, *(prod(shapes[name]) for name in maps)])
    numbered = [
        np.arange(start, end, dtype=np.float32).reshape(shapes[name])
        for name, start, end in zip(maps, starts, starts[1:], strict=False)
    ]
    tail = graph.cut(model, [floats(name, shapes[name]) for name in maps], [head])
    table = Session(tail)(*numbered)[0][0].astype(np.int64)
    layer_of_row = np.searchsorted(starts, table[:, 0], side="right") - 1
    if (np.diff(layer_of_row) < 0).any():
        return

    builder, makers, columns = Builder(model), graph.producers(model.graph), table.shape[1]
    parts = []
    for layer, name in enumerate(maps):
        rows = table[layer_of_row == layer] - starts[layer]
        channels = _channels_of_a_cell(rows, shapes[name])
        if channels is None:
            return
        if not np.array_equal(channels, np.arange(shapes[name][1])):
            if makers[name].op_type != "Conv" or attribute(makers[name], "group") != 1:
                return
            name = _with_channels(builder, makers[name], channels)
        cells = builder.add("Transpose", name, perm=[0, 2, 3, 1])
        parts.append(builder.add("Reshape", cells, np.array([-1, len(rows), columns], np.int64)))
    makers[head].output[0] = f"{head}/unused"
    builder.add("Concat", *parts, axis=1, output=head)


def _channels_of_a_cell(rows: np.ndarray, shape: graph.Shape) -> np.ndarray | None:
    """The channels that `rows` take from each cell in turn, if they do just that."""
    cells = shape[2] * shape[3]
    if not len(rows) or len(rows) % cells:
        return None
    taken = rows.reshape(cells, -1)
    channels = taken[0] // cells
    within = (channels >= 0).all() and (channels < shape[1]).all()
    regular = np.array_equal(taken, channels * cells + np.arange(cells)[:, None])
    return channels if within and regular else None


def _with_channels(builder: Builder, conv: onnx.NodeProto, channels: np.ndarray) -> str:
    """A copy of a convolution that computes only these channels, in this order."""
    values = graph.constants(builder.graph)
    weights, bias = (values[name][channels] for name in conv.input[1:])
    attributes = {each.name: attribute(conv, each.name) for each in conv.attribute}
    return builder.add("Conv", conv.input[0], weights, bias, **attributes)

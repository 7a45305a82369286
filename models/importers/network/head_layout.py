"""Gives a network's heads one layout, whatever the exporter made of them."""

from itertools import groupby

import numpy as np
import onnx

from ssdserve.models.importers import graph
from ssdserve.models.importers.graph import Builder, Session, attribute
from ssdserve.models.importers.heads.tail import Numbering
from ssdserve.models.importers.structure import origins


def straighten_head(model: onnx.ModelProto, head: str, shapes: dict[str, graph.Shape]) -> None:
    """Rewrites a head as Transpose, Reshape and Concat, if its rows run layer, row, column, shape.

    Where each value goes is learnt by sending numbered values through. A head in any other
    order is left as it is, which is as right and only slower.
    """
    makers = graph.producers(model.graph)
    names = origins(makers, head)
    if any(len(shapes.get(name, ())) != 4 or name not in makers for name in names):
        return
    maps = Numbering({name: shapes[name] for name in names})
    inputs = [graph.doubles(name, shapes[name]) for name in names]
    numbers = maps.split(np.arange(maps.size, dtype=np.float64))
    table = Session(graph.cut(model, inputs, [head]))(*numbers)[0][0].astype(np.int64)

    builder, levels = Builder(model), []
    for rows in np.split(table, np.flatnonzero(np.diff(maps.tensors(table[:, 0]))) + 1):
        layers = [makers[names[index]] for index in maps.tensors(rows[0])]
        parts, first = [], 0
        for _, run in groupby(layers, _merging_key):
            columns = rows[:, first : (first := first + len(list(run)))]
            if not (name := _as_one_map(builder, makers, maps, columns)):
                return
            cells = builder.add("Transpose", name, perm=[0, 2, 3, 1])
            parts.append(builder.add("Reshape", cells, np.array([-1, *columns.shape], np.int64)))
        levels.append(parts[0] if len(parts) == 1 else builder.add("Concat", *parts, axis=2))
    makers[head].output[0] = f"{head}/unused"
    builder.add("Concat", *levels, axis=1, output=head)


def _merging_key(layer: onnx.NodeProto) -> object:
    """The same for convolutions that can be computed as one."""
    return (layer.input[0], list(layer.attribute)) if _is_dense(layer) else layer.output[0]


def _is_dense(layer: onnx.NodeProto) -> bool:
    return layer.op_type == "Conv" and attribute(layer, "group") == 1


def _as_one_map(
    builder: Builder, makers: dict[str, onnx.NodeProto], maps: Numbering, rows: np.ndarray
) -> str | None:
    """A feature map whose channels are these values of each cell in turn, if there can be one."""
    first = int(maps.tensors(rows[0, 0]))
    _, count, height, width = maps.shapes[first]
    if len(rows) % (cells := height * width):
        return None
    taken = rows.reshape(cells, -1)
    tensors = maps.tensors(taken[0])
    channels, places = np.divmod(taken[0] - maps.starts[tensors], cells)
    if places.any() or not np.array_equal(taken, taken[0] + np.arange(cells)[:, None]):
        return None
    if (tensors == first).all() and np.array_equal(channels, np.arange(count)):
        return maps.names[first]
    layers = [makers[maps.names[index]] for index in tensors]
    if not _is_dense(layers[0]) or any(_merging_key(n) != _merging_key(layers[0]) for n in layers):
        return None
    values = graph.constants(builder.graph)
    weights, bias = (
        np.stack([values[n.input[at]][c] for n, c in zip(layers, channels, strict=True)])
        for at in (1, 2)
    )
    attributes = {each.name: attribute(layers[0], each.name) for each in layers[0].attribute}
    return builder.add("Conv", layers[0].input[0], weights, bias, **attributes)

"""The NMS options that a graph holds as constants, often inside a loop or a branch."""

from dataclasses import dataclass

import onnx
from onnx import numpy_helper

from ssdserve.errors import SetupError
from ssdserve.models.importers import graph, structure

_PICKS = structure.MOVES | {"Cast"}


@dataclass(frozen=True)
class NmsOptions:
    count: int  # of NMS nodes: one a class
    min_score: float
    iou_threshold: float
    max_per_class: int
    clips_first: bool
    top_ks: list[int]  # of the TopK nodes ahead of NMS


def read_nms(model: onnx.ModelProto) -> NmsOptions:
    nodes = list(graph.all_nodes(model.graph))
    makers = {name: node for node in nodes for name in node.output}
    scalars = _scalars(model.graph, nodes)

    def value(name: str) -> float | None:
        """A constant, or the constant bound of a minimum."""
        name = structure.origins(makers, name, _PICKS)[0]
        if name in makers and makers[name].op_type in ("Min", "ReduceMin"):
            bounds = (
                o for each in makers[name].input for o in structure.origins(makers, each, _PICKS)
            )
            return min(filter(None, map(value, bounds)), default=None)
        return scalars.get(name)

    suppressions = [node for node in nodes if node.op_type == "NonMaxSuppression"]
    boxes, scores, limit, iou, threshold, *_ = *suppressions[0].input, "", "", ""
    if (iou_threshold := value(iou)) is None:
        raise SetupError("unsupported NMS: its IoU threshold is not a constant")
    # Older exports filter by score with a comparison of their own, ahead of NMS.
    filters = [node for node in structure.upstream(makers, scores) if node.op_type == "Greater"]
    thresholds = [value(name) or 0 for name in (threshold, *(node.input[1] for node in filters))]
    box_makers = [
        makers[name] for name in structure.origins(makers, boxes, _PICKS) if name in makers
    ]
    picks = [node for node in structure.upstream(makers, scores) if node.op_type == "TopK"]
    return NmsOptions(
        top_ks=[int(value(node.input[-1]) or 0) for node in picks],
        count=len(suppressions),
        min_score=max([0.0, *(each for each in thresholds if each < 1)]),
        iou_threshold=iou_threshold,
        max_per_class=int(min(value(limit) or 0, 2**31 - 1)),
        clips_first=any(node.op_type in ("Min", "Max", "Clip") for node in box_makers),
    )


def _scalars(main: onnx.GraphProto, nodes: list[onnx.NodeProto]) -> dict[str, float]:
    graphs = [main, *(body for node in nodes for body in graph.subgraphs(node))]
    tensors = {tensor.name: tensor for each in graphs for tensor in each.initializer}
    for node in nodes:
        if node.op_type == "Constant" and (tensor := graph.attribute(node, "value")):
            tensors[node.output[0]] = tensor
    return {
        name: float(f"{numpy_helper.to_array(tensor).item():.6g}")
        for name, tensor in tensors.items()
        if set(tensor.dims) <= {1} and tensor.data_type != onnx.TensorProto.STRING
    }

"""An IR's two files as plain data."""

from dataclasses import dataclass
from typing import Any
from xml.etree import ElementTree

import numpy as np

from ssdserve.errors import SetupError
from ssdserve.models.importers.translation.ending import GraphStep, Role
from ssdserve.models.importers.translation.nodes import Port, SourceNode, unsupported, upstream
from ssdserve.models.importers.translation.tracer import check_size, plain

_DTYPES = {
    **{f"{kind}{bits}": f"<{kind}{bits // 8}" for kind in "fiu" for bits in (16, 32, 64)},
    **{"i8": "i1", "u8": "u1", "boolean": "u1", "bf16": "<u2"},
}
_ROLES: dict[str, Role] = {"ShapeOf": "shape", "TopK": "best", "NonMaxSuppression": "nms"}
_ROLES |= dict.fromkeys(("Convolution", "GroupConvolution", "MatMul"), "layer")
_ROLES |= dict.fromkeys(("ConvolutionBackpropData", "GroupConvolutionBackpropData"), "layer")
_ROLES |= dict.fromkeys(("SoftMax", "Softmax"), "softmax")
_ROLES |= dict.fromkeys(("Greater", "GreaterEqual"), "comparison")


@dataclass(frozen=True)
class Graph:
    nodes: dict[Any, SourceNode]
    image: Port
    shape: list[int]  # of the image; 0 stands for a free side
    outputs: list[Port]
    output_shapes: list[list[int]]  # likewise with 0 for a free side
    facts: dict[str, str]  # what its converter recorded

    def steps(self) -> dict[Any, GraphStep]:
        """In running order, and under the same keys as the nodes."""
        order = upstream(self.nodes, self.outputs)
        read = {port for key in order for port in self.nodes[key].inputs}.union(self.outputs)
        made: dict[Any, list[Port]] = {key: [] for key in order}
        for port in read:
            made[port[0]].append(port)
        return {
            key: GraphStep(
                _ROLES.get(self.nodes[key].kind, ""), self.nodes[key].inputs, tuple(ports)
            )
            for key, ports in made.items()
        }


def read_graph(data: bytes) -> Graph:
    net = ElementTree.fromstring(data)
    if (version := net.get("version")) not in ("10", "11"):
        raise SetupError(
            f"this is OpenVINO IR version {version}, and only 10 and 11 can be imported. "
            "Take a copy made by OpenVINO 2020 or later, or import the model it was made from."
        )
    layers = {int(layer.attrib["id"]): layer for layer in net.iterfind("layers/layer")}
    sources = {
        (int(edge.attrib["to-layer"]), edge.attrib["to-port"]): edge.attrib
        for edge in net.iterfind("edges/edge")
    }

    def ports(key: int, side: str) -> list[str]:
        return [port.attrib["id"] for port in layers[key].iterfind(f"{side}/port")]

    def source(key: int, port: str) -> Port:
        edge = sources[key, port]
        return (maker := int(edge["from-layer"])), ports(maker, "output").index(edge["from-port"])

    nodes = {}
    for key, layer in layers.items():
        attributes = next((each.attrib for each in layer.iterfind("data")), {})
        inputs = tuple(source(key, port) for port in ports(key, "input"))
        nodes[key] = SourceNode(layer.attrib["type"], layer.get("name", ""), inputs, attributes)
    images = [key for key, node in nodes.items() if node.kind == "Parameter"]
    if len(images) != 1:
        raise SetupError(f"unsupported detector: it has {len(images)} inputs, not one image")

    def shape(key: int, side: str) -> list[int]:
        return [max(int(each.text or 0), 0) for each in layers[key].iterfind(f"{side}/port/dim")]

    results = [key for key, node in nodes.items() if node.kind == "Result"]
    parts = "meta_data", "rt_info", "rt_info/model_info"  # a quantiser's record reuses some names
    recorded = (each for part in parts for each in net.iterfind(f"{part}//*"))
    return Graph(
        nodes,
        (images[0], 0),
        shape(images[0], "output"),
        [nodes[key].inputs[0] for key in results],
        [shape(key, "input") for key in results],
        {each.tag: each.get("value", "") for each in recorded},
    )


def read_constant(node: SourceNode, weights: bytes) -> np.ndarray:
    if (kind := node.text("element_type")) not in _DTYPES:
        raise unsupported(node, f"the type {kind}")
    shape, dtype, start = node.integers("shape"), np.dtype(_DTYPES[kind]), node.integer("offset")
    if (count := check_size(shape)) and count * dtype.itemsize != node.integer("size"):
        raise ValueError("its size does not fit its shape")
    value = np.frombuffer(weights, dtype, count, start).reshape(shape)
    return plain((value.astype(np.uint32) << 16).view(np.float32) if kind == "bf16" else value)


def extent(graph: Graph) -> int:
    """The length of the `.bin` that goes with a graph."""
    constants = (node for node in graph.nodes.values() if node.kind == "Const")
    return max((node.integer("offset") + node.integer("size") for node in constants), default=0)

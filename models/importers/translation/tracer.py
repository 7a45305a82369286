"""Builds a float ONNX graph in which every shape is known, and constants are computed at once."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from math import prod
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper, shape_inference

from ssdserve.errors import SetupError
from ssdserve.models.bundle import INPUT
from ssdserve.models.importers import graph
from ssdserve.models.importers.source import check_input_size, not_a_detector

# A few bytes of a file can ask for any amount of memory or time. These are several times what
# the largest single-shot detectors take for one image.
MOST_IN_A_TENSOR = 2**27
_MOST_IN_ALL = 2**30
_MOST_PRODUCTS = 2**41
_WINDOWS = {"Conv", "ConvTranspose", "MaxPool", "AveragePool"}


@dataclass(frozen=True, eq=False)
class Value:
    """A tensor that depends on the image, and the operator that made it."""

    name: str
    shape: tuple[int, ...]
    kind: str = ""
    inputs: tuple[Any, ...] = ()
    whole: bool = False  # it holds int64 and not float32, as indices do


Operand = Value | np.ndarray


class GraphTracer:
    def __init__(self, shape: Sequence[int]) -> None:
        """`shape` is the image's, in either layout."""
        if len(shape) != 4 or 3 not in (shape[1], shape[3]):
            raise not_a_detector(f"it takes {list(shape)}, not a colour image")
        self.height, self.width = shape[2:] if shape[1] == 3 else shape[1:3]
        check_input_size(self.width, self.height)
        self.image = Value(INPUT, (1, *map(int, shape[1:])))
        self._model = graph.empty_model()
        self._builder = graph.Builder(self._model)
        self._numbers = self._products = 0

    def op(self, kind: str, *inputs: Any, **attributes: Any) -> Operand:
        """An ONNX operator's first output. None leaves an input out."""
        inputs = tuple(x if x is None or isinstance(x, Value) else plain(x) for x in inputs)
        names = ["" if x is None else f"input_{at}" for at, x in enumerate(inputs)]
        node = helper.make_node(kind, names, ["output"], **attributes)
        given = {name: x for name, x in zip(names, inputs, strict=True) if name}
        shape, whole = _output_type(node, given)
        self._count(kind, shape, inputs, attributes)
        if not any(isinstance(x, Value) for x in inputs):
            return _evaluate(node, given)
        sources = ("" if x is None else x.name if isinstance(x, Value) else x for x in inputs)
        return Value(self._builder.add(kind, *sources, **attributes), shape, kind, inputs, whole)

    def best(self, x: Value, count: int, axis: int) -> list[Operand]:
        """The largest values along an axis, in order, and their indices."""
        axis = range(len(x.shape))[axis]
        shape = *x.shape[:axis], min(count, x.shape[axis]), *x.shape[axis + 1 :]
        values = self._builder.add("TopK", x.name, plain([shape[axis]]), axis=axis)
        self._model.graph.node[-1].output.append(indices := f"{values}/indices")
        return [Value(values, shape, "TopK", (x,)), Value(indices, shape, "TopK", (x,), whole=True)]

    def model(self, outputs: Mapping[str, Operand]) -> onnx.ModelProto:
        """The part of the graph that these outputs need, by these names."""
        for name, x in outputs.items():
            source = x.name if isinstance(x, Value) else x.astype(np.float32)
            self._builder.add("Identity", source, output=name)
        return graph.cut(self._model, [graph.floats(INPUT, self.image.shape)], outputs)

    def model_of(self, outputs: Sequence[Operand]) -> onnx.ModelProto:
        return self.model({f"output {at}": x for at, x in enumerate(outputs)})

    def _count(
        self, kind: str, shape: tuple[int, ...], inputs: tuple[Any, ...], attributes: dict[str, Any]
    ) -> None:
        self._numbers += check_size(shape)
        if kind in _WINDOWS:
            if not isinstance(inputs[0], Value):
                raise ValueError(f"{kind} of a constant")
            depth = inputs[0].shape[1] // attributes["group"] if "group" in attributes else 1
            self._products += prod(shape) * prod(attributes["kernel_shape"]) * depth
        elif kind == "MatMul":
            self._products += prod(shape) * inputs[0].shape[-1]
        if self._numbers > _MOST_IN_ALL or self._products > _MOST_PRODUCTS:
            raise SetupError("the network is too large for one image; it may be damaged")


def plain(value: Any) -> np.ndarray:
    """Constants are float32 or int64, whatever the file stores."""
    array = np.asarray(value)
    return array.astype(np.float32 if array.dtype.kind == "f" else np.int64, copy=False)


def is_whole(x: Operand) -> bool:
    return x.whole if isinstance(x, Value) else x.dtype.kind != "f"


def constant(x: Operand) -> np.ndarray:
    if isinstance(x, Value):
        raise not_a_detector("it computes weights, sizes or anchors from the image")
    return x


def integers(x: Operand) -> list[int]:
    return [int(number) for number in constant(x).ravel()]


def check_size(shape: Sequence[int]) -> int:
    size = prod(map(int, shape))
    if min(shape, default=0) < 0 or max(size, *shape, 0) > MOST_IN_A_TENSOR:
        raise ValueError(f"a tensor of shape {list(shape)}")
    return size


def _output_type(node: onnx.NodeProto, inputs: dict[str, Operand]) -> tuple[tuple[int, ...], bool]:
    """Its shape, and whether it holds whole numbers."""
    types, known = {}, {}
    for name, x in inputs.items():
        element = onnx.TensorProto.INT64 if is_whole(x) else onnx.TensorProto.FLOAT
        types[name] = helper.make_tensor_type_proto(element, x.shape)
        if isinstance(x, np.ndarray) and x.size <= 16:
            known[name] = numpy_helper.from_array(x)
    schema = onnx.defs.get_schema(node.op_type, graph.OPSET)
    opsets = [helper.make_opsetid("", graph.OPSET)]
    problem = f"{node.op_type} does not fit {[list(x.shape) for x in inputs.values()]}"
    try:
        found = shape_inference.infer_node_outputs(schema, node, types, known, None, opsets)
    except (shape_inference.InferenceError, onnx.checker.ValidationError, RuntimeError) as error:
        raise ValueError(problem) from error
    output = found["output"].tensor_type
    if not (output.HasField("shape") and all(x.HasField("dim_value") for x in output.shape.dim)):
        raise ValueError(problem)
    shape = tuple(axis.dim_value for axis in output.shape.dim)
    return shape, output.elem_type == onnx.TensorProto.INT64


def _evaluate(node: onnx.NodeProto, inputs: dict[str, Any]) -> np.ndarray:
    from onnx.reference import ReferenceEvaluator  # slow to load, and few models need it

    names = [onnx.ValueInfoProto(name=name) for name in (*inputs, "output")]
    single = helper.make_graph([node], "constant", names[:-1], names[-1:])
    results: Any = ReferenceEvaluator(single, opsets={"": graph.OPSET}).run(None, inputs)
    return plain(results[0])

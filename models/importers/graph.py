"""Building, reading, cutting and running ONNX graphs."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import onnx
import onnxruntime
from onnx import NodeProto, TensorProto, helper, numpy_helper

from ssdserve.errors import SetupError
from ssdserve.models.bundle import INPUT
from ssdserve.models.engines.cpu import session_options

OPSET = 17
IR_VERSION = 8

Shape = tuple[int, ...]


class Builder:
    """Appends nodes to a model. An array given as an input becomes a constant."""

    def __init__(self, model: onnx.ModelProto) -> None:
        self.graph, self.opset = model.graph, opset_of(model)
        self._taken = {name for node in self.graph.node for name in node.output}
        self._taken |= {tensor.name for tensor in self.graph.initializer}

    def constant(self, value: np.ndarray) -> str:
        name = self._fresh("constant")
        self.graph.initializer.append(numpy_helper.from_array(np.asarray(value), name))
        return name

    def add(self, kind: str, *inputs: Any, output: str = "", **attributes: Any) -> str:
        names = [value if isinstance(value, str) else self.constant(value) for value in inputs]
        output = output or self._fresh(kind.lower())
        self.graph.node.append(helper.make_node(kind, names, [output], **attributes))
        return output

    def _fresh(self, stem: str) -> str:
        number = len(self._taken)
        while (name := f"{stem}_{number}") in self._taken:
            number += 1
        self._taken.add(name)
        return name


def empty_model() -> onnx.ModelProto:
    graph = helper.make_graph([], "ssd", [], [])
    opsets = [helper.make_opsetid("", OPSET)]
    return helper.make_model(graph, opset_imports=opsets, ir_version=IR_VERSION)


def floats(name: str, shape: Sequence[int | str] | None = None) -> onnx.ValueInfoProto:
    return helper.make_tensor_value_info(name, TensorProto.FLOAT, shape)


def doubles(name: str, shape: Shape) -> onnx.ValueInfoProto:
    return helper.make_tensor_value_info(name, TensorProto.DOUBLE, shape)


def opset_of(model: onnx.ModelProto) -> int:
    return max(each.version for each in model.opset_import if each.domain in ("", "ai.onnx"))


def noise_for(model: onnx.ModelProto) -> np.ndarray:
    shape = shape_of(model.graph.input[0])
    return np.random.default_rng(0).uniform(-1, 1, shape).astype(np.float32)


def shape_of(value: onnx.ValueInfoProto) -> Shape:
    """0 stands for a free axis."""
    return tuple(max(axis.dim_value, 0) for axis in value.type.tensor_type.shape.dim)


def attribute(node: NodeProto, name: str, default: Any = None) -> Any:
    found = (helper.get_attribute_value(each) for each in node.attribute if each.name == name)
    return next(found, default)


def set_attributes(node: NodeProto, **values: Any) -> None:
    kept = [each for each in node.attribute if each.name not in values]
    del node.attribute[:]
    node.attribute.extend([*kept, *map(helper.make_attribute, values, values.values())])


def takes_axes_as_input(reduction: NodeProto, opset: int) -> bool:
    """Earlier opsets have them as an attribute."""
    return opset >= (13 if reduction.op_type == "ReduceSum" else 18)


def producers(graph: onnx.GraphProto) -> dict[str, NodeProto]:
    return {name: node for node in graph.node for name in node.output if name}


def constants(graph: onnx.GraphProto) -> dict[str, np.ndarray]:
    return {tensor.name: numpy_helper.to_array(tensor) for tensor in graph.initializer}


def subgraphs(node: NodeProto) -> list[onnx.GraphProto]:
    return [each.g for each in node.attribute if each.HasField("g")]


def all_nodes(graph: onnx.GraphProto) -> Iterator[NodeProto]:
    for node in graph.node:
        yield node
        for body in subgraphs(node):
            yield from all_nodes(body)


def reads(node: NodeProto) -> list[str]:
    """A node's inputs, and the names that its loop bodies or branches use."""
    inner = (name for body in subgraphs(node) for each in body.node for name in reads(each))
    return [name for name in (*node.input, *inner) if name]


def cut(
    model: onnx.ModelProto, inputs: Iterable[onnx.ValueInfoProto], outputs: Iterable[str]
) -> onnx.ModelProto:
    """The part of a model that computes `outputs` from `inputs`, in running order."""
    outputs, inputs = list(outputs), list(inputs)
    makers = producers(model.graph)
    seen = {value.name for value in inputs}
    done: set[str] = set()
    nodes = []
    stack = [(name, False) for name in reversed(outputs)]
    while stack:
        name, ready = stack.pop()
        if ready:
            if name not in done:
                nodes.append(makers[name])
                done.update(makers[name].output)
        elif name not in seen:
            seen.add(name)
            if name in makers:
                stack.append((name, True))
                stack.extend((each, False) for each in reversed(reads(makers[name])))
    weights = [tensor for tensor in model.graph.initializer if tensor.name in seen]
    results = [onnx.ValueInfoProto(name=name) for name in outputs]
    return helper.make_model(
        helper.make_graph(nodes, "ssd", inputs, results, weights),
        opset_imports=model.opset_import,
        ir_version=max(model.ir_version, IR_VERSION),
    )


def with_ends(
    model: onnx.ModelProto, entry: str, shape: Shape, outputs: Mapping[str, str]
) -> onnx.ModelProto:
    """The part after `entry`, an image in either layout, under a bundle's tensor names."""
    if shape[1] != 3:
        planar = f"{entry}/planar"
        Builder(model).add("Transpose", planar, output=entry, perm=[0, 2, 3, 1])
        entry, shape = planar, (shape[0], shape[3], shape[1], shape[2])
    model = cut(model, [floats(entry, shape)], outputs)
    names = {entry: INPUT, **outputs}
    names = {new: f"{new}/source" for new in names.values()} | names
    for node in all_nodes(model.graph):
        node.input[:] = [names.get(name, name) for name in node.input]
        node.output[:] = [names.get(name, name) for name in node.output]
    for values in (model.graph.input, model.graph.output, model.graph.initializer):
        for value in values:
            value.name = names.get(value.name, value.name)
    return model


class Session:
    """A model on the CPU, in ONNX Runtime."""

    def __init__(self, model: onnx.ModelProto, folded_file: Path | None = None) -> None:
        options = session_options(threads=0)
        options.log_severity_level = 4
        # ONNX Runtime 1.32 can abort the process while it optimises a quantised graph with a loop.
        quantised = any(node.op_type == "QuantizeLinear" for node in model.graph.node)
        level = onnxruntime.GraphOptimizationLevel
        options.graph_optimization_level = (
            level.ORT_DISABLE_ALL if quantised else level.ORT_ENABLE_BASIC
        )
        options.optimized_model_filepath = str(folded_file or "")
        with _runtime_errors():
            self._session = onnxruntime.InferenceSession(
                model.SerializeToString(), options, providers=["CPUExecutionProvider"]
            )

    def __call__(self, *inputs: np.ndarray) -> list[np.ndarray]:
        names = [value.name for value in self._session.get_inputs()]
        with _runtime_errors():
            return self._session.run(None, dict(zip(names, inputs, strict=True)))


def fold(model: onnx.ModelProto) -> onnx.ModelProto:
    """Folds constants, and batch norms and scales into convolutions, using standard operators."""
    with TemporaryDirectory() as folder:
        Session(model, Path(folder) / "folded.onnx")
        folded = onnx.load(Path(folder) / "folded.onnx")
    del folded.opset_import[:]
    folded.opset_import.extend(model.opset_import)
    return cut(folded, model.graph.input, (value.name for value in model.graph.output))


def shapes(model: onnx.ModelProto, image: np.ndarray) -> dict[str, Shape]:
    """Every tensor's shape in one run, which need not keep the values."""
    measured = cut(model, model.graph.input, (value.name for value in model.graph.output))
    builder = Builder(measured)
    lists = {node.output[0] for node in model.graph.node if "Sequence" in node.op_type}
    names = [name for name in producers(measured.graph) if name not in lists]
    found = Session(cut(measured, model.graph.input, [builder.add("Shape", n) for n in names]))(
        image
    )
    given = {tensor.name: tuple(tensor.dims) for tensor in model.graph.initializer}
    given[model.graph.input[0].name] = image.shape
    return given | {name: tuple(shape.tolist()) for name, shape in zip(names, found, strict=True)}


@contextmanager
def _runtime_errors() -> Iterator[None]:
    try:
        yield
    except Exception as error:  # ONNX Runtime's exceptions share no narrower base
        raise SetupError(f"ONNX Runtime cannot run the model: {error}") from error

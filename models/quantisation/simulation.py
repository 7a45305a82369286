"""A float network that rounds as the fused engine does in int8, so that the CPU can judge it."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np
import onnx
from onnx import helper, numpy_helper, shape_inference

from ssdserve.models.bundle import Bundle
from ssdserve.models.quantisation.scales import Scale, round_weights, scales_of

_MOVES = {
    *("Identity", "Reshape", "Flatten", "Squeeze", "Unsqueeze", "Transpose", "Resize", "Pad"),
    *("Concat", "Split", "Slice", "Gather", "Expand", "Tile", "DepthToSpace", "SpaceToDepth"),
}


def simulate(bundle: Bundle) -> Bundle:
    """An int8 bundle as a float one that rounds alike, from the means that it has kept."""
    scales = scales_of(bundle)
    return Simulation(bundle).bundle(scales, {name: each.means for name, each in scales.items()})


class Simulation:
    def __init__(self, bundle: Bundle) -> None:
        self._bundle = bundle
        self._model = onnx.load_model_from_string(bundle.network)
        graph = self._model.graph
        self._makers = {name: node for node in graph.node for name in node.output}
        self._constants = {each.name: each for each in graph.initializer}
        self._shapes = {
            each.name: [axis.dim_value for axis in each.type.tensor_type.shape.dim]
            for each in shape_inference.infer_shapes(bundle.network).graph.value_info
        }
        self._products = {node.output[0]: node for node in graph.node if self._is_product(node)}
        self.product_inputs = {node.input[0] for node in self._products.values()}

    def bundle(self, scales: Mapping[str, Scale], means: Mapping[str, np.ndarray]) -> Bundle:
        """With these values rounded, and the weights of the products that read only them.
        `means` has those of `product_inputs` that are known."""
        model = onnx.ModelProto()
        model.CopyFrom(self._model)
        graph = model.graph
        del graph.node[:]
        for original in self._model.graph.node:
            node = graph.node.add()
            node.CopyFrom(original)
            if node.output[0] in self._products:
                steps = self._steps(node.input[0], scales)
                if steps is not None:
                    self._round_product(graph, node, steps, means.get(node.input[0], np.zeros(0)))
            for name in original.output:
                if scale := scales.get(name):
                    # QuantizeLinear would let ONNX Runtime quantise the weights in its own way.
                    _append(graph, name, "Mul", 1 / scale.step)
                    _append(graph, name, "Round")
                    _append(graph, name, "Clip", -scale.zero, 255 - scale.zero)
                    _append(graph, name, "Mul", scale.step)
        return replace(self._bundle, network=model.SerializeToString())

    def _is_product(self, node: onnx.NodeProto) -> bool:
        if node.op_type not in ("Conv", "MatMul", "Gemm") or node.input[1] not in self._constants:
            return False
        sizes = self._constants[node.input[1]].dims
        depthwise = _attribute(node, "group", 1) == sizes[0] > 1 and sizes[1] == 1
        return not depthwise and len(sizes) == (4 if node.op_type == "Conv" else 2)

    def _steps(self, name: str, scales: Mapping[str, Scale]) -> np.ndarray | None:
        """One for each channel or one for all, if the value only rearranges rounded ones."""
        if name in scales:
            return np.array([scales[name].step])
        node = self._makers.get(name)
        if node is None or node.op_type not in _MOVES:
            return None
        sources = node.input if node.op_type == "Concat" else node.input[:1]
        parts = [steps for each in sources if (steps := self._steps(each, scales)) is not None]
        if len(parts) < len(sources):
            return None
        shapes = [self._shapes.get(each, []) for each in sources]
        if _attribute(node, "axis", 0) == 1 and len(parts) > 1 and {*map(len, shapes)} == {4}:
            return np.concatenate([np.resize(p, s[1]) for p, s in zip(parts, shapes, strict=True)])
        return np.concatenate(parts).max(keepdims=True)

    def _round_product(
        self, graph: onnx.GraphProto, node: onnx.NodeProto, steps: np.ndarray, means: np.ndarray
    ) -> None:
        stored = numpy_helper.to_array(self._constants[node.input[1]])
        inputs_first = node.op_type != "Conv" and not _attribute(node, "transB", 0)
        weights = stored.T if inputs_first else stored
        outputs, inputs = weights.shape[:2]
        steps = steps if len(steps) == inputs else np.full(inputs, steps.max())
        means = means if len(means) == inputs else np.zeros(inputs)
        rounded = round_weights(weights.reshape(outputs, inputs, -1), steps, means)
        weights = (rounded.integers * rounded.scales[:, None, None] / steps[:, None]).reshape(
            weights.shape
        )
        node.input[1] = _constant(graph, weights.T if inputs_first else weights)
        _append(graph, node.output[0], "Add", rounded.drift.reshape(-1, *[1] * (weights.ndim - 2)))


def _append(graph: onnx.GraphProto, name: str, kind: str, *constants: float | np.ndarray) -> None:
    """Applies an operator to a value of one of the last nodes. The result takes over its name."""
    maker = next(node for node in reversed(graph.node) if name in node.output)
    maker.output[list(maker.output).index(name)] = before = f"{name}/{len(graph.node)}"
    inputs = [before, *(_constant(graph, each) for each in constants)]
    graph.node.append(helper.make_node(kind, inputs, [name]))


def _constant(graph: onnx.GraphProto, values: float | np.ndarray) -> str:
    name = f"simulation/{len(graph.initializer)}"
    graph.initializer.append(numpy_helper.from_array(np.asarray(values, np.float32), name))
    return name


def _attribute(node: onnx.NodeProto, name: str, default: int) -> int:
    return next((each.i for each in node.attribute if each.name == name), default)

"""Works out the nodes whose inputs are all known."""

import numpy as np
from onnx import NodeProto, helper, numpy_helper

from ssdserve.models.engines.fused.reading.movement import MOVES
from ssdserve.models.engines.fused.reading.nodes import Node
from ssdserve.models.engines.fused.reading.views import Value
from ssdserve.models.engines.fused.tensors import NotCovered

_ON_SIZES = {"Add": np.add, "Sub": np.subtract, "Mul": np.multiply, "Div": np.divide}


def fold(node: Node, proto: NodeProto) -> list[Value]:
    """The arithmetic on sizes that exporters leave before Reshape and Resize is done here, since
    ONNX's own evaluator takes a second to import."""
    inputs = [value for value in node.inputs if isinstance(value, np.ndarray)]
    if node.kind == "Constant":
        (value,) = node.attributes.values()
        return [numpy_helper.to_array(value) if node.get("value") else np.array(value)]
    if node.kind == "Identity":
        return [inputs[0]]
    if node.kind == "Cast":
        return [inputs[0].astype(helper.tensor_dtype_to_np_dtype(node.get("to")))]
    if node.kind == "Concat":
        return [np.concatenate(inputs, node.get("axis"))]
    if node.kind in _ON_SIZES:
        return [np.asarray(_ON_SIZES[node.kind](*inputs)).astype(inputs[0].dtype)]
    if node.kind in MOVES and node.kind not in ("Pad", "Resize"):
        return [np.asarray(MOVES[node.kind](node, inputs[0]))]

    from onnx.reference import ReferenceEvaluator

    try:
        evaluator = ReferenceEvaluator(proto, opsets={"": node.opset})
        return list(
            map(
                np.asarray,
                evaluator.run(None, dict(zip(proto.input, inputs, strict=True)) | {"": None}),
            )
        )
    except (NotImplementedError, RuntimeError, TypeError) as error:
        raise NotCovered(f"its constants cannot be worked out: {error}") from error

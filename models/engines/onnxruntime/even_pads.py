"""Respells transposed convolutions with uneven padding, which ONNX Runtime leaves on the CPU."""

from collections.abc import Sequence

import numpy as np
import onnx
from onnx import helper, numpy_helper

_TO_THE_END = np.iinfo(np.int64).max


def with_even_pads(network: bytes) -> bytes:
    """Such padding only crops the output, so a Slice does it."""
    model = onnx.load_model_from_string(network)
    graph = model.graph
    shapes = {tensor.name: tensor.dims for tensor in graph.initializer}
    for place, node in reversed(list(enumerate(graph.node))):
        if node.op_type != "ConvTranspose" or node.input[1] not in shapes:
            continue
        if (crop := _take_uneven_pads(node, shapes[node.input[1]][2:])) is None:
            continue
        before, after = crop
        output, node.output[0] = node.output[0], f"{node.output[0]}/uncropped"
        bounds = {
            f"{output}/starts": before,
            f"{output}/ends": np.where(after, -after, _TO_THE_END),
            f"{output}/axes": 2 + np.arange(len(before)),
        }
        graph.initializer.extend(
            numpy_helper.from_array(values.astype(np.int64), name)
            for name, values in bounds.items()
        )
        graph.node.insert(place + 1, helper.make_node("Slice", [node.output[0], *bounds], [output]))
    return model.SerializeToString()


def _take_uneven_pads(node: onnx.NodeProto, kernel: Sequence[int]) -> np.ndarray | None:
    """Removes them from the node, and gives those before and those after as two rows."""
    given = {each.name: helper.get_attribute_value(each) for each in node.attribute}
    if "output_shape" in given:
        return None
    if (mode := given.get("auto_pad")) in (b"SAME_UPPER", b"SAME_LOWER"):
        reach = (np.array(kernel) - 1) * given.get("dilations", 1) + 1
        total = (reach + given.get("output_padding", 0) - given.get("strides", 1)).clip(0)
        before = (total + (mode == b"SAME_LOWER")) // 2
        pads = np.stack([before, total - before])
    else:
        pads = np.reshape(given.get("pads", [0, 0]), (2, -1))
        if np.array_equal(*pads):
            return None
    for each in [each for each in node.attribute if each.name in ("pads", "auto_pad")]:
        node.attribute.remove(each)
    return pads

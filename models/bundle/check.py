"""Whether a bundle's three parts fit together, and its network keeps to itself."""

from collections.abc import Iterator

import numpy as np
import onnx
from google.protobuf.message import DecodeError, Message

from ssdserve.errors import SetupError
from ssdserve.models.bundle import BOXES, INPUT, SCORES, Bundle


def check_bundle(bundle: Bundle) -> None:
    anchors, spec, head = bundle.anchors, bundle.manifest.input, bundle.manifest.head
    if anchors.ndim != 2 or anchors.shape[1] != head.anchor_columns or not len(anchors):
        raise SetupError(
            f"the anchors are shaped {list(anchors.shape)}, not [anchors, {head.anchor_columns}]"
        )
    if not np.isfinite(anchors).all():
        raise SetupError("some anchors are not finite numbers")
    model = _parsed(bundle.network)
    check_self_contained(model)
    expected = {
        INPUT: ["N", 3, spec.height, spec.width],
        BOXES: ["N", len(anchors), head.box_columns],
        SCORES: ["N", len(anchors), len(bundle.manifest.classes)],
    }
    ends = *model.graph.input, *model.graph.output
    if any(value.type.tensor_type.elem_type != onnx.TensorProto.FLOAT for value in ends):
        raise SetupError("the network's input and outputs are not all float32")
    found = {value.name: _shape(value) for value in ends}
    if found != expected:
        raise SetupError(
            f"the network has {_describe(found)}, but the manifest and anchors call for "
            f"{_describe(expected)}"
        )


def count_queries(network: bytes) -> int:
    shapes = {value.name: _shape(value) for value in _parsed(network).graph.output}
    match shapes.get(BOXES):
        case [_, int(queries), _] if 0 < queries < 2**31:
            return queries
    raise SetupError(f"the network has no output {BOXES} with a fixed number of queries")


def _parsed(network: bytes) -> onnx.ModelProto:
    try:
        return onnx.load_model_from_string(network)
    except DecodeError as error:
        raise SetupError("the network is not an ONNX file, or is cut short") from error


def check_self_contained(model: onnx.ModelProto) -> None:
    """External tensors name other files, and vendors' operators can load native code."""
    for part in messages_in(model):
        if isinstance(part, onnx.TensorProto) and (part.external_data or part.data_location):
            raise SetupError(f"the network keeps the tensor {part.name!r} in another file")
        if isinstance(part, onnx.NodeProto) and part.domain not in ("", "ai.onnx"):
            raise SetupError(f"unsupported operator {part.domain}.{part.op_type}")


def messages_in(message: Message) -> Iterator[Message]:
    """Every message within, however nested: subgraphs, functions, attributes."""
    yield message
    for field in message.DESCRIPTOR.fields:
        if field.message_type is None:
            continue
        value = getattr(message, field.name)
        if not isinstance(value, Message):
            for item in value:
                yield from messages_in(item)
        elif message.HasField(field.name):
            yield from messages_in(value)


def _shape(value: onnx.ValueInfoProto) -> list[int | str]:
    return [axis.dim_value or "N" for axis in value.type.tensor_type.shape.dim]


def _describe(shapes: dict) -> str:
    described = (f"{name} [{', '.join(map(str, shape))}]" for name, shape in shapes.items())
    return ", ".join(described) or "no tensors"

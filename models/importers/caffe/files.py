"""Caffe's two files as plain data."""

import re
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np
from google.protobuf import descriptor_pb2, message, message_factory

from ssdserve.models.importers.translation.nodes import Port, SourceNode

# The few fields of caffe.proto that we read, all as repeated. Packed numbers are taken as bytes.
_SCHEMA = {
    "Net": {"layer": (100, "Layer"), "legacy": (2, "LegacyLayer")},
    "Layer": {"name": (1, "bytes"), "blobs": (7, "Blob"), "transform": (100, "Transform")},
    "LegacyLayer": {"name": (4, "bytes"), "blobs": (6, "Blob")},
    "Blob": {
        "floats": (5, "bytes"),
        "doubles": (8, "bytes"),
        "raw_type": (10, "int"),
        "raw": (12, "bytes"),
    },
    "Transform": {"scale": (1, "float"), "mean_file": (4, "bytes"), "mean": (5, "float")},
}
_RAW_TYPES = {0: "<f8", 1: "<f4", 2: "<f2"}  # OpenCV and NVIDIA's Caffe can save halves
_TOKEN = re.compile(r"""#.*|"(?:[^"\\\n]|\\.)*"|'[^'\n]*'|[{}<>\[\]]|[^\s{}<>\[\]:,;#"']+|["']""")

Fields = dict[str, list[Any]]  # of a message in text form: strings, and other messages


@dataclass(frozen=True)
class Weights:
    blobs: dict[str, list[np.ndarray]]  # flat, by layer name
    normalisation: tuple[list[float], float] | None  # B, G, R mean and scale, as in training


@dataclass(frozen=True)
class Prototxt:
    nodes: dict[int, SourceNode]
    shape: list[int]  # of the image
    outputs: dict[str, Port]


def read_weights(data: bytes) -> Weights:
    try:
        net = _net_type().FromString(data)
    except message.DecodeError as error:
        raise ValueError("it does not parse") from error
    blobs = {
        b"".join(layer.name).decode(errors="replace"): list(map(_numbers, layer.blobs))
        for layer in (*net.legacy, *net.layer)
        if layer.blobs
    }
    transforms = [each for layer in net.layer for each in layer.transform]
    stated = [(list(each.mean), [*each.scale, 1.0][0]) for each in transforms if each.mean]
    return Weights(blobs, stated[0] if stated and len(stated[0][0]) in (1, 3) else None)


def read_prototxt(text: str) -> Prototxt:
    net = _parse(text)
    if "layers" in net:
        raise ValueError("it has Caffe's first format; run upgrade_net_proto_text on it")
    shapes = [each["dim"] for each in net.get("input_shape", [])] or [net.get("input_dim", [])]
    layers = [{"type": ["Input"], "top": [name]} for name in net.get("input", [])]
    layers += filter(_is_deployed, net.get("layer", []))
    nodes: dict[int, SourceNode] = {}
    latest: dict[str, Port] = {}  # a layer may work in place, under its input's name
    for key, layer in enumerate(layers):
        kind, name = layer["type"][0], layer.get("name", [""])[0]
        if kind.endswith("Data"):
            raise ValueError(f"it is a training graph ({kind}); use the deploy one")
        if missing := [each for each in layer.get("bottom", []) if each not in latest]:
            raise ValueError(f"no layer makes {missing[0]!r}, which {name!r} takes")
        inputs = tuple(latest[each] for each in layer.get("bottom", []))
        nodes[key] = SourceNode(kind, name, inputs, _attributes(layer))
        latest |= {top: (key, port) for port, top in enumerate(layer.get("top", []))}
    images = [node for node in nodes.values() if node.kind == "Input"]
    if len(images) != 1:
        raise ValueError(f"it has {len(images)} inputs, not one image")
    taken = {port for node in nodes.values() for port in node.inputs}
    outputs = {name: port for name, port in latest.items() if port not in taken}
    return Prototxt(nodes, images[0].integers("dim") or list(map(int, shapes[0])), outputs)


def _parse(text: str) -> Fields:
    """Protobuf's text form without a schema, since every fork of Caffe has its own."""
    stack: list[Fields] = [{}]
    name, in_list = "", False
    for token in _TOKEN.findall(text):
        if token[0] == "#":
            continue
        if token in ("}", ">"):
            if name or len(stack) == 1:
                raise ValueError(f"it has a stray {token}")
            stack.pop()
        elif not name:
            name = token
        elif token in ("[", "]"):
            in_list = token == "["
            name = name if in_list else ""
        else:
            value: Any = {} if token in ("{", "<") else token.strip("\"'")
            stack[-1].setdefault(name, []).append(value)
            if value == {}:
                stack.append(value)
            name = name if in_list else ""
    if name or len(stack) > 1:
        raise ValueError("it is cut short")
    return stack[0]


def _is_deployed(layer: Fields) -> bool:
    phases = [
        [rule.get("phase", [""])[0] for rule in layer.get(side, [])]
        for side in ("include", "exclude")
    ]
    return set(phases[0]) != {"TRAIN"} and "TEST" not in phases[1]


def _attributes(layer: Fields) -> dict[str, str]:
    """The fields of a layer's `*_param` messages, and of those within them."""
    found = {"tops": str(len(layer.get("top", [])))}
    pending = [layer]
    while pending:
        fields = pending.pop()
        for name, values in fields.items():
            if not isinstance(values[0], dict):
                found[name] = ",".join(values)
            elif name == "shape" or (name.endswith("_param") and name != "transform_param"):
                pending.append(values[0])
    return found


def _numbers(blob: Any) -> np.ndarray:
    parts, dtype = (blob.doubles, "<f8") if blob.doubles else (blob.floats, "<f4")
    if blob.raw:
        parts, dtype = blob.raw, _RAW_TYPES[blob.raw_type[0]]
    return np.frombuffer(b"".join(parts), dtype).astype(np.float32, copy=False)


@cache
def _net_type() -> Any:
    field = descriptor_pb2.FieldDescriptorProto
    scalars = {"bytes": field.TYPE_BYTES, "float": field.TYPE_FLOAT, "int": field.TYPE_INT32}
    schema = descriptor_pb2.FileDescriptorProto(name="caffe_weights.proto")
    for kind, fields in _SCHEMA.items():
        add = schema.message_type.add(name=kind).field.add
        for name, (number, held) in fields.items():
            typed = {"type": scalars[held]} if held in scalars else {"type_name": held}
            add(name=name, number=number, label=field.LABEL_REPEATED, **typed)
    return message_factory.GetMessages([schema])["Net"]

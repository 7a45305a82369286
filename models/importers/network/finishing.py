"""Brings any reader's network into the one plain form that bundles hold."""

import numpy as np
import onnx
from onnx import helper, version_converter

from ssdserve.errors import SetupError
from ssdserve.models.bundle import BOXES, INPUT, SCORES
from ssdserve.models.engines.sample import nearest_rows
from ssdserve.models.importers import graph
from ssdserve.models.importers.graph import Builder, Session, attribute, floats
from ssdserve.models.importers.network.batch_axis import free_batch_axis
from ssdserve.models.importers.network.head_layout import straighten_head
from ssdserve.models.importers.structure import origins


def finish_network(source: onnx.ModelProto, bgr: bool, queries: bool) -> onnx.ModelProto:
    """Folded, with explicit convolutions, straight heads and a free batch axis.

    With `queries`, the rows of its outputs are in no fixed order.
    """
    _, *picture = graph.shape_of(source.graph.input[0])
    pair = np.random.default_rng(0).uniform(-1, 1, (2, 1, *picture)).astype(np.float32)
    run_source = Session(source)
    expected = [np.concatenate(each) for each in zip(*map(run_source, pair), strict=True)]

    model = _upgraded(graph.fold(source))
    _drop_idle_reshapes(model, graph.shapes(model, pair[0]))
    model = graph.fold(model)
    shapes = graph.shapes(model, pair[0])
    _spell_out_convolutions(model, shapes)
    free_batch_axis(model, shapes)
    for head in (BOXES, SCORES):
        straighten_head(model, head, shapes)
    if bgr:
        _swap_red_and_blue(model)
        pair = pair[:, :, ::-1]
    model = graph.cut(model, [floats(INPUT, ["N", *picture])], [BOXES, SCORES])
    for output, value in zip(model.graph.output, expected, strict=True):
        output.CopyFrom(floats(output.name, ["N", *value.shape[1:]]))
    _check_batch(model, np.concatenate(pair), expected, queries)
    return model


def same_padding(size: int, kernel: int, stride: int, dilation: int = 1) -> tuple[int, int]:
    """TensorFlow's SAME: before and after, the odd pixel going after."""
    total = max((-(-size // stride) - 1) * stride + (kernel - 1) * dilation + 1 - size, 0)
    return total // 2, total - total // 2


def _upgraded(model: onnx.ModelProto) -> onnx.ModelProto:
    version = graph.opset_of(model)
    del model.opset_import[:]
    model.opset_import.append(helper.make_opsetid("", version))
    if version >= graph.OPSET:
        return model
    for output in model.graph.output:
        output.CopyFrom(floats(output.name))
    try:
        return version_converter.convert_version(model, graph.OPSET)
    except (RuntimeError, version_converter.ConvertError) as error:
        raise SetupError(f"cannot convert the model from opset {version}: {error}") from error


def _drop_idle_reshapes(model: onnx.ModelProto, shapes: dict[str, graph.Shape]) -> None:
    """Converters leave them around 1×1 feature maps, where they keep batch norms from folding."""
    makers = graph.producers(model.graph)
    for node in model.graph.node:
        if node.op_type == "Reshape":
            (origin,) = origins(makers, node.input[0], {"Reshape", "Identity"})
            if shapes.get(origin) == shapes[node.output[0]]:
                node.CopyFrom(helper.make_node("Identity", [origin], node.output))


def _spell_out_convolutions(model: onnx.ModelProto, shapes: dict[str, graph.Shape]) -> None:
    builder, weights = Builder(model), graph.constants(model.graph)
    for node in model.graph.node:
        if node.op_type != "Conv" or node.input[1] not in weights:
            continue
        channels, _, *kernel = weights[node.input[1]].shape
        if len(kernel) != 2:
            continue
        strides, dilations = (attribute(node, name, [1, 1]) for name in ("strides", "dilations"))
        pads = attribute(node, "pads", [0] * 4)
        if (mode := attribute(node, "auto_pad", b"")).startswith(b"SAME"):
            sizes = shapes[node.input[0]][2:]
            before, after = zip(*map(same_padding, sizes, kernel, strides, dilations), strict=True)
            pads = [*before, *after] if mode == b"SAME_UPPER" else [*after, *before]
        inputs = [name for name in node.input if name]
        if len(inputs) == 2:
            inputs.append(builder.constant(np.zeros(channels, np.float32)))
        node.CopyFrom(
            helper.make_node(
                "Conv",
                inputs,
                list(node.output),
                kernel_shape=kernel,
                strides=strides,
                dilations=dilations,
                pads=pads,
                group=attribute(node, "group", 1),
            )
        )


def _swap_red_and_blue(model: onnx.ModelProto) -> None:
    builder, weights = Builder(model), graph.constants(model.graph)
    for node in list(model.graph.node):
        if INPUT not in node.input:
            continue
        if node.op_type == "Conv" and attribute(node, "group") == 1:
            node.input[1] = builder.constant(weights[node.input[1]][:, ::-1])
        else:
            swapped = builder.add("Gather", INPUT, np.array([2, 1, 0], np.int64), axis=1)
            node.input[:] = [swapped if name == INPUT else name for name in node.input]


def _check_batch(
    model: onnx.ModelProto, pair: np.ndarray, expected: list[np.ndarray], queries: bool
) -> None:
    problem = "the network cannot be made to take a batch; export it with a free batch axis"
    if not all(np.isfinite(value).all() for value in expected):
        raise SetupError("the network's outputs are not finite numbers; its weights may be damaged")
    try:
        outputs = Session(model)(pair)
    except SetupError as error:
        raise SetupError(f"{problem} ({error})") from error
    if [each.shape for each in outputs] != [each.shape for each in expected]:
        raise SetupError(problem)
    got, wanted = (
        np.concatenate(
            [part / (np.abs(e).max() or 1) for part, e in zip(parts, expected, strict=True)], 2
        )
        for parts in (outputs, expected)
    )
    for rows, right in zip(got, wanted, strict=True):
        # A rounding can change a transformer's choice of its last query, which moves the rest.
        errors = np.abs((rows[nearest_rows(right, rows)] if queries else rows) - right).max(axis=1)
        if not (np.median(errors) < 1e-2 if queries else errors.max() < 1e-3):
            raise SetupError(problem)

"""An ONNX file as a SourceNetwork: one float32 picture of one size in, and standard operators."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx
from onnx import TensorProto, helper

from ssdserve.errors import SetupError
from ssdserve.models.bundle.check import check_self_contained
from ssdserve.models.importers import graph, structure
from ssdserve.models.importers.graph import Builder, Session, floats
from ssdserve.models.importers.heads import find_heads, other_models
from ssdserve.models.importers.onnx.external_weights import load_external_weights
from ssdserve.models.importers.onnx.floats import in_floats, input_quantisation, is_quantised
from ssdserve.models.importers.onnx.tf_export import is_tf_export, read_tf_export
from ssdserve.models.importers.queries.families import has_queries, query_family
from ssdserve.models.importers.settings import HEAD_FLAGS, ImportSettings, ask_for
from ssdserve.models.importers.source import (
    Reference,
    RunSource,
    Source,
    SourceNetwork,
    check_input_size,
    not_a_detector,
)
from ssdserve.models.importers.translation.nodes import explained
from ssdserve.models.importers.ultralytics import ExportFacts
from ssdserve.schema.model_spec import Defaults, ResizeSpec

_LOWEST_LEVELS: dict[int, int] = {TensorProto.UINT8: 0, TensorProto.INT8: -128}


def read_onnx(path: Path, file: onnx.ModelProto, settings: ImportSettings) -> Source:
    facts = ExportFacts({each.key: each.value for each in file.metadata_props})
    load_external_weights(path, file)
    other_models.refuse_two_stages(file)
    original = _with_one_input(file)
    with explained(f"{path} is damaged"):
        model, levels = in_floats(original), input_quantisation(original)
    check_self_contained(model)
    kinds = {node.op_type for node in graph.all_nodes(model.graph)}
    if unknown := sorted(kind for kind in kinds if not onnx.defs.has(kind)):
        raise SetupError(f"unsupported operator {', '.join(unknown)}")
    quantised = is_quantised(original)
    if is_tf_export(model):
        settings.refuse("the graph tells that itself", *HEAD_FLAGS, "size", "fit", "mean", "std")
        source = read_tf_export(model if quantised else original, original)
        reference = replace(source.reference, quantised=quantised)
        return replace(source, reference=reference, bgr=bool(settings.bgr))

    resize = _resize_inside(model)
    usual = query_family(model).size if has_queries(model) else None
    size = settings.size or facts.size or usual
    shape = _input_shape(model, size, settings.size, resize)
    file_input = original.graph.input[0].type.tensor_type
    scale, zero = levels or (1, 0)
    dequantises = any(node.op_type == "DequantizeLinear" for node in original.graph.node)

    def start() -> RunSource:
        # An integer or half-precision input would only add rounding to one side of the check.
        as_it_is = quantised or (file_input.elem_type == TensorProto.FLOAT and dequantises)
        run_as, kind = (original, file_input.elem_type) if as_it_is else (model, TensorProto.FLOAT)
        picture = helper.make_tensor_value_info(run_as.graph.input[0].name, kind, shape)
        session = Session(
            graph.cut(run_as, [picture], (value.name for value in run_as.graph.output))
        )
        dtype = helper.tensor_dtype_to_np_dtype(kind)

        def run(_photo: np.ndarray, image: np.ndarray) -> list[np.ndarray]:
            image = (image if shape[-3] == 3 else image.transpose(1, 2, 0)).reshape(shape)
            if dtype.kind != "f":
                image = np.rint(image / scale + zero).clip(np.iinfo(dtype).min, np.iinfo(dtype).max)
            outputs = session(np.ascontiguousarray(image, dtype))
            return [_real(original, index, value) for index, value in enumerate(outputs)]

        return run

    reference = Reference("ONNX Runtime", start, Defaults(), quantised)
    network = SourceNetwork(
        "Quantised ONNX" if quantised else "ONNX", _fixed(model, shape), reference
    )
    if resize:
        legacy = graph.attribute(resize, "coordinate_transformation_mode") == b"asymmetric"
        method = ResizeSpec(centres="legacy" if legacy else "half_pixel")
        declared = _width_and_height(graph.shape_of(model.graph.input[0]))
        network = replace(network, resize=method, photo_size=declared if all(declared) else None)
    if (lowest := _LOWEST_LEVELS.get(file_input.elem_type)) is not None:  # it takes pixels
        mean, std = zero - lowest, 1 / scale
        network = replace(network, mean=(mean, mean, mean), std=(std, std, std))
    return find_heads(facts.added_to(network), settings)


def _with_one_input(file: onnx.ModelProto) -> onnx.ModelProto:
    """Other inputs become ones: sizes and scales, by which boxes are multiplied, and a mask."""
    weights = {tensor.name for tensor in file.graph.initializer}
    inputs = [value for value in file.graph.input if value.name not in weights]
    for value in list(inputs):
        shape, kind = graph.shape_of(value), value.type.tensor_type.elem_type
        is_mask = len(shape) == 3 and kind in (TensorProto.INT64, TensorProto.BOOL)
        if len(inputs) > 1 and (shape[-1:] == (2,) or is_mask):
            inputs.remove(value)
            ones = np.ones([side or 1 for side in shape], helper.tensor_dtype_to_np_dtype(kind))
            Builder(file).add("Identity", ones, output=value.name)
    if len(inputs) != 1:
        listed = ", ".join(f"{value.name} {list(graph.shape_of(value))}" for value in inputs)
        raise not_a_detector(f"it takes {listed or 'nothing'}, not one image")
    return graph.cut(file, inputs, [value.name for value in file.graph.output])


def _resize_inside(model: onnx.ModelProto) -> onnx.NodeProto | None:
    first = next((node for node in model.graph.node if node.op_type == "Conv"), None)
    before = structure.upstream(graph.producers(model.graph), *first.input[:1]) if first else ()
    return next((node for node in before if node.op_type == "Resize"), None)


def _input_shape(
    model: onnx.ModelProto,
    size: tuple[int, int] | None,
    given: tuple[int, int] | None,
    resize: onnx.NodeProto | None,
) -> graph.Shape:
    """With every free axis fixed. torchvision's exports take one picture with no batch axis."""
    shape = graph.shape_of(model.graph.input[0])
    if len(shape) not in (3, 4) or not (3 in (shape[-3], shape[-1]) or not any(shape[-3:])):
        raise not_a_detector(f"it takes {list(shape)}, not colour images")
    if len(shape) == 4 and shape[0] > 1:
        raise SetupError(f"the model takes batches of {shape[0]}; export it with a batch of 1")
    channels_last = shape[-1] == 3 != shape[-3]

    def shaped(width: int, height: int) -> graph.Shape:
        return (1, *((height, width, 3) if channels_last else (3, height, width)))[-len(shape) :]

    width, height = _width_and_height(shape)
    if resize:  # the server resizes, so the graph gets pictures that it has no need to
        sizes = {_resized(model, resize, shaped(*each)) for each in ((200, 90), (90, 200))}
        width, height = (sizes.pop() if len(sizes) == 1 else None) or (width, height)
    if not (width and height):
        if not size:
            raise ask_for("--size WIDTHxHEIGHT: the input size that it was trained at")
        width, height = size
    if given not in (None, (width, height)):
        raise SetupError(f"--size does not fit: the model takes only {width}x{height}")
    check_input_size(width, height)
    return shaped(width, height)


def _resized(
    model: onnx.ModelProto, resize: onnx.NodeProto, shape: graph.Shape
) -> tuple[int, int] | None:
    """The width and height that the graph makes of an input of this shape, if it takes one."""
    part = graph.cut(model, [floats(model.graph.input[0].name, shape)], resize.output)
    try:
        (image,) = Session(part)(np.zeros(shape, np.float32))
    except SetupError:
        return None
    return _width_and_height(image.shape)


def _width_and_height(shape: graph.Shape) -> tuple[int, int]:
    return (shape[-2], shape[-3]) if shape[-1] == 3 != shape[-3] else (shape[-1], shape[-2])


def _fixed(model: onnx.ModelProto, shape: graph.Shape) -> onnx.ModelProto:
    name, outputs = model.graph.input[0].name, [value.name for value in model.graph.output]
    model = graph.cut(model, [floats(name, shape)], outputs)
    if len(shape) == 4:
        return model
    Builder(model).add("Reshape", f"{name}/batch", np.array(shape, np.int64), output=name)
    return graph.cut(model, [floats(f"{name}/batch", (1, *shape))], outputs)


def _real(model: onnx.ModelProto, index: int, value: np.ndarray) -> np.ndarray:
    """An output's real values, if the file leaves it quantised."""
    node = graph.producers(model.graph).get(model.graph.output[index].name)
    if not (node and node.op_type == "QuantizeLinear"):
        return value
    constants = graph.constants(model.graph)
    scale, zero, *_ = *(constants[name] for name in node.input[1:]), 0
    return (value.astype(np.float32) - zero) * scale

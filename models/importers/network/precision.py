"""Whether a network gives the same boxes in half precision."""

from collections.abc import Callable, Iterable, Iterator
from copy import deepcopy
from dataclasses import replace
from itertools import chain

import msgspec
import numpy as np
import onnx
from onnx import helper, numpy_helper

from ssdserve.models.bundle import Bundle
from ssdserve.models.engines.large_values import LARGEST_HALF, with_large_values
from ssdserve.models.engines.sample import IMPORT_TOLERANCE, Sample
from ssdserve.models.importers import graph, structure
from ssdserve.schema.model_spec import InputSpec

_LAYERS = "Conv", "ConvTranspose", "Gemm", "MatMul"


def with_precision(
    bundle: Bundle, photos: Callable[[], Iterable[np.ndarray]]
) -> tuple[Bundle, str | None]:
    """The bundle, marked fp32 if fp16 would spoil it, and then a note that says why.

    `photos` gives inputs to try beside the samples.
    """
    network, sample = onnx.load_model_from_string(bundle.network), Sample(bundle)
    in_fp32 = replace(bundle, manifest=msgspec.structs.replace(bundle.manifest, precision="fp32"))

    def peaks(names: set[str]) -> dict[str, float]:
        inputs = chain(sample.images, _harsh_inputs(bundle.manifest.input), photos())
        return _peaks(network, sorted(names), inputs)

    # In a transformer only the layers count. Between them it masks with huge numbers on purpose.
    queries = bundle.manifest.head.coding == "queries"
    nodes = [node for node in network.graph.node if node.op_type in _LAYERS or not queries]
    limits = {name for node in nodes if node.op_type == "Clip" for name in node.input[1:]}
    watched = {name for node in nodes for name in (*node.input, *node.output) if name} - limits
    weights = [value for name, value in graph.constants(network.graph).items() if name in watched]
    if (peak := max(map(_peak, weights), default=0)) > LARGEST_HALF:
        return in_fp32, f"Its weights reach {peak:.3g}, too much for fp16, so it will run in fp32."
    computed = _computed_floats(network)
    found = peaks(watched & computed)
    if (peak := max(found.values(), default=0)) > LARGEST_HALF:
        note = f"Some of its values reach {peak:.3g}, too much for fp16, and will be kept in fp32."
        return with_large_values(bundle, peaks(computed) if queries else found), note
    boxes, scores = graph.Session(_rounded(_with_fixed_choices(network, sample)))(sample.images)
    if fault := sample.disagreement(boxes, scores, IMPORT_TOLERANCE):
        return in_fp32, f"In fp16 {fault}, so it will run in fp32."
    return bundle, None


def _with_fixed_choices(network: onnx.ModelProto, sample: Sample) -> onnx.ModelProto:
    """With the queries that it chooses for the samples in fp32.

    Any rounding swaps candidates that all but tie. RF-DETR gives each rank an embedding of its
    own, so a swap moves both boxes, and that is no fault of half precision.
    """
    if not (choices := [node.output[1] for node in network.graph.node if node.op_type == "TopK"]):
        return network
    chosen = graph.Session(graph.cut(network, network.graph.input, choices))(sample.images)
    fixed = deepcopy(network)
    builder = graph.Builder(fixed)
    names = dict(zip(choices, map(builder.constant, chosen), strict=True))
    for node in fixed.graph.node:
        node.input[:] = [names.get(name, name) for name in node.input]
    return fixed


def _rounded(network: onnx.ModelProto) -> onnx.ModelProto:
    """The network with each convolution's weights, input and result rounded to halves."""
    rounded = deepcopy(network)
    for tensor in rounded.graph.initializer:
        if len(tensor.dims) == 4 and tensor.data_type == onnx.TensorProto.FLOAT:
            values = numpy_helper.to_array(tensor).astype(np.float16).astype(np.float32)
            tensor.CopyFrom(numpy_helper.from_array(values, tensor.name))
    del rounded.graph.node[:]
    for node in map(deepcopy, network.graph.node):
        if node.op_type != "Conv":
            rounded.graph.node.append(node)
            continue
        source, target = node.input[0], node.output[0]
        node.input[0], node.output[0] = f"{target}/input", f"{target}/exact"
        before, after = _rounding(source, node.input[0]), _rounding(node.output[0], target)
        rounded.graph.node.extend([*before, node, *after])
    return rounded


def _rounding(source: str, target: str) -> list[onnx.NodeProto]:
    half = f"{target}/half"
    return [
        helper.make_node("Cast", [source], [half], to=onnx.TensorProto.FLOAT16),
        helper.make_node("Cast", [half], [target], to=onnx.TensorProto.FLOAT),
    ]


def _peaks(
    network: onnx.ModelProto, names: list[str], inputs: Iterable[np.ndarray]
) -> dict[str, float]:
    """The largest magnitude of each of these tensors, on these [3, H, W] inputs."""
    probe = deepcopy(network)
    add = graph.Builder(probe).add
    outputs = [add("ReduceMax", add("Abs", name), keepdims=0) for name in names]
    run = graph.Session(graph.cut(probe, probe.graph.input, outputs))
    table = np.array([run(each[None]) for each in inputs], np.float64)
    return dict(zip(names, map(_peak, table.T), strict=True))


def _computed_floats(network: onnx.ModelProto) -> set[str]:
    values = onnx.shape_inference.infer_shapes(network).graph.value_info
    others = {v.name for v in values if v.type.tensor_type.elem_type != onnx.TensorProto.FLOAT}
    return structure.computed(network) - others


def _harsh_inputs(spec: InputSpec) -> Iterator[np.ndarray]:
    """Black, white, and saturated colours in blocks from one pixel wide to large."""
    random = np.random.default_rng(0)
    rows, columns = np.ogrid[: spec.height, : spec.width]
    colours = 255.0 * random.integers(0, 2, (spec.height, spec.width, 3))
    blocks = [colours[rows // side, columns // side] for side in (1, 4, 24)]
    for pixels in (np.zeros_like(colours), np.full_like(colours, 255), *blocks):
        yield ((pixels - spec.mean) / spec.std).transpose(2, 0, 1).astype(np.float32)


def _peak(values: np.ndarray) -> float:
    peak = np.abs(values).max(initial=0) if values.dtype.kind == "f" else 0
    return float(np.nan_to_num(peak, nan=np.inf, posinf=np.inf))

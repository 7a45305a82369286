"""Whether a network gives the same boxes in half precision."""

from collections.abc import Iterable, Iterator
from copy import deepcopy
from itertools import chain

import numpy as np
import onnx
from onnx import helper, numpy_helper

from ssdserve.models.bundle import Bundle
from ssdserve.models.engines.sample import IMPORT_TOLERANCE, Sample
from ssdserve.models.importers import graph, structure
from ssdserve.schema.model_spec import InputSpec

# Half of fp16's largest number: room for pictures that drive the network harder than those tried.
_LARGEST = 32752.0
_LAYERS = "Conv", "ConvTranspose", "Gemm", "MatMul"


def obstacle_to_fp16(bundle: Bundle, photos: Iterable[np.ndarray]) -> str | None:
    """Why the network must run in fp32, if it must. `photos` are inputs to try beside samples."""
    network, sample = onnx.load_model_from_string(bundle.network), Sample(bundle)
    inputs = chain(sample.images, _harsh_inputs(bundle.manifest.input), photos)
    if (
        peak := _largest_value(network, inputs, bundle.manifest.head.coding == "queries")
    ) > _LARGEST:
        return f"Its values reach {peak:.3g}, too much for fp16"
    boxes, scores = graph.Session(_rounded(network))(sample.images)
    fault = sample.disagreement(boxes, scores, IMPORT_TOLERANCE)
    return fault and f"In fp16 {fault}"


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


def _largest_value(network: onnx.ModelProto, inputs: Iterable[np.ndarray], queries: bool) -> float:
    """The largest magnitude among the weights, and the activations on these [3, H, W] inputs.

    In a transformer only the layers count. Between them it masks with huge numbers on purpose.
    """
    nodes = [n for n in network.graph.node if n.op_type in _LAYERS or not queries]
    limits = {name for node in nodes if node.op_type == "Clip" for name in node.input[1:]}
    names = {name for node in nodes for name in (*node.input, *node.output) if name} - limits
    constants = graph.constants(network.graph)
    weights = [constants[name] for name in names & constants.keys()]
    probe = deepcopy(network)
    add = graph.Builder(probe).add
    peaks = [
        add("ReduceMax", add("Abs", name), keepdims=0)
        for name in sorted(names & _computed_floats(network))
    ]
    run = graph.Session(graph.cut(probe, probe.graph.input, peaks))
    return max(_peak(weights), *(_peak(run(each[None])) for each in inputs))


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


def _peak(arrays: list[np.ndarray]) -> float:
    peaks = [np.abs(each).max(initial=0) for each in arrays if each.dtype.kind == "f"]
    return float(np.nan_to_num(np.max(peaks, initial=0), nan=np.inf, posinf=np.inf))

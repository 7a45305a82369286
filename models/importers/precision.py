"""Whether a network's numbers fit in half precision."""

from collections.abc import Iterable, Iterator
from copy import deepcopy
from itertools import chain

import numpy as np
import onnx
from onnx import numpy_helper

from ssdserve.model_spec import InputSpec
from ssdserve.models.importers import graph
from ssdserve.models.runners.sample import sample_images

# Half of fp16's largest number: room for pictures that drive the network harder than those tried.
_LARGEST = 32752.0
# Trained SSDs lose a few tenths of a percent. At a few percent, NMS keeps other boxes.
_MOST_ROUNDING_ERROR = 0.01


def obstacle_to_fp16(
    network: onnx.ModelProto, spec: InputSpec, photos: Iterable[np.ndarray]
) -> str | None:
    """Why the network must run in fp32, if it must. `photos` are inputs to try beside samples."""
    if (peak := _largest_value(network, chain(_harsh_inputs(spec), photos))) > _LARGEST:
        return f"Its values reach {peak:.3g}, too much for fp16"
    if (error := _rounding_error(network, sample_images(spec, 1))) > _MOST_ROUNDING_ERROR:
        return f"Rounding its weights to fp16 moves its outputs by {error:.1%}"
    return None


def _rounding_error(network: onnx.ModelProto, images: np.ndarray) -> float:
    """The relative error in the worse head, when the convolutions' weights are rounded."""
    rounded = deepcopy(network)
    for tensor in rounded.graph.initializer:
        if len(tensor.dims) == 4 and tensor.data_type == onnx.TensorProto.FLOAT:
            values = numpy_helper.to_array(tensor).astype(np.float16).astype(np.float32)
            tensor.CopyFrom(numpy_helper.from_array(values, tensor.name))
    heads = zip(graph.Session(network)(images), graph.Session(rounded)(images), strict=True)
    return max(float(np.linalg.norm(a - b) / (np.linalg.norm(a) or 1)) for a, b in heads)


def _largest_value(network: onnx.ModelProto, inputs: Iterable[np.ndarray]) -> float:
    """The largest magnitude among the weights, and the activations on these [3, H, W] inputs."""
    limits = {name for node in network.graph.node if node.op_type == "Clip" for name in node.input}
    weights = [v for name, v in graph.constants(network.graph).items() if name not in limits]
    everything = graph.cut(network, network.graph.input, graph.producers(network.graph))
    run = graph.Session(everything)
    return max(_peak(weights), *(_peak(run(each[None])) for each in inputs))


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

"""Whether a network's numbers fit in half precision."""

from collections.abc import Iterable, Iterator

import numpy as np
import onnx

from ssdserve.models.importers import graph
from ssdserve.specs import InputSpec

# Half of fp16's largest number: room for pictures that drive the network harder than those tried.
FP16_LIMIT = 32752.0


def largest_value(network: onnx.ModelProto, inputs: Iterable[np.ndarray]) -> float:
    """The largest magnitude among the weights, and the activations on these [3, H, W] inputs."""
    limits = {name for node in network.graph.node if node.op_type == "Clip" for name in node.input}
    weights = [v for name, v in graph.constants(network.graph).items() if name not in limits]
    everything = graph.cut(network, network.graph.input, graph.producers(network.graph))
    run = graph.Session(everything)
    return max(_peak(weights), *(_peak(run(each[None])) for each in inputs))


def harsh_inputs(spec: InputSpec) -> Iterator[np.ndarray]:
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

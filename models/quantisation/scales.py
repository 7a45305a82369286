"""How values and weights are rounded to 8 bits, and how a bundle's network records that.

The network keeps its float weights and operators. The scales are ONNX's own quantisation
annotations, which runtimes ignore. A value is stored in int8 only if it has one.
"""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace

import msgspec
import numpy as np
import onnx
from onnx import numpy_helper

from ssdserve.errors import SetupError
from ssdserve.models.bundle import Bundle
from ssdserve.models.bundle.manifest import INT8_FORMAT

_KEYS = "SCALE_TENSOR", "ZERO_POINT_TENSOR", "MEAN_TENSOR"
_LEAST_RANGE = 2**-14  # the kernels multiply by the range's reciprocal, in half precision


@dataclass(frozen=True, eq=False)
class Scale:
    """A byte q stands for (q - zero) × step."""

    step: float
    zero: int
    means: np.ndarray  # of each channel, in calibration; empty if unknown

    @classmethod
    def between(cls, low: float, high: float, means: np.ndarray) -> "Scale":
        """Zero is always within the range, and exact, since padding needs it."""
        low, high = min(low, 0), max(high, 0)
        step = float(np.float32(max(high - low, _LEAST_RANGE) / 255))
        return cls(step, round(-low / step), means)

    @classmethod
    def covering(cls, scales: Iterable["Scale"]) -> "Scale":
        """For a tensor that holds copies of several values."""
        first, *others = scales = list(scales)
        if not others:
            return first
        lows, highs = zip(*(scale.bounds for scale in scales), strict=True)
        return cls.between(min(lows), max(highs), np.zeros(0))

    @property
    def bounds(self) -> tuple[float, float]:
        return -self.zero * self.step, (255 - self.zero) * self.step


@dataclass(frozen=True)
class RoundedWeights:
    integers: np.ndarray  # int8 [outputs, inputs, taps], which multiply (q - zero)
    scales: np.ndarray  # [outputs], from a sum of those products to the result
    drift: np.ndarray  # [outputs]: what the rounding takes from the average result


def round_weights(weights: np.ndarray, steps: np.ndarray, means: np.ndarray) -> RoundedWeights:
    """From [outputs, inputs, taps], and each input channel's step and mean. The steps go into the
    weights, so the parts of a concatenation can each have their own."""
    folded = weights * steps[:, None].astype(np.float32)
    largest = np.abs(folded).max(axis=(1, 2), keepdims=True)
    scales = np.where(largest > 1e-30, largest / 127, 1)
    integers = np.rint(folded / scales)
    drift = (folded - integers * scales).sum(axis=2) @ (means / steps)
    return RoundedWeights(integers.astype(np.int8), scales.ravel(), drift)


def scales_of(bundle: Bundle) -> dict[str, Scale]:
    """By the name of the value."""
    graph = onnx.load_model_from_string(bundle.network).graph
    tensors, scales = {each.name: each for each in graph.initializer}, {}
    for annotation in graph.quantization_annotation:
        name = annotation.tensor_name
        parts = {each.key: each.value for each in annotation.quant_parameter_tensor_names}
        if not all(parts.get(key) in tensors for key in _KEYS):
            raise SetupError(f"{bundle.manifest.name} has half an int8 scale for {name!r}")
        step, zero, means = (numpy_helper.to_array(tensors[parts[key]]) for key in _KEYS)
        scales[name] = scale = Scale(float(step.item()), int(zero.item()), means.ravel())
        if not (0 < scale.step < np.inf and 0 <= scale.zero <= 255):
            raise SetupError(f"{bundle.manifest.name} has an impossible int8 scale for {name!r}")
    return scales


def with_scales(bundle: Bundle, scales: Mapping[str, Scale]) -> Bundle:
    """In int8, with these in place of any that it has. With none, it is back in fp16."""
    model = onnx.load_model_from_string(bundle.network)
    graph = model.graph
    old = {
        each.value
        for annotation in graph.quantization_annotation
        for each in annotation.quant_parameter_tensor_names
    }
    for tensor in [each for each in graph.initializer if each.name in old]:
        graph.initializer.remove(tensor)
    del graph.quantization_annotation[:]
    for name, scale in sorted(scales.items()):
        annotation = graph.quantization_annotation.add(tensor_name=name)
        parts = np.float32(scale.step), np.uint8(scale.zero), scale.means.astype(np.float32)
        for key, part in zip(_KEYS, parts, strict=True):
            graph.initializer.append(numpy_helper.from_array(np.asarray(part), f"{name}/{key}"))
            annotation.quant_parameter_tensor_names.add(key=key, value=f"{name}/{key}")
    changes = {"precision": "int8", "format_version": INT8_FORMAT} if scales else {}
    manifest = msgspec.structs.replace(bundle.manifest, **{"precision": "fp16", **changes})
    return replace(bundle, manifest=manifest, network=model.SerializeToString())

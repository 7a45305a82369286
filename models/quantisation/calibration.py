"""Watches the float network on photos, and chooses a range for each value."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass

import numpy as np
import onnx
from onnx import helper

from ssdserve.models.bundle import INPUT, Bundle
from ssdserve.models.engines.cpu import open_session, session_options
from ssdserve.models.quantisation.scales import Scale

_HALVES = np.arange(2**16, dtype=np.uint16).view(np.float16)  # every one, by its bits
_SHARES = np.geomspace(1, 1 / 16, 65)  # of an extreme value, at which to try a bound
# Least squared error alone clips too much: a detector's largest values are its detections.
_WEIGHT_OF_CLIPPING = 4


@dataclass(frozen=True)
class Observations:
    scales: dict[str, Scale]
    means: dict[str, np.ndarray]  # of each channel


def observe(
    bundle: Bundle, images: Iterable[np.ndarray], ranged: Collection[str], averaged: Collection[str]
) -> Observations:
    """Scales for the values named in `ranged`, and means for those and the `averaged`."""
    model, names = onnx.load_model_from_string(bundle.network), sorted({*ranged, *averaged})
    for name in ranged:  # a histogram with a bin for each half needs no bounds beforehand
        cast = helper.make_node("Cast", [name], [f"{name}/half"], to=onnx.TensorProto.FLOAT16)
        model.graph.node.append(cast)
    wanted = [*names, *(f"{name}/half" for name in ranged)]
    known = {each.name for each in model.graph.output}
    model.graph.output.extend(onnx.ValueInfoProto(name=n) for n in wanted if n not in known)
    network = model.SerializeToString()
    session = open_session(bundle, network, session_options(0), ["CPUExecutionProvider"])

    counts = {name: np.zeros(len(_HALVES), np.int64) for name in ranged}
    by_image: dict[str, list[np.ndarray]] = {name: [] for name in names}
    for image in images:
        values = dict(zip(wanted, session.run(wanted, {INPUT: image[None]}), strict=True))
        for name in names:
            by_image[name].append(_channel_means(values[name]))
        for name in ranged:
            bits = values[f"{name}/half"].view(np.uint16).ravel()
            counts[name] += np.bincount(bits, minlength=len(_HALVES))
    means = {name: np.mean(each, axis=0) for name, each in by_image.items()}
    scales = {name: Scale.between(*best_range(counts[name]), means[name]) for name in ranged}
    return Observations(scales, means)


def best_range(counts: np.ndarray) -> tuple[float, float]:
    """The bounds with the least error, from how often each half occurred."""
    used = (counts > 0) & np.isfinite(_HALVES) & (_HALVES != 0)  # a zero is stored exactly
    values, counts = _HALVES[used].astype(np.float64), counts[used]
    lows, below = _clipping(-values[values < 0], counts[values < 0])
    highs, above = _clipping(values[values > 0], counts[values > 0])
    rounding = counts.sum() * ((lows[:, None] + highs) / 255) ** 2 / 12
    errors = rounding + _WEIGHT_OF_CLIPPING * (below[:, None] + above)
    low, high = np.unravel_index(errors.argmin(), errors.shape)
    return -float(lows[low]), float(highs[high])


def _clipping(sizes: np.ndarray, counts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Bounds to try on one side of zero, and the squared error of clipping to each."""
    bounds = sizes.max(initial=0) * _SHARES
    return bounds, np.maximum(sizes - bounds[:, None], 0) ** 2 @ counts


def _channel_means(value: np.ndarray) -> np.ndarray:
    """A feature map has its channels second, and tokens have them last."""
    if value.ndim == 4:
        return value.mean(axis=(0, 2, 3))
    return value.reshape(-1, value.shape[-1]).mean(axis=0)

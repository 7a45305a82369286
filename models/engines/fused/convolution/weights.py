"""Weights, in the types and the order in which the kernels read them."""

import numpy as np

from ssdserve.models.engines.fused.convolution.layers import Conv, Depthwise


def conv_weights(layer: Conv) -> np.ndarray:
    """[depth, target channels, 16 bytes]: what the tensor cores read lies in one run."""
    padded = _to_chunks(layer.weights if layer.operands == "int8" else _to_half(layer.weights))
    grouped = padded.reshape(len(padded), -1, depth_group(layer), layer.lanes, layer.window.taps)
    return np.ascontiguousarray(grouped.transpose(1, 4, 2, 0, 3))


def conv_biases(layer: Conv) -> np.ndarray:
    """In int8, each channel has its scale before its bias."""
    if layer.scales is None:
        return _to_chunks(layer.bias.astype(np.float32))
    biases = layer.bias - layer.scales.astype(np.float64) * sum_start(layer)
    return _to_chunks(np.stack([layer.scales, biases], axis=1).astype(np.float32))


def sum_start(layer: Conv) -> np.float32:
    """The float whose bits an integer sum starts from. Added to those of 1.5 × 2²³, an integer
    under 2²² in size gives a float with no conversion, which takes a slow unit on most cards."""
    if layer.scales is None:
        return np.float32(0)
    sides = (side(layer.weights, 0).sum(axis=(1, 2, 3)) for side in (np.minimum, np.maximum))
    largest = 255 * max(np.abs(side).max() for side in sides)
    return np.float32(1.5 * 2**23 if largest < 2**22 else 0)


def depth_group(layer: Conv) -> int:
    """The depth runs through all taps for this many chunks before the next, so that the taps find
    each other's pixels in L1."""
    chunks = layer.weights.shape[1] // layer.lanes
    return 8 if chunks % 8 == 0 else chunks


def depthwise_filters(layer: Depthwise) -> np.ndarray | None:
    if layer.filters is None:
        return None
    filters, kind = layer.filters, layer.target.type
    if layer.gives_shares:
        filters = filters / (255 * kind.step)
        filters[-1] += kind.zero / 255
    return np.ascontiguousarray(_to_chunks(_to_half(filters).T).T)


def _to_chunks(values: np.ndarray) -> np.ndarray:
    """With zeros that fill the first axis up to whole chunks."""
    return np.pad(values, [(0, -len(values) % 8)] + [(0, 0)] * (values.ndim - 1))


def _to_half(values: np.ndarray) -> np.ndarray:
    with np.errstate(over="ignore"):  # the check at load reports an overflow
        return values.astype(np.float16)

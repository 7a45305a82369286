"""ONNX's operators that only move values, done on NumPy arrays in which -1 is a zero."""

from collections.abc import Callable

import numpy as np

from ssdserve.models.engines.fused.reading.nodes import Node
from ssdserve.models.engines.fused.tensors import NotCovered


def _reshape(node: Node, x: np.ndarray) -> np.ndarray:
    return x.reshape([size or x.shape[i] for i, size in enumerate(node.get("shape", index=1))])


def _squeeze(node: Node, x: np.ndarray) -> np.ndarray:
    axes = node.get("axes", index=1)
    return x.squeeze(None if axes is None else tuple(axes))


def _slice(node: Node, x: np.ndarray) -> np.ndarray:
    starts, ends = node.get("starts", index=1), node.get("ends", index=2)
    axes, steps = node.get("axes", range(len(starts)), 3), node.get("steps", [1] * len(starts), 4)
    cuts = [slice(None)] * x.ndim
    for axis, *cut in zip(axes, starts, ends, steps, strict=True):
        cuts[axis] = slice(*map(int, cut))
    return x[tuple(cuts)]


def split(node: Node, x: np.ndarray) -> list[np.ndarray]:
    axis, count = node.get("axis", 0), node.output_count
    sizes = node.get("split", [-(-x.shape[axis] // count)] * count, 1)
    return np.split(x, np.cumsum(sizes)[:-1], axis)


def _pad(node: Node, x: np.ndarray) -> np.ndarray:
    pads = np.zeros((x.ndim, 2), int)
    pads[list(node.get("axes", range(x.ndim), 3))] = np.reshape(
        node.get("pads", index=1), (2, -1)
    ).T
    x = x[tuple(slice(max(-low, 0), min(high, 0) or None) for low, high in pads)]
    if (mode := node.get("mode", "constant")) != "constant":
        return np.pad(x, pads.clip(0), mode)
    if np.any(node.get("value", 0, 2)):
        raise NotCovered("it pads with a value other than zero")
    return np.pad(x, pads.clip(0), constant_values=-1)


def _depth_to_space(node: Node, x: np.ndarray) -> np.ndarray:
    side, (_, _, height, width) = node.get("blocksize"), x.shape
    if node.get("mode", "DCR") == "DCR":
        blocks = x.reshape(side, side, -1, height, width).transpose(2, 3, 0, 4, 1)
    else:
        blocks = x.reshape(-1, side, side, height, width).transpose(0, 3, 1, 4, 2)
    return blocks.reshape(1, -1, height * side, width * side)


def _space_to_depth(node: Node, x: np.ndarray) -> np.ndarray:
    side = node.get("blocksize")
    height, width = x.shape[2] // side, x.shape[3] // side
    blocks = x.reshape(-1, height, side, width, side).transpose(2, 4, 0, 1, 3)
    return blocks.reshape(1, -1, height, width)


def resize_positions(node: Node) -> list[np.ndarray]:
    """For each axis of a Resize, where in the input each place of the output lies."""
    if (
        node.get("axes")
        or node.get("antialias")
        or node.get("keep_aspect_ratio_policy", "stretch") != "stretch"
    ):
        raise NotCovered("it has antialias, axes or keep_aspect_ratio_policy")
    before, sizes = np.array(node.shape, np.float32), node.get("sizes", index=3)
    scales = node.get("scales", index=2) if sizes is None else sizes.astype(np.float32) / before
    mode, positions = node.get("coordinate_transformation_mode", "half_pixel"), []
    for axis, (size, scale) in enumerate(zip(before, scales, strict=True)):
        count = int(size * scale if sizes is None else sizes[axis])
        places = np.arange(count, dtype=np.float32)
        if scale == 1:
            positions.append(places)
        elif mode == "asymmetric":
            positions.append(places / scale)
        elif mode == "align_corners":
            positions.append(places * (size - 1) / max(count - 1, 1))
        elif mode in ("half_pixel", "pytorch_half_pixel"):
            positions.append(((places + 0.5) / scale - 0.5) * (mode == "half_pixel" or count > 1))
        elif mode == "tf_half_pixel_for_nn":
            positions.append((places + 0.5) / scale)
        else:
            raise NotCovered(f"its coordinates are {mode}")
    return positions


def _nearest(node: Node, x: np.ndarray) -> np.ndarray:
    rounding = _ROUNDINGS[node.get("nearest_mode", "round_prefer_floor")]
    for axis, positions in enumerate(resize_positions(node)):
        x = x.take(rounding(positions).astype(int), axis, mode="clip")
    return x


_ROUNDINGS: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "floor": np.floor,
    "ceil": np.ceil,
    "round_prefer_floor": lambda x: np.ceil(x - 0.5),
    "round_prefer_ceil": lambda x: np.floor(x + 0.5),
}
MOVES: dict[str, Callable[[Node, np.ndarray], np.ndarray]] = {
    "Reshape": _reshape,
    "Flatten": lambda node, x: x.reshape(np.prod(x.shape[: node.get("axis", 1)], dtype=int), -1),
    "Squeeze": _squeeze,
    "Unsqueeze": lambda node, x: np.expand_dims(x, tuple(node.get("axes", index=1))),
    "Transpose": lambda node, x: x.transpose(node.get("perm")),
    "Slice": _slice,
    "Gather": lambda node, x: x.take(node.get("indices", index=1), node.get("axis", 0)),
    "Expand": lambda node, x: x * np.ones(node.get("shape", index=1), x.dtype),
    "Tile": lambda node, x: np.tile(x, node.get("repeats", index=1)),
    "Pad": _pad,
    "DepthToSpace": _depth_to_space,
    "SpaceToDepth": _space_to_depth,
    "Resize": _nearest,
}

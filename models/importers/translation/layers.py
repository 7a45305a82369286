"""Layers that every format has, as plain ONNX operators on planar (NCHW) tensors."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from math import prod
from typing import Any

import numpy as np

from ssdserve.models.importers.network.finishing import same_padding
from ssdserve.models.importers.translation.tracer import (
    GraphTracer,
    Operand,
    Value,
    constant,
    is_whole,
)


@dataclass(frozen=True)
class SlidingWindow:
    """Each field is (vertical, horizontal)."""

    kernel: Sequence[int]
    strides: Sequence[int]
    before: Sequence[int] = (0, 0)
    after: Sequence[int] = (0, 0)
    dilations: Sequence[int] = (1, 1)

    def __post_init__(self) -> None:
        sizes, pads = (*self.kernel, *self.strides, *self.dilations), (*self.before, *self.after)
        if (len(sizes), len(pads)) != (6, 4) or min(sizes) < 1 or min(pads) < 0:
            raise ValueError(f"{self} is no two-dimensional window")

    def same(self, x: Operand) -> "SlidingWindow":
        """Padded as by TensorFlow's SAME."""
        pads = map(same_padding, x.shape[2:], self.kernel, self.strides, self.dilations)
        before, after = zip(*pads, strict=True)
        return replace(self, before=before, after=after)

    def attributes(self) -> dict[str, Any]:
        pads = [*self.before, *self.after]
        return {"kernel_shape": list(self.kernel), "strides": list(self.strides), "pads": pads}


def convolve(
    t: GraphTracer, x: Operand, weights: Operand, bias: Operand | None, at: SlidingWindow
) -> Operand:
    """`weights` are [outputs, inputs of a group, height, width]."""
    groups, rest = divmod(x.shape[1], weights.shape[1])
    if rest or weights.shape[0] % groups or tuple(at.kernel) != weights.shape[2:]:
        raise ValueError(f"weights {list(weights.shape)} do not fit an input {list(x.shape)}")
    biases = [] if bias is None else [constant(bias).reshape(weights.shape[0])]
    fields = at.attributes() | {"dilations": list(at.dilations), "group": groups}
    return t.op("Conv", x, constant(weights), *biases, **fields)


def deconvolve(
    t: GraphTracer, x: Operand, weights: Operand, at: SlidingWindow, extra: Sequence[int]
) -> Operand:
    """`weights` are [inputs, outputs of a group, height, width] for each group in turn."""
    weights = constant(weights)
    fields = at.attributes() | {"dilations": list(at.dilations), "output_padding": list(extra)}
    joined = weights.reshape(x.shape[1], *weights.shape[2:])
    return t.op("ConvTranspose", x, joined, group=len(weights), **fields)


def pool(
    t: GraphTracer,
    x: Operand,
    kind: str,
    at: SlidingWindow,
    round_up: bool = False,
    count_pads: bool = False,
) -> Operand:
    """Rounding up adds a last window that overhangs, unless it would start past the input."""
    overhang = [0, 0]
    for axis, size in enumerate(x.shape[2:] if round_up else ()):
        span, stride = size + at.before[axis] + at.after[axis] - at.kernel[axis], at.strides[axis]
        if span + -span % stride < size + at.before[axis]:
            overhang[axis] = -span % stride
    if count_pads and kind == "AveragePool" and any([*at.before, *at.after]):
        x = t.op("Pad", x, [0, 0, *at.before, 0, 0, *at.after])  # an overhang is never counted
        at = SlidingWindow(at.kernel, at.strides)
    after = [pad + more for pad, more in zip(at.after, overhang, strict=True)]
    return t.op(kind, x, **replace(at, after=after).attributes())


def arithmetic(t: GraphTracer, kind: str, *inputs: Operand) -> Operand:
    """Whole numbers stay whole only among themselves."""
    if not all(map(is_whole, inputs)):
        inputs = tuple(x if isinstance(x, Value) else x.astype(np.float32) for x in inputs)
    return t.op(kind, *inputs)


def by_channel(x: Operand, values: Operand) -> np.ndarray:
    """One value, or one for each of x's channels, shaped to broadcast."""
    if prod(values.shape) not in (1, x.shape[1]):
        raise ValueError(f"{prod(values.shape)} values do not fit {x.shape[1]} channels")
    each = np.broadcast_to(constant(values).ravel(), x.shape[1])
    return each.reshape(-1, *[1] * (len(x.shape) - 2))


def affine(t: GraphTracer, x: Operand, scale: Any, shift: Any) -> Operand:
    """x · scale + shift, merged with another such step before it."""
    if (added := _with_constant(x, "Add")) and (scaled := _with_constant(added[0], "Mul")):
        x, scale, shift = scaled[0], scaled[1] * scale, added[1] * scale + shift
    return t.op("Add", t.op("Mul", x, np.float32(scale)), np.float32(shift))


def batch_norm(t: GraphTracer, x: Operand, parts: Sequence[Operand], epsilon: float) -> Operand:
    gamma, beta, mean, variance = (by_channel(x, part).astype(np.float64) for part in parts)
    scale = gamma / np.sqrt(variance + epsilon)
    return affine(t, x, scale, beta - mean * scale)


def leaky(t: GraphTracer, x: Operand, slopes: Operand) -> Operand:
    slopes = constant(slopes)
    if (slopes != slopes.flat[0]).any():
        return t.op("PRelu", x, slopes)
    return t.op("LeakyRelu", x, alpha=float(slopes.flat[0])) if slopes.any() else t.op("Relu", x)


def clip(t: GraphTracer, x: Operand, low: float, high: float) -> Operand:
    return t.op("Clip", x, float(low), float(high))


def normalise(t: GraphTracer, x: Operand, axes: Sequence[int], epsilon: float) -> Operand:
    """To unit length. The sum of squares is never a tensor, as it would overflow fp16."""
    length = t.op("ReduceL2", x, axes=list(axes), keepdims=1)
    return t.op("Div", x, t.op("Clip", length, float(epsilon) ** 0.5))


def local_response(
    t: GraphTracer,
    x: Operand,
    size: int,
    alpha: float,
    beta: float,
    bias: float,
    across: bool = True,
) -> Operand:
    """x / (bias + alpha · mean of x² over `size` channels, or size × size pixels) ** beta."""
    if size not in range(1, 32, 2):
        raise ValueError(f"a window of {size}")
    if across:
        return t.op("LRN", x, size=size, alpha=float(alpha), beta=float(beta), bias=float(bias))
    at = SlidingWindow((size, size), (1, 1)).same(x)
    mean = pool(t, t.op("Mul", x, x), "AveragePool", at, count_pads=True)
    return t.op("Mul", x, t.op("Pow", affine(t, mean, alpha, bias), -float(beta)))


def dense(t: GraphTracer, x: Operand, weights: Operand, bias: Operand | None) -> Operand:
    """`weights` are [outputs, inputs]."""
    y = t.op("MatMul", x, constant(weights).T)
    return y if bias is None else t.op("Add", y, constant(bias).ravel())


def matrix_product(
    t: GraphTracer, inputs: Sequence[Operand], transposed: Sequence[bool]
) -> Operand:
    def turned(x: Operand) -> Operand:
        *rest, rows, columns = range(len(x.shape))
        return t.op("Transpose", x, perm=[*rest, columns, rows])

    pairs = zip(inputs, transposed, strict=True)
    return t.op("MatMul", *(turned(x) if flag else x for x, flag in pairs))


def resize(
    t: GraphTracer, x: Operand, size: Sequence[int], mode: str, centres: str, **more: Any
) -> Operand:
    sizes = [*x.shape[:2], *size]
    fields = {"mode": mode, "coordinate_transformation_mode": centres} | more
    return t.op("Resize", x, None, None, sizes, **fields)


def repeat_pixels(t: GraphTracer, x: Operand, times: int) -> Operand:
    size = [side * times for side in x.shape[2:]]
    return resize(t, x, size, "nearest", "asymmetric", nearest_mode="floor")


def shuffle(t: GraphTracer, x: Operand, groups: int) -> Operand:
    """ShuffleNet's: takes a channel of each group in turn."""
    grouped = reshape(t, x, [1, groups, -1, *x.shape[2:]])
    return reshape(t, t.op("Transpose", grouped, perm=[0, 2, 1, 3, 4]), x.shape)


def reshape(t: GraphTracer, x: Operand, shape: Sequence[int]) -> Operand:
    """One side may be -1."""
    shape = np.broadcast_to(False, x.shape).reshape(shape).shape
    if isinstance(x, np.ndarray):
        return x.reshape(shape)
    return x if shape == x.shape else t.op("Reshape", x, np.array(shape, np.int64))


def squeeze(t: GraphTracer, x: Operand, axes: Sequence[int]) -> Operand:
    """Drops these sides of 1, or all if none is named."""
    gone = {axis % len(x.shape) for axis in axes} or range(len(x.shape))
    return reshape(t, x, [n for axis, n in enumerate(x.shape) if n != 1 or axis not in gone])


def reduction(t: GraphTracer, kind: str, x: Operand, axes: Sequence[int], keep: bool) -> Operand:
    if kind == "ReduceSum":
        return t.op(kind, x, axes, keepdims=int(keep))
    return t.op(kind, x, axes=axes, keepdims=int(keep))


def keep_zeros(x: Operand, shape: Sequence[int]) -> list[int]:
    """A 0 in a new shape keeps the input's side."""
    return [side or x.shape[axis] for axis, side in enumerate(shape)]


def index(t: GraphTracer, x: Operand, key: Sequence[Any]) -> Operand:
    """x[key], with NumPy's slices, integers, None and Ellipsis."""
    if isinstance(x, np.ndarray):
        return np.asarray(x[tuple(key)])
    shape = np.broadcast_to(False, x.shape)[tuple(key)].shape
    parts = [part for part in key if part is not None]
    if ... in parts:
        at = parts.index(...)
        parts[at : at + 1] = [slice(None)] * (len(x.shape) - len(parts) + 1)
    for axis, (part, side) in enumerate(zip(parts, x.shape, strict=False)):
        kept = range(side)[part if isinstance(part, slice) else slice(part, part + 1 or None)]
        if kept != range(side):  # so the batch axis is left alone
            stop = kept.stop if kept.stop >= 0 else -side - 1
            x = t.op("Slice", x, [kept.start], [stop], [axis], [kept.step])
    return reshape(t, x, shape)


def strided_key(ends: Sequence[Sequence[int]], masks: Sequence[Sequence[int]]) -> list[Any]:
    """The key of a StridedSlice, from its begins, ends and strides.

    `masks` flag the axes with no begin, no end, an ellipsis, a new axis, and a single index.
    """
    key: list[Any] = []
    for axis, (begin, end, stride) in enumerate(zip(*ends, strict=True)):
        from_start, to_end, rest, new, single = (any(mask[axis : axis + 1]) for mask in masks)
        span = slice(None if from_start else begin, None if to_end else end, stride)
        key.append(... if rest else None if new else begin * (not from_start) if single else span)
    return key


def split(t: GraphTracer, x: Operand, axis: int, sizes: Sequence[int]) -> list[Operand]:
    """One size may be -1, for the rest."""
    axis = range(len(x.shape))[axis]
    sizes = [size if size >= 0 else x.shape[axis] - sum(sizes) - 1 for size in sizes]
    if sum(sizes) != x.shape[axis]:
        raise ValueError(f"{x.shape[axis]} cannot be split into {len(sizes)} such parts")
    ends = np.cumsum([0, *sizes]).tolist()
    spans = map(slice, ends, ends[1:])
    return [index(t, x, [*[slice(None)] * axis, span]) for span in spans]


def split_evenly(t: GraphTracer, x: Operand, axis: int, parts: int) -> list[Operand]:
    if not 0 < parts <= min(x.shape[axis], 4096):
        raise ValueError(f"{x.shape[axis]} cannot be split into {parts}")
    return split(t, x, axis, [x.shape[axis] // parts] * parts)


def _with_constant(x: Operand, kind: str) -> tuple[Operand, np.ndarray] | None:
    made = isinstance(x, Value) and x.kind == kind and isinstance(x.inputs[1], np.ndarray)
    return x.inputs if made else None  # type: ignore[union-attr]

"""Follows a product of two computed matrices, node by node, to see if it is an attention.

Its scores are too many to number, so nothing is made of them until that is known.
"""

from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np
from onnx import TensorProto

from ssdserve.models.engines.fused.formulas import PRODUCT, Operation
from ssdserve.models.engines.fused.layers.attention import MOST_HEAD_CHUNKS, Attention, TokenRows
from ssdserve.models.engines.fused.layers.map import Map
from ssdserve.models.engines.fused.reading.layouts import by_rows
from ssdserve.models.engines.fused.reading.movement import MOVES
from ssdserve.models.engines.fused.reading.nodes import Node
from ssdserve.models.engines.fused.reading.reductions import reduced_axes, softmax_axes
from ssdserve.models.engines.fused.reading.views import Value, View, Views, shape_of
from ssdserve.models.engines.fused.tensors import NotCovered, Operand, Tensor


@dataclass(frozen=True, eq=False)
class AttentionScores:
    """What the nodes so far make of `scale · queries @ keysᵀ`, which have the same batch axes."""

    queries: np.ndarray
    keys: np.ndarray
    scale: float = 1.0
    # Softmax is one node, or these steps, along the last axis unless it is `transposed`.
    stage: Literal["scores", "maxima", "powers", "sums", "weights"] = "scores"
    transposed: bool = False
    is_shifted: bool = False  # by its maxima

    @property
    def shape(self) -> tuple[int, ...]:
        rows = self.queries.shape[-2]
        columns = 1 if self.stage in ("maxima", "sums") else self.keys.shape[-2]
        return *self.queries.shape[:-2], *((columns, rows) if self.transposed else (rows, columns))


def start_scores(views: Views, node: Node) -> AttentionScores | None:
    """If the node is a product that may begin an attention."""
    left, right = node.inputs
    if isinstance(right, np.ndarray) or min(len(shape_of(left)), len(shape_of(right))) < 2:
        return None
    batch = np.broadcast_shapes(shape_of(left)[:-2], shape_of(right)[:-2])
    queries, keys = views.numbers(left), views.numbers(right).swapaxes(-1, -2)
    return AttentionScores(_in_batch(queries, batch), _in_batch(keys, batch))


def follow_scores(
    views: Views, node: Node, inputs: list[Value | AttentionScores]
) -> AttentionScores | Value | None:
    """The node's result, or None if it is no part of an attention. The node's own inputs are only
    right in their shapes, where `inputs` has scores."""
    match node.kind, *inputs:
        case ("Identity" | "Dropout", AttentionScores() as x, *_):
            return x
        case ("Cast", AttentionScores() as x) if node.get("to") in (
            TensorProto.FLOAT,
            TensorProto.FLOAT16,
        ):
            return x
        case ("Transpose" | "Reshape", AttentionScores() as x, *_):
            return _rearranged(x, node)
        case ("Mul" | "Div" | "Add", AttentionScores(stage="scores") as x, np.ndarray() as y) | (
            "Mul" | "Add",
            np.ndarray() as y,
            AttentionScores(stage="scores") as x,
        ) if (y == y.flat[0]).all() and np.broadcast_shapes(y.shape, x.shape) == x.shape:
            value = float(y.flat[0])
            if node.kind == "Add":  # softmax ignores a constant, such as an empty mask
                return x if value == 0 else None
            scale = x.scale * value if node.kind == "Mul" else x.scale / (value or np.nan)
            return replace(x, scale=scale) if scale > 0 else None
        case ("Softmax", AttentionScores(stage="scores") as x):
            return _along(x, softmax_axes(node), "weights")
        case ("ReduceMax", AttentionScores(stage="scores") as x, *_) if node.get("keepdims", 1):
            return _along(x, reduced_axes(node), "maxima")
        case (
            "Sub",
            AttentionScores(stage="scores") as x,
            AttentionScores(stage="maxima") as y,
        ) if _are_of(x, y):
            return replace(y, stage="scores", is_shifted=True)
        case ("Exp", AttentionScores(stage="scores") as x):
            return replace(x, stage="powers")
        case ("ReduceSum", AttentionScores(stage="powers") as x, *_) if node.get("keepdims", 1):
            return _along(x, reduced_axes(node), "sums")
        case ("Div", AttentionScores(stage="powers") as x, AttentionScores(stage="sums") as y) if (
            _are_of(x, y)
        ):
            return replace(y, stage="weights")
        case (
            "IsNaN",
            AttentionScores(stage="weights"),
        ):  # a guard against rows that are all masked
            return np.array(False)
        case ("Where", np.ndarray() as condition, _, AttentionScores() as x) if not condition.any():
            return x
        case (
            "MatMul",
            AttentionScores(stage="weights", transposed=False) as x,
            View() | Tensor() | np.ndarray(),
        ):
            return _attend(views, x, views.numbers(node.inputs[1]))
        case (
            "MatMul",
            View() | Tensor() | np.ndarray(),
            AttentionScores(stage="weights", transposed=True) as x,
        ):
            result = _attend(views, x, views.numbers(node.inputs[0]).swapaxes(-1, -2))
            return result and View(result.numbers.swapaxes(-1, -2))
    return None


def read_attention(views: Views, node: Node) -> Value:
    """The operator of opset 23, without masks or a cache."""
    unusual = node.get("is_causal") or node.get("softcap") or node.output_count > 1
    if unusual or any(node.given[4:]) or np.any(node.get("attn_mask", 0, 3) != _no_mask(node)):
        raise NotCovered("it has a mask, a cache or a cap")
    arrays = [views.numbers(each) for each in node.inputs[:3]]
    if is_packed := len(node.shape) == 3:
        heads = node.get("q_num_heads"), *[node.get("kv_num_heads")] * 2
        arrays = [
            each.reshape(*each.shape[:2], count, -1).swapaxes(1, 2)
            for each, count in zip(arrays, heads, strict=True)
        ]
    queries, keys, values = (a.repeat(arrays[0].shape[1] // a.shape[1], 1) for a in arrays)
    result = _attend(
        views, AttentionScores(queries, keys, node.get("scale", keys.shape[-1] ** -0.5)), values
    )
    if result is None:
        raise NotCovered(f"its heads have over {8 * MOST_HEAD_CHUNKS} channels")
    return View(result.numbers.swapaxes(1, 2).reshape(*node.shape[:2], -1)) if is_packed else result


def _no_mask(node: Node) -> bool:
    return bool(np.asarray(node.get("attn_mask", 0, 3)).dtype == bool)


def _in_batch(matrices: np.ndarray, batch: tuple[int, ...]) -> np.ndarray:
    return np.broadcast_to(matrices, batch + matrices.shape[-2:])


def _are_of(x: AttentionScores, y: AttentionScores) -> bool:
    return x.scale == y.scale and any(
        x.queries is queries and x.keys is keys and x.transposed == transposed
        for queries, keys, transposed in (
            (y.queries, y.keys, y.transposed),
            (y.keys, y.queries, not y.transposed),
        )
    )


def _along(x: AttentionScores, axes: tuple[int, ...], stage: Any) -> AttentionScores | None:
    """Whichever side is normalised over is the keys."""
    last = len(x.shape) - 1
    if axes == (last - x.transposed,):
        return replace(x, stage=stage)
    if axes == (last - 1 + x.transposed,) and not x.is_shifted:
        return AttentionScores(x.keys, x.queries, x.scale, stage, not x.transposed)
    return None


def _rearranged(x: AttentionScores, node: Node) -> AttentionScores | None:
    """If it moves only the batch axes, and perhaps swaps the other two."""
    if x.stage in ("maxima", "sums"):
        return None
    if node.kind == "Reshape":
        shape = MOVES["Reshape"](node, np.broadcast_to(False, x.shape)).shape
        if shape[-2:] != x.shape[-2:]:
            return None
        queries, keys = (a.reshape(shape[:-2] + a.shape[-2:]) for a in (x.queries, x.keys))
        return replace(x, queries=queries, keys=keys)
    *batch, rows, columns = node.get("perm", range(len(x.shape))[::-1])
    if min(rows, columns) < len(batch):
        return None
    queries, keys = (a.transpose(*batch, -2, -1) for a in (x.queries, x.keys))
    return replace(x, queries=queries, keys=keys, transposed=x.transposed != (rows > columns))


def _attend(views: Views, x: AttentionScores, values: np.ndarray) -> View | None:
    if values.ndim < 2 or max(x.keys.shape[-1], values.shape[-1]) > 8 * MOST_HEAD_CHUNKS:
        return None
    batch = np.broadcast_shapes(x.shape[:-2], values.shape[:-2])
    (queries, a), (keys, b) = _unscaled(views, x.queries), _unscaled(views, x.keys)
    q, k, v = (
        _tokens(views, _in_batch(each, batch).reshape(-1, *each.shape[-2:]))
        for each in (queries, keys, values)
    )
    maker = views.makers.get(q.tensor)
    results = _results(q, v.chunks, follow=not maker or bool(maker.reads))
    views.add(Attention(results.tensor, q, k, v, results, x.scale * a * b))
    numbers = views.numbers(results.tensor).ravel()[_elements(results)[..., : values.shape[-1]]]
    return View(numbers.reshape(batch + numbers.shape[1:]))


def _unscaled(views: Views, numbers: np.ndarray) -> tuple[np.ndarray, float]:
    """What they were before a product with a positive number, and that number."""
    located = views.locate(numbers)
    if len(located) == 1 and numbers.min() >= 0:
        ((tensor, elements),) = located.items()
        match views.makers.get(tensor):
            case Map(
                formula=Operation(
                    code, (Operand() as x, float(scale)) | (float(scale), Operand() as x)
                )
            ):
                if code == PRODUCT and scale > 0 and (places := x.elements.ravel()).min() >= 0:
                    return views.numbers(x.tensor).ravel()[places[elements]], scale
    return numbers, 1.0


def _tokens(views: Views, numbers: np.ndarray) -> TokenRows:
    """From [heads, tokens, channels]. Those that do not lie in whole chunks at even steps are
    copied, with zeros that fill each head's last chunk."""
    if found := _tokens_in_place(views, numbers):
        return found
    heads, count, channels = numbers.shape
    padded = np.pad(numbers, ((0, 0), (0, 0), (0, -channels % 8)), constant_values=-1)
    rows = padded.swapaxes(0, 1).reshape(count, -1)
    copy = by_rows(views, rows, views.tensor).reshape(count, heads, -1).swapaxes(0, 1)
    if found := _tokens_in_place(views, copy):
        return found
    return _side_by_side(views.tensor(View(rows.T[None, :, :, None])), heads)


def _tokens_in_place(views: Views, numbers: np.ndarray) -> TokenRows | None:
    located = views.locate(numbers)
    if len(located) != 1 or numbers.min() < 0:
        return None
    ((tensor, elements),) = located.items()
    channels, pixels = np.divmod(elements[:, 0, 0], tensor.pixels)
    _, count, depth = numbers.shape
    step = int(elements[0, 1 % count, 0] - elements[0, 0, 0])
    starts = tuple(zip(pixels.tolist(), (channels // 8).tolist(), strict=True))
    tokens = TokenRows(tensor, starts, step, count, depth // 8)
    is_inside = step >= 0 and pixels.max() + (count - 1) * step < tensor.pixels
    return tokens if is_inside and np.array_equal(_elements(tokens), elements) else None


def _elements(tokens: TokenRows) -> np.ndarray:
    pixels, chunks = np.array(tokens.starts, np.int32).T[:, :, None, None]
    channels = 8 * chunks + np.arange(8 * tokens.chunks, dtype=np.int32)
    pixels = pixels + tokens.step * np.arange(tokens.count, dtype=np.int32)[:, None]
    elements: np.ndarray = channels * tokens.tensor.pixels + pixels
    return elements


def _results(queries: TokenRows, chunks: int, follow: bool) -> TokenRows:
    """To `follow` is to lie in the queries' own pixels, if that fills a tensor. Queries that are
    constants have no layout worth following."""
    pixels, first_chunks = np.array(queries.starts).T
    columns, slots = np.unique(first_chunks, return_inverse=True)
    target = Tensor(*queries.tensor.shape[1:], 8 * chunks * len(columns))
    starts = tuple(zip(pixels.tolist(), (chunks * slots).tolist(), strict=True))
    results = TokenRows(target, starts, queries.step, queries.count, chunks)
    filled = _elements(results)[..., 0]
    if follow and filled.size == len(np.unique(filled)) == target.pixels * len(columns):
        return results
    return _side_by_side(Tensor(queries.count, 1, 8 * chunks * len(starts)), len(starts))


def _side_by_side(tensor: Tensor, heads: int) -> TokenRows:
    chunks = tensor.chunks // heads
    return TokenRows(
        tensor, tuple((0, head * chunks) for head in range(heads)), 1, tensor.pixels, chunks
    )

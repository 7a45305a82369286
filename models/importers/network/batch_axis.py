"""Rewrites a graph that runs one picture so that it runs any number.

A tensor of shape [a, b, ...] for one picture gets the shape [N·a, b, ...]. A node that treats the
rows of its first axis apart, as most do, needs no change. Any other is *lifted*: its inputs are
reshaped to [N, a, b, ...], its axes move up by one, and its outputs are reshaped back.
"""

from collections.abc import Callable, Sequence
from math import prod
from typing import Any

import numpy as np
import onnx
from onnx import NodeProto

from ssdserve.models.importers import graph
from ssdserve.models.importers.graph import Builder, Shape, attribute

_RESHAPES = {"Reshape", "Flatten", "Squeeze", "Unsqueeze", "Identity"}
_BROADCASTS = {
    *("Add", "Sub", "Mul", "Div", "Pow", "Mod", "Min", "Max", "Sum", "Mean", "PRelu", "Where"),
    *("Equal", "Less", "LessOrEqual", "Greater", "GreaterOrEqual", "And", "Or", "Xor"),
}
# Operators with an `axis` attribute: its default, and how many of their inputs are data.
_ALONG_AN_AXIS = {
    **dict.fromkeys(("Softmax", "LogSoftmax", "TopK"), (-1, 1)),
    **dict.fromkeys(("LayerNormalization", "LpNormalization"), (-1, 1)),
    **dict.fromkeys(("Split", "ArgMax", "ArgMin"), (0, 1)),
    "GatherElements": (0, 2),
    "ScatterElements": (0, 3),
    "Concat": (0, None),
}


def free_batch_axis(model: onnx.ModelProto, shapes: dict[str, Shape]) -> None:
    """`model` is folded, and `shapes` are for one picture. Its nodes are left in any order."""
    nodes = list(model.graph.node)
    rewriter = _Rewriter(model, shapes)
    del model.graph.node[:]
    for node in nodes:
        rewriter.rewrite(node)
    for output in model.graph.output:
        if (name := rewriter.merged(output.name)) != output.name:
            rewriter.builder.add("Identity", name, output=output.name)


def _integers(values: Any) -> np.ndarray:
    return np.array(values, np.int64)


class _Rewriter:
    def __init__(self, model: onnx.ModelProto, shapes: dict[str, Shape]) -> None:
        self.builder, self.shapes = Builder(model), shapes
        self.constants = graph.constants(model.graph)
        self.picture = model.graph.input[0].name
        # For each tensor that depends on the picture: one that has its values in the same order,
        # and that one's shape after the first axis. Reshapes are added only where they are needed.
        self.held = {self.picture: (self.picture, shapes[self.picture][1:])}
        self._reshaped: dict[tuple[str, Shape], str] = {}

    def rewrite(self, node: NodeProto) -> None:
        if not any(name in self.held for name in node.input):
            self.builder.graph.node.append(node)
        elif node.op_type in _RESHAPES:
            self._alias(node)
        elif node.op_type in _BROADCASTS:
            self._broadcast(node)
        elif node.op_type in _ALONG_AN_AXIS:
            self._along_an_axis(node)
        elif node.op_type.startswith("Reduce"):
            self._reduce(node)
        else:
            _RULES.get(node.op_type, _Rewriter._keep)(self, node)

    def merged(self, name: str) -> str:
        """As [N·a, b, ...]. A constant stays as it is."""
        return self._shaped(name, self.shapes[name][1:]) if name in self.held else name

    def _lifted(self, name: str, rank: int = 0) -> str:
        """As [N, a, b, ...], with ones ahead of `a` up to `rank`. A constant stays as it is."""
        shape = self.shapes[name]
        return self._shaped(name, (1,) * (rank - len(shape)) + shape) if name in self.held else name

    def _shaped(self, name: str, rest: Shape) -> str:
        holder, own = self.held[name]
        if own != rest and (holder, rest) not in self._reshaped:
            target = _integers([-1, *rest])
            self._reshaped[holder, rest] = self.builder.add("Reshape", holder, target)
        return holder if own == rest else self._reshaped[holder, rest]

    def _repeated(self, name: str) -> str:
        """A constant becomes a tensor with a copy for each picture."""
        if name in self.held:
            return name
        add, shape = self.builder.add, self.shapes[name]
        rest = shape[1:] if shape[:1] == (1,) else shape
        count = add("Shape", self.picture, end=1)
        copies = add("Expand", name, add("Concat", count, _integers([1] * len(rest)), axis=0))
        self.held[copies], self.shapes[copies] = (copies, rest), shape
        return copies

    def _emit(self, node: NodeProto, inputs: Sequence[Any], lifted: bool, **changes: Any) -> None:
        """Adds the node with these inputs, and with these attributes in place of its own."""
        new = NodeProto(op_type=node.op_type, output=node.output, attribute=node.attribute)
        new.input.extend(x if isinstance(x, str) else self.builder.constant(x) for x in inputs)
        graph.set_attributes(new, **changes)
        for at, name in enumerate(node.output):
            if name:
                new.output[at] = f"{name}/lifted" if lifted else name
                self.held[name] = new.output[at], self.shapes[name][0 if lifted else 1 :]
        self.builder.graph.node.append(new)

    def _alias(self, node: NodeProto) -> None:
        self.held[node.output[0]] = self.held[node.input[0]]

    def _keep(self, node: NodeProto) -> None:
        first = self._repeated(node.input[0])
        self._emit(node, [self.merged(name) for name in (first, *node.input[1:])], lifted=False)

    def _rows_stay_apart(self, node: NodeProto, names: Sequence[str]) -> bool:
        """Whether these broadcast operands meet along the output's first axis only row by row."""
        result = self.shapes[node.output[0]]

        def fits(name: str) -> bool:
            shape = self.shapes[name]
            if name in self.held:
                return len(shape) == len(result) and shape[:1] == result[:1]
            return len(shape) < len(result) or shape[:1] == (1,)

        return bool(result) and all(map(fits, names))

    def _broadcast(self, node: NodeProto) -> None:
        if self._rows_stay_apart(node, node.input):
            self._emit(node, [self.merged(name) for name in node.input], lifted=False)
        else:
            rank = len(self.shapes[node.output[0]])
            self._emit(node, [self._lifted(name, rank) for name in node.input], lifted=True)

    def _expand(self, node: NodeProto) -> None:
        x, result = node.input[0], self.shapes[node.output[0]]
        if prod(result) == prod(self.shapes[x]):
            self._alias(node)
        elif self._rows_stay_apart(node, [x]):
            self._emit(node, [self.merged(x), _integers([1, *result[1:]])], lifted=False)
        else:
            self._emit(node, [self._lifted(x, len(result)), _integers(result)], lifted=True)

    def _matmul(self, node: NodeProto) -> None:
        left, right = node.input
        ranks = len(self.shapes[left]), len(self.shapes[right])
        by_weights = right not in self.held and ranks[1] <= 2 <= ranks[0]
        stacked = max(ranks) > 2 and min(ranks) > 1 and self._rows_stay_apart(node, node.input)
        if by_weights or stacked:
            self._emit(node, [self.merged(left), self.merged(right)], lifted=False)
            return
        rank = max(*ranks, 2)
        if right in self.held and ranks[1] == 1:  # a column
            right = self._shaped(right, (1,) * (rank - 2) + self.shapes[right] + (1,))
        else:
            right = self._lifted(right, rank)
        self._result(node, self.builder.add("MatMul", self._lifted(left, rank), right))

    def _gemm(self, node: NodeProto) -> None:
        left, right, *bias = filter(None, node.input)
        transposed = attribute(node, "transA", 0), attribute(node, "transB", 0)
        if not (right in self.held or transposed[0]) and self._rows_stay_apart(node, bias):
            self._keep(node)
            return
        add = self.builder.add
        factors = [self._lifted(self._repeated(left)), self._lifted(right)]
        for at, name in enumerate((self._repeated(left), right)):
            if transposed[at]:
                order = [0, 2, 1] if name in self.held else [1, 0]
                factors[at] = add("Transpose", factors[at], perm=order)
        terms = [add("MatMul", *factors), *(self._lifted(name, 2) for name in bias)]
        for at, scale in enumerate(attribute(node, name, 1.0) for name in ("alpha", "beta")):
            if at < len(terms) and scale != 1:
                terms[at] = add("Mul", terms[at], np.float32(scale))
        self._result(node, add("Add", *terms) if bias else terms[0])

    def _einsum(self, node: NodeProto) -> None:
        given, arrow, result = attribute(node, "equation").decode().replace(" ", "").partition("->")
        batch = min(set("ABCDEFGHIJKLMNOPQRSTUVWXYZ") - set(given))
        terms = zip(node.input, given.split(","), strict=True)
        given = ",".join(batch * (name in self.held) + term for name, term in terms)
        equation = f"{given}{arrow}{batch}{result}"
        self._emit(node, [*map(self._lifted, node.input)], lifted=True, equation=equation)

    def _result(self, node: NodeProto, tensor: str) -> None:
        """`tensor` has the output's values, picture by picture, in whatever shape."""
        self.held[node.output[0]] = tensor, (-1,)

    def _transpose(self, node: NodeProto) -> None:
        shape = self.shapes[x := node.input[0]]
        order = attribute(node, "perm") or list(reversed(range(len(shape))))
        if (moved := [axis for axis in order if shape[axis] > 1]) == sorted(moved):
            self._alias(node)
        elif order[0] == 0:
            self._keep(node)
        else:
            self._emit(node, [self._lifted(x)], lifted=True, perm=[0, *(at + 1 for at in order)])

    def _along_an_axis(self, node: NodeProto) -> None:
        default, count = _ALONG_AN_AXIS[node.op_type]
        data = [self._repeated(name) for name in node.input[:count]]
        rest = node.input[len(data) :]
        axis = attribute(node, "axis", default) % len(self.shapes[data[0]])
        if axis and len({self.shapes[name][0] for name in data}) == 1:
            self._emit(node, [*map(self.merged, data), *rest], lifted=False)
        else:
            self._emit(node, [*map(self._lifted, data), *rest], lifted=True, axis=axis + 1)

    def _reduce(self, node: NodeProto) -> None:
        rank = len(self.shapes[x := node.input[0]])
        as_input = len(node.input) > 1 and bool(node.input[1])
        given = self.constants[node.input[1]] if as_input else attribute(node, "axes", ())
        axes = np.mod(given, rank) if len(given) else np.arange(rank)
        if axes.all():
            self._keep(node)
        elif graph.takes_axes_as_input(node, self.builder.opset):
            self._emit(node, [self._lifted(x), _integers(axes + 1)], lifted=True)
        else:
            self._emit(node, [self._lifted(x)], lifted=True, axes=(axes + 1).tolist())

    def _slice(self, node: NodeProto) -> None:
        before, after = self.shapes[x := node.input[0]], self.shapes[node.output[0]]
        given: Any = [self.constants[name] if name else None for name in (*node.input[1:], "", "")]
        starts, ends, axes, steps = given[:4]
        axes = np.arange(len(starts)) if axes is None else axes % len(before)
        steps = np.ones_like(starts) if steps is None else steps
        cuts = np.array([before[axis] != after[axis] for axis in axes])
        cuts |= (steps < 0) & (np.take(before, axes) > 1)
        if not cuts.any():
            self._alias(node)
            return
        lifted = not axes[cuts].all()
        bounds = (_integers(each[cuts]) for each in (starts, ends, axes + lifted, steps))
        self._emit(node, [self._lifted(x) if lifted else self.merged(x), *bounds], lifted)

    def _gather(self, node: NodeProto) -> None:
        data, indices = node.input
        shape = self.shapes[data]
        axis = attribute(node, "axis", 0) % len(shape)
        if indices not in self.held:
            if shape[axis] == 1 == prod(self.shapes[indices]):
                self._alias(node)
            elif axis:
                self._keep(node)
            else:
                self._emit(node, [self._lifted(data), indices], lifted=True, axis=1)
        else:
            self._take(node, data, axis, self._shaped(indices, (prod(self.shapes[indices]),)))

    def _gather_nd(self, node: NodeProto) -> None:
        data, indices = node.input
        shape, (*places, depth) = self.shapes[data], self.shapes[indices]
        shared = attribute(node, "batch_dims", 0)
        if prod(shape[:shared]) > 1:
            inputs = [self._lifted(self._repeated(name)) for name in node.input]
            self._emit(node, inputs, lifted=True, batch_dims=shared + 1)
            return
        # One index into the flattened axes stands for each tuple.
        add, sides = self.builder.add, shape[shared : shared + depth]
        tuples = self._shaped(self._repeated(indices), (prod(places), depth))
        strides = _integers([prod(sides[at + 1 :]) for at in range(depth)])
        terms = add("Mul", add("Mod", tuples, _integers(sides)), strides)
        flat = add("ReduceSum", terms, _integers([2]), keepdims=0)
        rows = self._repeated(data)
        self.shapes[flattened := f"{node.output[0]}/rows"] = prod(sides), *shape[shared + depth :]
        self.held[flattened] = self.held[rows]
        self._take(node, flattened, 0, flat)

    def _take(self, node: NodeProto, data: str, axis: int, indices: str) -> None:
        """Gathers along `axis` by each picture's own `indices`, which are [N, count]."""
        add, shape = self.builder.add, self.shapes[data]
        ahead, behind = prod(shape[:axis]), prod(shape[axis + 1 :])
        outer = (ahead,) * (ahead > 1)
        rows = self._shaped(self._repeated(data), (*outer, shape[axis], behind))
        column = add("Unsqueeze", indices, _integers([1, 3] if outer else [2]))
        spread = add("Expand", column, _integers([1, *outer, 1, behind]))
        self._result(node, add("GatherElements", rows, spread, axis=-2))

    def _scatter_nd(self, node: NodeProto) -> None:
        """An assignment to a fixed part of a tensor is a choice among its old and new values."""
        data, indices, updates = node.input
        if indices in self.held or attribute(node, "reduction", b"none") != b"none":
            self._keep(node)
            return
        sizes = [prod(self.shapes[name]) for name in (data, updates)]
        origin = np.arange(sizes[0]).reshape(self.shapes[data])
        fresh = sizes[0] + np.arange(sizes[1]).reshape(self.shapes[updates])
        origin[tuple(np.moveaxis(self.constants[indices], -1, 0))] = fresh
        flat = [
            self._shaped(self._repeated(name), (size,))
            for name, size in zip((data, updates), sizes, strict=True)
        ]
        both = self.builder.add("Concat", *flat, axis=1)
        self._result(node, self.builder.add("Gather", both, _integers(origin.ravel()), axis=1))

    def _tile(self, node: NodeProto) -> None:
        if (repeats := self.constants[node.input[1]])[0] == 1:
            self._keep(node)
            return
        self._emit(node, [self._lifted(node.input[0]), _integers([1, *repeats])], lifted=True)

    def _resize(self, node: NodeProto) -> None:
        if len(node.input) < 4 or not node.input[3]:
            self._keep(node)
            return
        before, after = np.array(self.shapes[node.input[0]]), np.array(self.shapes[node.output[0]])
        scales = (after / before).astype(np.float32)
        # The output's size is floor(size · scale), so a scale must not have been rounded down.
        scales = np.where(scales * before < after, np.nextafter(scales, np.inf), scales)
        scales = scales[attribute(node, "axes", slice(None))]
        self._emit(node, [self.merged(node.input[0]), "", scales], lifted=False)


_RULES: dict[str, Callable[[_Rewriter, NodeProto], None]] = {
    "Einsum": _Rewriter._einsum,
    "Expand": _Rewriter._expand,
    "Gather": _Rewriter._gather,
    "GatherND": _Rewriter._gather_nd,
    "Gemm": _Rewriter._gemm,
    "MatMul": _Rewriter._matmul,
    "Resize": _Rewriter._resize,
    "ScatterND": _Rewriter._scatter_nd,
    "Slice": _Rewriter._slice,
    "Tile": _Rewriter._tile,
    "Transpose": _Rewriter._transpose,
}

"""Convolutions and pooling. Padding, slicing and joining before them go into the layer itself."""

import numpy as np

from ssdserve.models.engines.fused.convolution.layers import Conv, Depthwise, Window
from ssdserve.models.engines.fused.formulas import MAXIMUM, SUM
from ssdserve.models.engines.fused.kernel.formula_code import HALF_MAX
from ssdserve.models.engines.fused.layers.pool import GlobalPool
from ssdserve.models.engines.fused.reading.arithmetic import apply
from ssdserve.models.engines.fused.reading.nodes import Node
from ssdserve.models.engines.fused.reading.views import Value, View, Views
from ssdserve.models.engines.fused.tensors import (
    NotCovered,
    Operand,
    Span,
    Tensor,
    ceil_div,
    whole_chunks,
)

_MOST_SOURCES = 12
_MOST_GROUP_LAYERS = 8
_MOST_PHASES = 8  # along one axis of a space-to-depth that a window takes in
_MOST_TAPS = 121  # of a depthwise layer, whose kernel is unrolled


def read_conv(views: Views, node: Node) -> Value:
    weights = node.get("W", index=1)
    bias = node.get("B", np.zeros(len(weights), np.float32), 2)
    window, sides, _ = _window_of(node, weights.shape[2:])
    return _in_groups(views, node, window, weights, bias, sides)


def read_conv_transpose(views: Views, node: Node) -> Value:
    """A convolution with channels for each output pixel of a stride, and then depth-to-space."""
    weights, groups = node.get("W", index=1), node.get("group", 1)
    if weights.ndim != 4 or node.get("output_shape"):
        raise NotCovered("it has an output_shape, or is not over a feature map")
    (down, across), (dy, dx) = strides, dilations = [
        node.get(name, (1, 1)) for name in ("strides", "dilations")
    ]
    reaches = [
        (size - 1) * step + 1 for size, step in zip(weights.shape[2:], dilations, strict=True)
    ]
    taps = tuple(map(ceil_div, reaches, strides))
    spread = np.zeros((*weights.shape[:2], taps[0] * down, taps[1] * across), np.float32)
    spread[:, :, : reaches[0] : dy, : reaches[1] : dx] = weights
    spread = spread.reshape(groups, -1, weights.shape[1], taps[0], down, taps[1], across)
    filters = spread.transpose(0, 4, 6, 2, 1, 3, 5)[..., ::-1, ::-1]
    bias = node.get("B", np.zeros(groups * weights.shape[1], np.float32), 2)
    bias = np.broadcast_to(bias.reshape(groups, 1, 1, -1), filters.shape[:4])

    rows, columns = (_kept_outputs(node, axis, strides[axis], reaches[axis]) for axis in (0, 1))
    top, left = rows[0] // down, columns[0] // across
    window = Window(taps, pads=(taps[0] - 1 - top, taps[1] - 1 - left))
    sides = rows[-1] // down + 1 - top, columns[-1] // across + 1 - left
    y = _in_groups(views, node, window, filters.reshape(bias.size, -1, *taps), bias.ravel(), sides)
    fine = views.numbers(y).reshape(*bias.shape, *sides).transpose(0, 3, 4, 1, 5, 2)
    fine = fine.reshape(1, -1, sides[0] * down, sides[1] * across)
    return View(
        fine[:, :, rows[0] % down :, columns[0] % across :][:, :, : len(rows), : len(columns)]
    )


def _kept_outputs(node: Node, axis: int, stride: int, reach: int) -> range:
    """Of a transposed convolution, once its padding is cut off."""
    side, mode = node.shape[2 + axis], node.get("auto_pad", "NOTSET")
    full = (side - 1) * stride + reach + node.get("output_padding", (0, 0))[axis]
    before, after = node.get("pads", [0] * 4)[axis::2]
    if mode.startswith("SAME"):
        both = max(full - side * stride, 0)
        before = both // 2 if mode == "SAME_UPPER" else both - both // 2
        after = both - before
    return range(before, full - after)


def _in_groups(
    views: Views,
    node: Node,
    window: Window,
    weights: np.ndarray,
    bias: np.ndarray,
    sides: tuple[int, int],
) -> Value:
    source, groups, (channels, inputs) = node.inputs[0], node.get("group", 1), weights.shape[:2]
    if groups == 1:
        return convolve(views, source, window, weights, bias, sides)
    if inputs == 1 and channels == groups:
        filters = np.vstack([weights.reshape(channels, -1).T, bias])
        return _filter(views, source, window, filters, sides)

    # Groups go together, as dense layers of 64 channels or more with zeros off the diagonal.
    outputs, numbers, parts = channels // groups, views.numbers(source), []
    count = min(groups, max(channels // 64, 1), _MOST_GROUP_LAYERS)
    for some in np.array_split(np.arange(groups), count):
        own = slice(some[0] * outputs, (some[-1] + 1) * outputs)
        blocks = weights[own].reshape(len(some), outputs, 1, inputs, -1)
        dense = blocks * np.eye(len(some), dtype=np.float32)[:, None, :, None, None]
        dense = dense.reshape(len(some) * outputs, -1, *window.size)
        read = View(numbers[:, some[0] * inputs : (some[-1] + 1) * inputs])
        parts.append(views.numbers(convolve(views, read, window, dense, bias[own], sides)))
    return View(np.concatenate(parts, axis=1))


def convolve(
    views: Views,
    source: Value,
    window: Window,
    weights: np.ndarray,
    bias: np.ndarray,
    sides: tuple[int, int],
) -> Value:
    pieces = views.pieces(source)
    coarse = [piece for piece in pieces if _is_upsampled(piece)]
    if coarse and window == Window() and sides == pieces[0].shape[1:]:
        return _before_upsampling(views, coarse[0], source, weights, bias)
    if not 0 < len({piece.tensor for piece in pieces}) <= _MOST_SOURCES:
        pieces = [Operand.of(views.tensor(source))]
    if (absorbed := _absorb(pieces, window, sides)) is None:
        moved = [piece for piece in pieces if not piece.keeps_pixels]
        pieces = [*(piece for piece in pieces if piece.keeps_pixels), views.gather(moved)]
        absorbed = window, [np.s_[:, :]] * len(pieces)
    window, taps = absorbed

    spans, columns, depth = [], {}, 0
    for tensor in dict.fromkeys(piece.tensor for piece in pieces):
        used = np.concatenate([piece.channels for piece in pieces if piece.tensor is tensor])
        first, last = int(used[used >= 0].min()) // 8, int(used.max()) // 8
        spans.append(Span(tensor, first, last + 1 - first))
        columns[tensor] = depth - 8 * first
        depth += 8 * spans[-1].chunks
    placed = np.zeros((len(weights), depth, *window.size), np.float32)
    for piece, (down, across) in zip(pieces, taps, strict=True):
        if piece.is_whole:  # the same as below, and far quicker
            placed[:, columns[piece.tensor] :, down, across][:, : weights.shape[1]] += weights
            continue
        for channel in np.flatnonzero(piece.channels >= 0):
            column = columns[piece.tensor] + piece.channels[channel]
            placed[:, column, down, across] += weights[:, channel]
    return views.add(Conv(Tensor(*sides, len(weights)), tuple(spans), window, placed, bias))


def _is_upsampled(piece: Operand) -> bool:
    is_full = min(piece.rows.min(), piece.columns.min()) >= 0
    return is_full and len(piece.rows) * len(piece.columns) >= 2 * piece.tensor.pixels > 2


def _before_upsampling(
    views: Views, piece: Operand, source: Value, weights: np.ndarray, bias: np.ndarray
) -> Value:
    """A 1×1 convolution does the upsampled part of its input at the size that it had."""
    own, tensor, numbers = piece.channels >= 0, piece.tensor, views.numbers(source)
    small = View(views.numbers(tensor)[:, piece.channels[own]])
    y = convolve(views, small, Window(), weights[:, own], bias, (tensor.height, tensor.width))
    upsampled = View(views.numbers(y)[:, :, piece.rows[:, None], piece.columns])
    if own.all():
        return upsampled
    sides = len(piece.rows), len(piece.columns)
    rest = convolve(views, View(numbers[:, ~own]), Window(), weights[:, ~own], 0 * bias, sides)
    return apply(views, SUM, rest, upsampled)


def read_pool(views: Views, node: Node) -> Value:
    window, sides, overhangs = _window_of(node, node.get("kernel_shape"))
    channels, height, width = node.shape[1:]
    if node.output_count > 1:
        raise NotCovered("its indices are used")
    if node.kind == "AveragePool" and node.get("count_include_pad") and any(node.get("pads", ())):
        if overhangs:
            raise NotCovered("it counts its padding and has ceil_mode")
        filters = np.full((window.taps + 1, channels), 1 / window.taps, np.float32)
        filters[-1] = 0
        return _filter(views, node.inputs[0], window, filters, sides)

    largest = node.kind == "MaxPool"
    if largest and window.taps <= 25 and (pooled := _max_of_padded(views, node, window, sides)):
        return pooled
    source = views.tensor(node.inputs[0])
    if sides == (1, 1) and window == Window((height, width), window.strides):
        return views.add(GlobalPool(Tensor(1, 1, channels), source, "max" if largest else "mean"))
    passes = [(window, sides)]
    if window.taps > 25:  # across, and then down
        fields = list(zip(_fields(window), _fields(Window()), strict=True))
        across = Window(*((plain[0], own[1]) for own, plain in fields))
        down = Window(*((own[0], plain[1]) for own, plain in fields))
        passes = [(across, (height, sides[1])), (down, sides)]
    for each, size in passes:
        layer = Depthwise(Tensor(*size, channels), source, each, "max" if largest else "average")
        source = views.add(layer)
    return source


def _max_of_padded(
    views: Views, node: Node, window: Window, sides: tuple[int, int]
) -> Value | None:
    """If a Pad comes first, it pools the tensor itself, and then takes in the edges' zeros."""
    pieces = views.pieces_in_place(node.inputs[0])
    if len(pieces) != 1 or pieces[0].keeps_pixels or any(node.get("pads", ())):
        return None
    (piece,), absorbed = pieces, _absorb(pieces, window, sides)
    if absorbed is None or not np.array_equal(piece.channels, range(piece.tensor.channels)):
        return None
    touches = []
    for table, count, size, stride, _, dilation in zip(
        piece.tables[1:], sides, *_fields(window), strict=True
    ):
        taps = stride * np.arange(count)[:, None] + dilation * np.arange(size)
        touches.append((np.append(table, 0).take(taps, mode="clip") < 0).any(axis=1))
    y: Value = views.add(
        Depthwise(Tensor(*sides, piece.tensor.channels), piece.tensor, absorbed[0], "max")
    )
    for edges in (touches[0][:, None], touches[1]):
        y = apply(views, MAXIMUM, y, np.where(edges, 0, -HALF_MAX))
    return y


def _fields(window: Window) -> tuple[tuple[int, ...], ...]:
    return window.size, window.strides, window.pads, window.dilations


def _filter(
    views: Views, source: Value, window: Window, filters: np.ndarray, sides: tuple[int, int]
) -> Tensor:
    if window.taps > _MOST_TAPS:
        raise NotCovered(f"it is depthwise with over {_MOST_TAPS} taps")
    pieces = views.pieces(source)
    target, (piece, *others) = Tensor(*sides, filters.shape[1]), pieces
    chunks = None if others or piece.channels.min() < 0 else whole_chunks(piece.channels)
    if chunks is None or not (absorbed := _absorb(pieces, window, sides)):
        return views.add(Depthwise(target, views.tensor(source), window, "filter", filters))
    is_all = np.array_equal(piece.channels, range(piece.tensor.channels))
    picked = None if is_all else chunks
    return views.add(Depthwise(target, piece.tensor, absorbed[0], "filter", filters, picked))


def _window_of(node: Node, size: tuple[int, ...]) -> tuple[Window, tuple[int, int], bool]:
    """Also the result's height and width, and whether the last window passes the padding."""
    if len(size) != 2:
        raise NotCovered(f"it has {len(size)} dimensions")
    strides, dilations = (tuple(node.get(name, (1, 1))) for name in ("strides", "dilations"))
    pads, mode = node.get("pads", [0] * 4), node.get("auto_pad", "NOTSET")
    befores, sides, overhangs = [], [], False
    for axis, (side, stride) in enumerate(zip(node.shape[2:], strides, strict=True)):
        reach, (before, after) = (size[axis] - 1) * dilations[axis] + 1, pads[axis::2]
        if mode.startswith("SAME"):
            both = max((ceil_div(side, stride) - 1) * stride + reach - side, 0)
            before = both // 2 if mode == "SAME_UPPER" else both - both // 2
            after = both - before
        steps, rest = divmod(before + side + after - reach, stride)
        if rest and node.get("ceil_mode") and (steps + 1) * stride < before + side:
            steps, overhangs = steps + 1, True
        befores.append(before)
        sides.append(steps + 1)
    return Window(tuple(size), strides, tuple(befores), dilations), (sides[0], sides[1]), overhangs


def _absorb(
    pieces: list[Operand], window: Window, sides: tuple[int, int]
) -> tuple[Window, list[tuple[slice, ...]]] | None:
    """A window on the pieces' own tensors that does the same, and each piece's taps in it.

    There is one if the pieces only pad their tensors or step through them, as space-to-depth does.
    """
    if len({piece.tensor.shape[1:] for piece in pieces}) > 1:
        return None
    axes, taps = [], []
    for axis, (size, stride, pad, dilation) in enumerate(zip(*_fields(window), strict=True)):
        read = np.arange((sides[axis] - 1) * stride + (size - 1) * dilation + 1) - pad
        lines = [_line(p.tables[axis + 1], p.tensor.shape[axis + 1], read) for p in pieces]
        steps, offsets = [step for step, _ in lines], [offset for _, offset in lines]
        if len(set(steps)) > 1 or (step := steps[0]) < 1:
            return None
        first, gap = min(offsets), dilation * step
        spread = max(offsets) - first
        if spread >= _MOST_PHASES:
            return None
        if spread:
            axes.append(((size - 1) * gap + 1 + spread, stride * step, pad * step - first, 1))
            taps.append([slice(o - first, o - first + (size - 1) * gap + 1, gap) for o in offsets])
        else:
            axes.append((size, stride * step, pad * step - first, gap if size > 1 else 1))
            taps.append([slice(None)] * len(pieces))
    return Window(*zip(*axes, strict=True)), list(zip(*taps, strict=True))


def _line(table: np.ndarray, size: int, read: np.ndarray) -> tuple[int, int]:
    """The step and the offset that give `table` at `read`, zeros included; else a step of 0."""
    places = np.flatnonzero(table >= 0)
    step = int(table[places[1]] - table[places[0]]) if len(places) > 1 else 1
    offset = int(table[places[0]] - places[0] * step)
    line = read * step + offset
    found = np.where((read >= 0) & (read < len(table)), table.take(read, mode="clip"), -1)
    return (step, offset) if (np.where(line < size, line.clip(-1), -1) == found).all() else (0, 0)

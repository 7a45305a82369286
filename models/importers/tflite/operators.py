"""Translates TFLite operators, quantised or not, into a float ONNX graph."""

import struct
from collections.abc import Callable, Sequence
from functools import partial, reduce
from typing import Any

import numpy as np
import tflite

from ssdserve.errors import SetupError
from ssdserve.models.importers.tflite.file import Operator, TfliteTensor
from ssdserve.models.importers.translation import layers
from ssdserve.models.importers.translation.ending import after_last_layers
from ssdserve.models.importers.translation.layers import SlidingWindow
from ssdserve.models.importers.translation.nodes import explained, refuse_unknown
from ssdserve.models.importers.translation.tracer import (
    GraphTracer,
    Operand,
    Value,
    constant,
    integers,
)

_Fused = tflite.ActivationFunctionType
_TO_PLANAR = [0, 3, 1, 2]
_UNROLLED_SAMPLING = {"BATCH_MATMUL", "FLOOR", "GATHER_ND"}


class TfliteTranslation:
    """Each tensor is kept planar (NCHW) or as TFLite lays it out, and transposed on demand."""

    def __init__(self, image: TfliteTensor, operators: Sequence[Operator]) -> None:
        self._planar: dict[TfliteTensor, Operand] = {}
        self._plain: dict[TfliteTensor, Operand] = {}
        if image.shape[3] == 3:
            self.tracer = GraphTracer([image.shape[axis] for axis in _TO_PLANAR])
            self._planar[image] = self.tracer.image
        else:  # PyTorch's converters keep its layout at the input
            self.tracer = GraphTracer(image.shape)
            self._plain[image] = self.tracer.image
        self.op = self.tracer.op
        self._decoder = after_last_layers(operators)  # which has no ReLU, whatever its ranges
        kinds = {operator.kind for operator in operators}
        if kinds >= _UNROLLED_SAMPLING:
            raise SetupError(
                "it is a transformer, such as RT-DETR, whose attention TFLite's converter has "
                "unrolled into gathers; export it to ONNX or OpenVINO instead"
            )
        refuse_unknown("TFLite", kinds, _OPERATORS)
        for number, operator in enumerate(operators):
            with explained(f"cannot translate operator {number}, {operator.kind}"):
                _OPERATORS[operator.kind](self, operator)

    def plain(self, tensor: TfliteTensor) -> Operand:
        if tensor.value is not None:
            return tensor.value
        if tensor not in self._plain:
            self._plain[tensor] = self.op("Transpose", self._planar[tensor], perm=[0, 2, 3, 1])
        return self._plain[tensor]

    def planar(self, tensor: TfliteTensor) -> Operand:
        if tensor not in self._planar:
            if isinstance(x := self.plain(tensor), np.ndarray):
                return np.array(x, ndmin=4).transpose(_TO_PLANAR)
            self._planar[tensor] = self.op("Transpose", x, perm=_TO_PLANAR)
        return self._planar[tensor]

    def _inputs(self, operator: Operator, count: int | None = None) -> tuple[list[Operand], bool]:
        """Those of an operator that works in either layout, and whether they are planar."""
        tensors = operator.inputs[:count]
        others = [self.plain(each) for each in tensors if each not in self._planar]
        planar = len(others) < len(tensors) and all(
            len(x.shape) == 4 or (isinstance(x, np.ndarray) and x.ndim < 4) for x in others
        )
        return list(map(self.planar if planar else self.plain, tensors)), planar

    def _keep(self, operator: Operator, x: Operand, planar: bool = False) -> None:
        (self._planar if planar else self._plain)[operator.outputs[0]] = x

    def _activate(self, operator: Operator, x: Operand, planar: bool = True) -> None:
        fused = getattr(operator.options, "FusedActivationFunction", lambda: _Fused.NONE)()
        output = operator.outputs[0]
        if fused == _Fused.NONE and output.scale and operator not in self._decoder:
            # Converters drop a ReLU that the saturation of the output's range makes redundant.
            levels = np.iinfo(output.dtype)
            if output.zero == levels.min:
                top = (levels.max - levels.min) * output.scale
                fused = _Fused.RELU6 if top < 6.01 else _Fused.RELU
        if fused == _Fused.RELU:
            x = self.op("Relu", x)
        elif fused in (_Fused.RELU6, _Fused.RELU_N1_TO_1):
            x = layers.clip(self.tracer, x, *((0, 6) if fused == _Fused.RELU6 else (-1, 1)))
        elif fused != _Fused.NONE:
            raise SetupError(f"unsupported fused activation (number {fused}) in {operator.kind}")
        self._keep(operator, x, planar)

    def convolution(self, operator: Operator) -> None:
        x, (filters, *bias) = self.planar(operator.inputs[0]), map(self.plain, operator.inputs[1:])
        depthwise = operator.kind == "DEPTHWISE_CONV_2D"
        weights = constant(filters).transpose([3, 0, 1, 2] if depthwise else _TO_PLANAR)
        dilations = operator.options.DilationHFactor(), operator.options.DilationWFactor()
        at = _window(operator, x, weights.shape[2:], dilations)
        y = layers.convolve(self.tracer, x, weights, bias[0] if bias else None, at)
        self._activate(operator, y)

    def deconvolution(self, operator: Operator) -> None:
        shape, filters, image, *bias = operator.inputs
        x, weights = self.planar(image), constant(self.plain(filters)).transpose(3, 0, 1, 2)
        output = Value("", tuple(np.take(integers(self.plain(shape)), _TO_PLANAR).tolist()))
        at = _window(operator, output, weights.shape[2:])
        full = (np.array(x.shape[2:]) - 1) * at.strides + at.kernel - at.before - at.after
        y = layers.deconvolve(self.tracer, x, weights[None], at, (output.shape[2:] - full).tolist())
        self._activate(operator, self.op("Add", y, self.planar(bias[0])) if bias else y)

    def mediapipe_deconvolution(self, operator: Operator) -> None:
        """Its options are a C struct: the padding (1 is SAME), and the two strides."""
        image, filters, bias = operator.inputs
        padding, *strides = struct.unpack_from("<3i", operator.options)
        x, weights = self.planar(image), constant(self.plain(filters)).transpose(3, 0, 1, 2)
        at = SlidingWindow(weights.shape[2:], strides[::-1])
        if padding == 1:
            at = at.same(Value("", (1, 1, *np.multiply(x.shape[2:], at.strides).tolist())))
        y = layers.deconvolve(self.tracer, x, weights[None], at, (0, 0))
        self._keep(operator, self.op("Add", y, self.planar(bias)), planar=True)

    def normalise(self, operator: Operator) -> None:
        (x,), planar = self._inputs(operator)
        self._keep(operator, layers.normalise(self.tracer, x, [1 if planar else -1], 1e-12), planar)

    def in_steps(self, operator: Operator, make: Callable[..., Operand]) -> None:
        """`make` takes `op` and the operator's inputs, in either layout."""
        inputs, planar = self._inputs(operator)
        self._keep(operator, make(self.op, *inputs), planar)

    def fully_connected(self, operator: Operator) -> None:
        x, weights, *bias = map(self.plain, operator.inputs)
        if not operator.options.KeepNumDims():
            x = layers.reshape(self.tracer, x, [-1, weights.shape[1]])
        y = layers.dense(self.tracer, x, weights, bias[0] if bias else None)
        self._activate(operator, y, planar=False)

    def pool(self, operator: Operator, kind: str) -> None:
        kernel = operator.options.FilterHeight(), operator.options.FilterWidth()
        x = self.planar(operator.inputs[0])
        self._activate(operator, layers.pool(self.tracer, x, kind, _window(operator, x, kernel)))

    def arithmetic(self, operator: Operator, kind: str) -> None:
        inputs, planar = self._inputs(operator)
        y = self._softmax_in_steps(*inputs) if kind == "Div" else None
        if y is None:
            y = reduce(partial(layers.arithmetic, self.tracer, kind), inputs)
        self._activate(operator, y, planar)

    def _softmax_in_steps(self, powers: Operand, total: Operand) -> Operand | None:
        """Keras spells one out as exp(x - max(x)) / sum(exp(x - max(x)))."""
        if not (isinstance(powers, Value) and isinstance(total, Value) and powers.kind == "Exp"):
            return None
        while total.kind in ("Relu", "Reshape"):
            total = total.inputs[0]
        if total.kind != "ReduceSum" or total.inputs[0] is not powers or total.inputs[1].size > 1:
            return None
        (x,), axis = powers.inputs, total.inputs[1].item()
        if x.kind == "Sub" and x.inputs[1].shape[axis:][:1] == (1,):  # no shift changes a softmax
            x = x.inputs[0]
        return self.op("Softmax", x, axis=axis)

    def elementwise(self, operator: Operator, kind: str, limits: Sequence[float] = ()) -> None:
        inputs, planar = self._inputs(operator)
        fields = {"alpha": operator.options.Alpha()} if kind == "LeakyRelu" else {}
        self._keep(operator, self.op(kind, *inputs, *limits, **fields), planar)

    def convert(self, operator: Operator) -> None:
        """Constants are already dense and dequantised, and all else is computed in floats."""
        (x,), planar = self._inputs(operator)
        output = operator.outputs[0]
        whole = output.dtype.kind in "iu" and not output.scale
        if isinstance(x, np.ndarray):
            x = x.astype(np.int64 if whole else np.float32, copy=False)
        elif whole:
            raise SetupError("unsupported TFLite model: it casts activations to whole numbers")
        self._keep(operator, x, planar)

    def shape(self, operator: Operator) -> None:
        (x,), planar = self._inputs(operator)
        shape = np.array(x.shape, np.int64)
        self._keep(operator, shape[[0, 2, 3, 1]] if planar else shape)

    def reduce(self, operator: Operator, kind: str) -> None:
        x, axes = map(self.plain, operator.inputs)
        y = layers.reduction(self.tracer, kind, x, integers(axes), operator.options.KeepDims())
        self._keep(operator, y)

    def pad(self, operator: Operator) -> None:
        (x,), planar = self._inputs(operator, 1)
        amounts, *fill = (constant(self.plain(each)) for each in operator.inputs[1:])
        pads = amounts[_TO_PLANAR if planar else slice(None)].T.ravel()
        mirrored = operator.kind == "MIRROR_PAD"
        if mirrored and operator.options.Mode() != tflite.MirrorPadMode.REFLECT:
            raise SetupError("unsupported TFLite operator: MIRROR_PAD that repeats the edge")
        values = (each.reshape(()) for each in fill)
        y = self.op("Pad", x, pads, *values, mode="reflect" if mirrored else "constant")
        self._keep(operator, y, planar)

    def concatenate(self, operator: Operator) -> None:
        (parts, planar), axis = self._inputs(operator), operator.options.Axis()
        axis = _TO_PLANAR.index(axis % 4) if planar else axis
        y = self.op("Concat", *parts, axis=axis)
        fused = operator.options.FusedActivationFunction() != _Fused.NONE
        (self._activate if fused else self._keep)(operator, y, planar)

    def split(self, operator: Operator) -> None:
        inputs, t = list(map(self.plain, operator.inputs)), self.tracer
        if operator.kind == "SPLIT":
            parts = layers.split_evenly(t, inputs[1], integers(inputs[0])[0], len(operator.outputs))
        elif operator.kind == "SPLIT_V":
            parts = layers.split(t, inputs[0], integers(inputs[2])[0], integers(inputs[1]))
        else:
            axis = operator.options.Axis()
            parts = layers.split_evenly(t, inputs[0], axis, len(operator.outputs))
            parts = [self.op("Squeeze", part, [axis]) for part in parts]
        self._plain |= zip(operator.outputs, parts, strict=True)

    def rearrange_blocks(self, operator: Operator, kind: str) -> None:
        x = self.planar(operator.inputs[0])
        self._keep(operator, self.op(kind, x, blocksize=operator.options.BlockSize()), planar=True)

    def resize(self, operator: Operator, mode: str) -> None:
        options, centres, rounding = operator.options, "asymmetric", "floor"
        if options and options.AlignCorners():
            centres, rounding = "align_corners", "round_prefer_ceil"
        elif options and options.HalfPixelCenters():
            centres, rounding = "half_pixel", "round_prefer_ceil"
        x, size = self.planar(operator.inputs[0]), integers(self.plain(operator.inputs[1]))
        y = layers.resize(self.tracer, x, size, mode, centres, nearest_mode=rounding)
        self._keep(operator, y, planar=True)

    def as_laid_out(self, operator: Operator, make: Callable[..., Operand]) -> None:
        """`make` takes the tracer, the operator's options and its inputs."""
        self._keep(operator, make(self.tracer, operator.options, *map(self.plain, operator.inputs)))


def _window(operator: Operator, x: Operand, kernel: Any, dilations: Any = (1, 1)) -> SlidingWindow:
    options = operator.options
    at = SlidingWindow(kernel, (options.StrideH(), options.StrideW()), dilations=dilations)
    return at.same(x) if options.Padding() == tflite.Padding.SAME else at


def _softmax(t: GraphTracer, options: Any, x: Operand) -> Operand:
    return t.op("Softmax", x if options.Beta() == 1 else t.op("Mul", x, options.Beta()), axis=-1)


def _reshape(t: GraphTracer, options: Any, x: Operand, shape: Operand | None = None) -> Operand:
    return layers.reshape(t, x, integers(options.NewShapeAsNumpy() if shape is None else shape))


def _squeeze(t: GraphTracer, options: Any, x: Operand) -> Operand:
    named = integers(options.SqueezeDimsAsNumpy()) if options.SqueezeDimsLength() else []
    return layers.squeeze(t, x, named)


def _pack(t: GraphTracer, options: Any, *parts: Operand) -> Operand:
    axis = options.Axis()
    return t.op("Concat", *(t.op("Unsqueeze", part, [axis]) for part in parts), axis=axis)


def _strided_slice(t: GraphTracer, options: Any, x: Operand, *ends: Operand) -> Operand:
    masks = options.BeginMask, options.EndMask, options.EllipsisMask, options.NewAxisMask
    bits = [[mask() >> axis & 1 for axis in range(8)] for mask in (*masks, options.ShrinkAxisMask)]
    return layers.index(t, x, layers.strided_key(list(map(integers, ends)), bits))


def _slice(t: GraphTracer, _options: Any, x: Operand, begins: Operand, sizes: Operand) -> Operand:
    spans = zip(integers(begins), integers(sizes), strict=True)
    return layers.index(t, x, [slice(at, None if size < 0 else at + size) for at, size in spans])


def _reverse(t: GraphTracer, _options: Any, x: Operand, axes: Operand) -> Operand:
    key = [slice(None)] * len(x.shape)
    for axis in integers(axes):
        key[axis] = slice(None, None, -1)
    return layers.index(t, x, key)


_IN_STEPS: dict[str, Callable[..., Operand]] = {
    "SQUARE": lambda op, x: op("Mul", x, x),
    "SQUARED_DIFFERENCE": lambda op, x, y: op("Mul", gap := op("Sub", x, y), gap),
    "RSQRT": lambda op, x: op("Div", 1.0, op("Sqrt", x)),
}
_AS_LAID_OUT: dict[str, Callable[..., Operand]] = {
    "SOFTMAX": _softmax,
    "RESHAPE": _reshape,
    "SQUEEZE": _squeeze,
    "EXPAND_DIMS": lambda t, _, x, axis: t.op("Unsqueeze", x, integers(axis)),
    "PACK": _pack,
    "STRIDED_SLICE": _strided_slice,
    "SLICE": _slice,
    "REVERSE_V2": _reverse,
    "BATCH_MATMUL": lambda t, options, x, y: layers.matrix_product(
        t, (x, y), (options.AdjX(), options.AdjY())
    ),
    "TRANSPOSE": lambda t, _, x, order: t.op("Transpose", x, perm=integers(order)),
    "GATHER": lambda t, options, x, at: t.op("Gather", x, at, axis=options.Axis()),
    "TILE": lambda t, _, x, times: t.op("Tile", x, integers(times)),
    "BROADCAST_TO": lambda t, _, x, shape: t.op("Expand", x, integers(shape)),
    "FILL": lambda t, _, shape, value: t.op("Expand", value, integers(shape)),
    "RANGE": lambda t, _, *ends: t.op("Range", *map(constant, ends)),
}
_ARITHMETIC = {"ADD": "Add", "ADD_N": "Add", "SUB": "Sub", "MUL": "Mul", "DIV": "Div"}
_ARITHMETIC |= {"MAXIMUM": "Max", "MINIMUM": "Min", "POW": "Pow"}
_ELEMENTWISE = {"PRELU": "PRelu", "LEAKY_RELU": "LeakyRelu", "HARD_SWISH": "HardSwish"}
_ELEMENTWISE |= {"LOGISTIC": "Sigmoid"}
_ELEMENTWISE |= {
    kind.upper(): kind for kind in ("Relu", "Elu", "Tanh", "Exp", "Log", "Sqrt", "Neg", "Abs")
}
_CLIPS = {"RELU6": (0.0, 6.0), "RELU_N1_TO_1": (-1.0, 1.0), "RELU_0_TO_1": (0.0, 1.0)}
_REDUCTIONS = {"MEAN": "ReduceMean", "SUM": "ReduceSum", "REDUCE_PROD": "ReduceProd"}
_REDUCTIONS |= {"REDUCE_MAX": "ReduceMax", "REDUCE_MIN": "ReduceMin"}

_T = TfliteTranslation
_OPERATORS: dict[str, Callable[[TfliteTranslation, Operator], None]] = {
    **{name: partial(_T.as_laid_out, make=make) for name, make in _AS_LAID_OUT.items()},
    **{name: partial(_T.arithmetic, kind=kind) for name, kind in _ARITHMETIC.items()},
    **{name: partial(_T.elementwise, kind=kind) for name, kind in _ELEMENTWISE.items()},
    **{name: partial(_T.elementwise, kind="Clip", limits=ends) for name, ends in _CLIPS.items()},
    **{name: partial(_T.reduce, kind=kind) for name, kind in _REDUCTIONS.items()},
    **dict.fromkeys(("QUANTIZE", "DEQUANTIZE", "DENSIFY", "CAST"), _T.convert),
    **dict.fromkeys(("SPLIT", "SPLIT_V", "UNPACK"), _T.split),
    **dict.fromkeys(("CONV_2D", "DEPTHWISE_CONV_2D"), _T.convolution),
    **{name: partial(_T.in_steps, make=make) for name, make in _IN_STEPS.items()},
    **dict.fromkeys(("PAD", "PADV2", "MIRROR_PAD"), _T.pad),
    "L2_NORMALIZATION": _T.normalise,
    "Convolution2DTransposeBias": _T.mediapipe_deconvolution,
    "TRANSPOSE_CONV": _T.deconvolution,
    "FULLY_CONNECTED": _T.fully_connected,
    "MAX_POOL_2D": partial(_T.pool, kind="MaxPool"),
    "AVERAGE_POOL_2D": partial(_T.pool, kind="AveragePool"),
    "SHAPE": _T.shape,
    "CONCATENATION": _T.concatenate,
    "DEPTH_TO_SPACE": partial(_T.rearrange_blocks, kind="DepthToSpace"),
    "SPACE_TO_DEPTH": partial(_T.rearrange_blocks, kind="SpaceToDepth"),
    "RESIZE_NEAREST_NEIGHBOR": partial(_T.resize, mode="nearest"),
    "RESIZE_BILINEAR": partial(_T.resize, mode="linear"),
}

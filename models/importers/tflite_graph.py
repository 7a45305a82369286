"""Translates TFLite operators, quantised or not, into a float ONNX graph."""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import numpy as np
import tflite

from ssdserve.errors import SetupError
from ssdserve.models.bundle import INPUT
from ssdserve.models.importers.graph import Builder, empty_model, floats
from ssdserve.models.importers.network import same_padding
from ssdserve.models.importers.tflite_file import Operator, Tensor

_Fused = tflite.ActivationFunctionType
_TO_PLANAR = [0, 3, 1, 2]


class Translation:
    """Each tensor is kept planar (NCHW) or as TFLite lays it out, and transposed on demand."""

    def __init__(self, image: Tensor, operators: Iterable[Operator]) -> None:
        self.model = empty_model()
        self.model.graph.input.append(floats(INPUT, [image.shape[axis] for axis in _TO_PLANAR]))
        self.add = Builder(self.model).add
        self._planar = {image: INPUT}
        self._plain: dict[Tensor, str] = {}
        self._constants: dict[Tensor, np.ndarray] = {}
        operators = list(operators)
        if unknown := sorted({operator.kind for operator in operators} - set(_OPERATORS)):
            raise SetupError(f"unsupported TFLite operator: {', '.join(unknown)}")
        for operator in operators:
            _OPERATORS[operator.kind](self, operator)

    def constant(self, tensor: Tensor) -> np.ndarray:
        if not self._is_constant(tensor):
            raise SetupError("unsupported TFLite model: it computes its weights, sizes or anchors")
        return self._constants[tensor] if tensor.value is None else tensor.value

    def plain(self, tensor: Tensor) -> str | np.ndarray:
        if tensor not in self._plain:
            if tensor not in self._planar:
                return self.constant(tensor)
            self._plain[tensor] = self.add("Transpose", self._planar[tensor], perm=[0, 2, 3, 1])
        return self._plain[tensor]

    def planar(self, tensor: Tensor) -> str | np.ndarray:
        if self._is_constant(tensor):
            return np.array(self.constant(tensor), ndmin=4).transpose(_TO_PLANAR)
        if tensor not in self._planar:
            self._planar[tensor] = self.add("Transpose", self.plain(tensor), perm=_TO_PLANAR)
        return self._planar[tensor]

    def _is_constant(self, tensor: Tensor) -> bool:
        return tensor.value is not None or tensor in self._constants

    def _is_planar(self, operator: Operator) -> bool:
        """Whether an operator that works in either layout should use the planar one."""
        computed = [tensor for tensor in operator.inputs if not self._is_constant(tensor)]
        return all(len(each.shape) == 4 for each in computed) and any(
            each in self._planar for each in computed
        )

    def _keep(self, operator: Operator, name: str, planar: bool) -> None:
        (self._planar if planar else self._plain)[operator.outputs[0]] = name

    def _activate(self, operator: Operator, name: str, planar: bool = True) -> None:
        fused = operator.options.FusedActivationFunction() if operator.options else _Fused.NONE
        output = operator.outputs[0]
        if fused == _Fused.NONE and output.scale:
            # Converters drop a ReLU that the saturation of the output's range makes redundant.
            levels = np.iinfo(output.dtype)
            if output.zero == levels.min:
                top = (levels.max - levels.min) * output.scale
                fused = _Fused.RELU6 if top < 6.01 else _Fused.RELU
        if fused == _Fused.RELU:
            name = self.add("Relu", name)
        elif fused == _Fused.RELU6:
            name = self.add("Clip", name, np.float32(0), np.float32(6))
        elif fused != _Fused.NONE:
            raise SetupError(f"unsupported fused activation (number {fused}) in {operator.kind}")
        self._keep(operator, name, planar)

    def convolution(self, operator: Operator) -> None:
        image, filters, *bias = operator.inputs
        options = operator.options
        depthwise = operator.kind == "DEPTHWISE_CONV_2D"
        weights = self.constant(filters).transpose([3, 0, 1, 2] if depthwise else _TO_PLANAR)
        dilations = [options.DilationHFactor(), options.DilationWFactor()]
        name = self.add(
            "Conv",
            self.planar(image),
            weights,
            *map(self.constant, bias),
            group=image.shape[3] // weights.shape[1],
            dilations=dilations,
            **_window(operator, list(weights.shape[2:]), dilations),
        )
        self._activate(operator, name)

    def pool(self, operator: Operator, kind: str) -> None:
        kernel = [operator.options.FilterHeight(), operator.options.FilterWidth()]
        image = self.planar(operator.inputs[0])
        name = self.add(kind, image, **_window(operator, kernel, [1, 1]))
        self._activate(operator, name)

    def arithmetic(self, operator: Operator, kind: str) -> None:
        planar = self._is_planar(operator)
        inputs = map(self.planar if planar else self.plain, operator.inputs)
        self._activate(operator, self.add(kind, *inputs), planar)

    def elementwise(self, operator: Operator, kind: str, *limits: np.float32) -> None:
        planar = self._is_planar(operator)
        inputs = map(self.planar if planar else self.plain, operator.inputs)
        self._keep(operator, self.add(kind, *inputs, *limits), planar)

    def requantise(self, operator: Operator) -> None:
        if self._is_constant(operator.inputs[0]):
            self._constants[operator.outputs[0]] = self.constant(operator.inputs[0])
        else:
            self.elementwise(operator, "Identity")

    def softmax(self, operator: Operator) -> None:
        logits = self.plain(operator.inputs[0])
        if operator.options.Beta() != 1:
            logits = self.add("Mul", logits, np.float32(operator.options.Beta()))
        self._keep(operator, self.add("Softmax", logits, axis=-1), planar=False)

    def mean(self, operator: Operator) -> None:
        image, axes = operator.inputs
        name = self.add(
            "ReduceMean",
            self.plain(image),
            axes=self.constant(axes).ravel().tolist(),
            keepdims=int(operator.options.KeepDims()),
        )
        self._keep(operator, name, planar=False)

    def pad(self, operator: Operator) -> None:
        planar = self._is_planar(operator)
        image, amounts = operator.inputs
        pads = self.constant(amounts)[_TO_PLANAR if planar else slice(None)]
        padded = self.planar(image) if planar else self.plain(image)
        self._keep(operator, self.add("Pad", padded, pads.T.ravel().astype(np.int64)), planar)

    def reshape(self, operator: Operator) -> None:
        shape = np.array(operator.outputs[0].shape, np.int64)
        self._keep(operator, self.add("Reshape", self.plain(operator.inputs[0]), shape), False)

    def concatenate(self, operator: Operator) -> None:
        planar, axis = self._is_planar(operator), operator.options.Axis()
        parts = map(self.planar if planar else self.plain, operator.inputs)
        axis = _TO_PLANAR.index(axis % 4) if planar else axis
        self._keep(operator, self.add("Concat", *parts, axis=axis), planar)

    def pack(self, operator: Operator) -> None:
        axis = operator.options.Axis()
        axes = np.array([axis], np.int64)
        parts = [self.add("Unsqueeze", self.plain(part), axes) for part in operator.inputs]
        self._keep(operator, self.add("Concat", *parts, axis=axis), planar=False)

    def resize(self, operator: Operator, mode: str) -> None:
        options, centres, rounding = operator.options, "asymmetric", "floor"
        if options and options.AlignCorners():
            centres, rounding = "align_corners", "round_prefer_ceil"
        elif options and options.HalfPixelCenters():
            centres, rounding = "half_pixel", "round_prefer_ceil"
        name = self.add(
            "Resize",
            self.planar(operator.inputs[0]),
            "",
            "",
            np.array(operator.outputs[0].shape, np.int64)[_TO_PLANAR],
            mode=mode,
            coordinate_transformation_mode=centres,
            nearest_mode=rounding,
        )
        self._keep(operator, name, planar=True)


def _window(operator: Operator, kernel: list[int], dilations: list[int]) -> dict[str, Any]:
    strides, pads = [operator.options.StrideH(), operator.options.StrideW()], [0] * 4
    if operator.options.Padding() == tflite.Padding.SAME:
        sizes = operator.inputs[0].shape[1:3]
        before, after = zip(*map(same_padding, sizes, kernel, strides, dilations), strict=True)
        pads = [*before, *after]
    return {"kernel_shape": kernel, "strides": strides, "pads": pads}


def _relu6(translation: Translation, operator: Operator) -> None:
    translation.elementwise(operator, "Clip", np.float32(0), np.float32(6))


_OPERATORS: dict[str, Callable[[Translation, Operator], None]] = {
    "CONV_2D": Translation.convolution,
    "DEPTHWISE_CONV_2D": Translation.convolution,
    "MAX_POOL_2D": partial(Translation.pool, kind="MaxPool"),
    "AVERAGE_POOL_2D": partial(Translation.pool, kind="AveragePool"),
    "MEAN": Translation.mean,
    "ADD": partial(Translation.arithmetic, kind="Add"),
    "SUB": partial(Translation.arithmetic, kind="Sub"),
    "MUL": partial(Translation.arithmetic, kind="Mul"),
    "RELU": partial(Translation.elementwise, kind="Relu"),
    "RELU6": _relu6,
    "PRELU": partial(Translation.elementwise, kind="PRelu"),
    "HARD_SWISH": partial(Translation.elementwise, kind="HardSwish"),
    "LOGISTIC": partial(Translation.elementwise, kind="Sigmoid"),
    "SOFTMAX": Translation.softmax,
    "PAD": Translation.pad,
    "RESHAPE": Translation.reshape,
    "SQUEEZE": Translation.reshape,
    "EXPAND_DIMS": Translation.reshape,
    "CONCATENATION": Translation.concatenate,
    "PACK": Translation.pack,
    "RESIZE_NEAREST_NEIGHBOR": partial(Translation.resize, mode="nearest"),
    "RESIZE_BILINEAR": partial(Translation.resize, mode="linear"),
    "QUANTIZE": Translation.requantise,
    "DEQUANTIZE": Translation.requantise,
}

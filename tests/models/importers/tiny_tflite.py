"""Writes a small TFLite SSD: an inverted residual, a neck of the caller's choice, two heads."""

import flatbuffers
import numpy as np
import pytest
from flatbuffers import flexbuffers

schema = pytest.importorskip("ai_edge_litert.schema_py_generated")

WIDTH, HEIGHT, CLASSES = 40, 32, 3
RELU6 = schema.ActivationFunctionType.RELU6
OPTIONS = {
    "max_detections": 15,
    "max_classes_per_detection": 1,
    "detections_per_class": 4,
    "use_regular_nms": False,
    "nms_score_threshold": 0.35,
    "nms_iou_threshold": 0.45,
    "num_classes": CLASSES,
    "x_scale": 10.0,
    "y_scale": 8.0,
    "w_scale": 5.0,
    "h_scale": 4.0,
}


def _table(kind, **fields):
    made = getattr(schema, f"{kind}T")()
    vars(made).update(fields)
    return made


class Writer:
    """Tensors are numbers; an array given as an input becomes a constant."""

    def __init__(self, weights_as=np.float32, planar=False):
        self._weights_as = weights_as
        self._random = np.random.default_rng(0)
        self._tensors, self._operators, self._codes = [], [], []
        self._buffers = [_table("Buffer")]
        self.image = self._tensor([1, 3, HEIGHT, WIDTH] if planar else [1, HEIGHT, WIDTH, 3])
        if planar:
            self.image = self.add("TRANSPOSE", [0, np.int32([0, 2, 3, 1])], [1, HEIGHT, WIDTH, 3])

    def shape(self, tensor):
        return self._tensors[tensor].shape

    def add(self, kind, inputs, shape=None, options=None, whole=False, **fields):
        """An operator's output, which has its first input's shape unless told otherwise."""
        inputs = [self._constant(x) if isinstance(x, np.ndarray) else x for x in inputs]
        shape = self.shape(inputs[0]) if shape is None else shape
        output = self._tensor(shape, type=schema.TensorType.INT32 if whole else 0)
        operator = self._operator(kind, inputs, [output])
        if options:
            operator.builtinOptionsType = getattr(schema.BuiltinOptions, f"{options}Options")
            operator.builtinOptions = _table(f"{options}Options", **fields)
        return operator.outputs[0]

    def conv(self, x, channels, size=1, stride=1, gain=1.0, bias=0.0, depthwise=False, **fields):
        _, height, width, inputs = self.shape(x)
        weights = self._random.normal(size=(channels, size, size, 1 if depthwise else inputs))
        weights -= weights.mean(axis=(1, 2, 3), keepdims=True)
        weights *= gain / np.sqrt(weights[0].size)
        constants = [weights.T.copy() if depthwise else weights, np.full(channels, bias)]
        constants = [each.astype(self._weights_as) for each in constants]
        if self._weights_as == np.float16:
            constants = [self.add("DEQUANTIZE", [each]) for each in constants]
        shape = [1, -(-height // stride), -(-width // stride), channels]
        kind = ("DEPTHWISE_CONV_2D", "DepthwiseConv2D") if depthwise else ("CONV_2D", "Conv2D")
        fields |= {"strideW": stride, "strideH": stride, "depthMultiplier": 1}
        return self.add(kind[0], [x, *constants], shape, kind[1], **fields)

    def custom(self, code, inputs, shapes, options):
        inputs = [self._constant(x) if isinstance(x, np.ndarray) else x for x in inputs]
        operator = self._operator("CUSTOM", inputs, list(map(self._tensor, shapes)))
        operator.customOptions, self._codes[-1].customCode = list(options), code
        return operator.outputs

    def to_bytes(self, outputs):
        graph = _table("SubGraph", tensors=self._tensors, operators=self._operators)
        graph.inputs, graph.outputs = [0], outputs
        model = _table("Model", version=3, operatorCodes=self._codes, buffers=self._buffers)
        model.subgraphs = [graph]
        builder = flatbuffers.Builder()
        builder.Finish(model.Pack(builder), b"TFL3")
        return bytes(builder.Output())

    def _tensor(self, shape, **fields):
        self._tensors.append(
            _table("Tensor", shape=list(shape), name=f"t{len(self._tensors)}", **fields)
        )
        return len(self._tensors) - 1

    def _constant(self, value):
        self._buffers.append(_table("Buffer", data=np.frombuffer(value.tobytes(), np.uint8)))
        kind = getattr(schema.TensorType, value.dtype.name.upper())
        return self._tensor(value.shape, type=kind, buffer=len(self._buffers) - 1)

    def _operator(self, kind, inputs, outputs):
        code = getattr(schema.BuiltinOperator, kind)
        self._codes.append(
            _table("OperatorCode", builtinCode=code, deprecatedBuiltinCode=min(code, 127))
        )
        operator = _table("Operator", opcodeIndex=len(self._operators), inputs=inputs)
        operator.outputs = outputs
        self._operators.append(operator)
        return operator


def tiny_tflite(
    neck=None,
    weights_as=np.float32,
    background=True,
    softmax=False,
    raw=False,
    planar=False,
    **options,
):
    """`neck(writer, fine, coarse)` gives a new fine map from maps of 8×10 and 4×5 cells."""
    w = Writer(weights_as, planar)
    x = w.conv(w.image, 8, 3, stride=2, gain=3, bias=0.5, fusedActivationFunction=RELU6)
    x = w.conv(w.conv(x, 8, 3, stride=2, depthwise=True, bias=1, fusedActivationFunction=RELU6), 8)
    wide = w.conv(x, 16, bias=0.5, fusedActivationFunction=RELU6)
    fine = w.add("ADD", [x, w.conv(wide, 8)], options="Add")
    coarse = w.conv(fine, 8, 3, stride=2)
    maps = [neck(w, fine, coarse) if neck else fine, coarse]
    grids = [w.shape(each)[1:3] for each in maps]
    anchors = np.float32(
        [
            ((y + 0.5) / rows, (x + 0.5) / columns, 1.5 / rows, 1.8 / columns)
            for rows, columns in grids
            for y, x in np.ndindex(rows, columns)
        ]
    )

    def head(columns, gain, bias):
        parts = []
        for each, (rows, across) in zip(maps, grids, strict=True):
            shape = [1, rows * across, columns]
            last = w.conv(each, columns, gain=gain, bias=bias)
            parts.append(w.add("RESHAPE", [last, np.int32(shape)], shape))
        return w.add("CONCATENATION", parts, [1, len(anchors), columns], "Concatenation", axis=1)

    boxes, logits = head(4, 0.5, 0.0), head(CLASSES + background, 0.8, -1.0)
    if raw:
        return w.to_bytes([boxes, logits])
    if softmax == "in steps":
        one, axis = [1, len(anchors), 1], np.int32([-1])
        top = w.add("REDUCE_MAX", [logits, axis], one, "Reducer", keepDims=True)
        powers = w.add("EXP", [w.add("SUB", [logits, top], options="Sub")])
        total = w.add("SUM", [powers, axis], one, "Reducer", keepDims=True)
        scores = w.add("DIV", [powers, total], options="Div")
    elif softmax:
        scores = w.add("SOFTMAX", [logits], options="Softmax", beta=1.0)
    else:
        scores = w.add("LOGISTIC", [logits])
    inputs, settings = [boxes, scores, anchors], flexbuffers.Dumps(OPTIONS | options)
    return w.to_bytes(w.custom("TFLite_Detection_PostProcess", inputs, [[]] * 4, settings))

"""A TFLite flatbuffer as plain data."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import tflite
from flatbuffers.number_types import Int32Flags

from ssdserve.models.importers.translation.ending import GraphStep, Role
from ssdserve.models.importers.translation.tracer import check_size

_DTYPES = {
    tflite.TensorType.FLOAT32: "<f4",
    tflite.TensorType.FLOAT16: "<f2",
    tflite.TensorType.UINT8: "u1",
    tflite.TensorType.INT8: "i1",
    tflite.TensorType.INT16: "<i2",
    tflite.TensorType.INT32: "<i4",
    tflite.TensorType.INT64: "<i8",
}
_OPTION_TABLES = {number: name for name, number in vars(tflite.BuiltinOptions).items()}
_OPERATOR_NAMES = {number: name for name, number in vars(tflite.BuiltinOperator).items()}
_INDEX_TABLES = {1: tflite.Int32Vector, 2: tflite.Uint16Vector, 3: tflite.Uint8Vector}
_NEWER_CODE = 10  # the place of `builtin_code` in an OperatorCode's table
_ROLES: dict[str, Role] = {"SOFTMAX": "softmax", "SHAPE": "shape"}
_ROLES |= dict.fromkeys(("CONV_2D", "DEPTHWISE_CONV_2D", "TRANSPOSE_CONV"), "layer")
_ROLES |= dict.fromkeys(("FULLY_CONNECTED", "BATCH_MATMUL"), "layer")
_ROLES |= dict.fromkeys(("TOPK_V2", "ARG_MAX"), "best")
_ROLES |= dict.fromkeys(("GREATER", "GREATER_EQUAL"), "comparison")
_ROLES |= dict.fromkeys(("NON_MAX_SUPPRESSION_V4", "NON_MAX_SUPPRESSION_V5"), "nms")


@dataclass(frozen=True, eq=False)
class TfliteTensor:
    shape: tuple[int, ...]  # 1 stands for a free side too
    dtype: np.dtype
    scale: float  # real = scale · (stored - zero); 0 if the tensor is not quantised
    zero: int
    value: np.ndarray | None  # of a constant: dense and dequantised


@dataclass(frozen=True, eq=False)
class Operator(GraphStep):
    inputs: tuple[TfliteTensor, ...]
    outputs: tuple[TfliteTensor, ...]
    kind: str
    options: Any  # a built-in operator's table, or a custom one's bytes


@dataclass(frozen=True)
class TfliteFile:
    tensors: tuple[TfliteTensor, ...]
    inputs: tuple[TfliteTensor, ...]
    outputs: tuple[TfliteTensor, ...]
    operators: tuple[Operator, ...]
    metadata: bytes  # another flatbuffer, or empty


def read_tflite(data: bytes) -> TfliteFile:
    model = tflite.Model.GetRootAs(data)
    main = model.Subgraphs(0)
    tensors, numbers = [], 0
    for tensor in map(main.Tensors, range(main.TensorsLength())):
        tensors.append(_tensor(tensor, _buffer(data, model, tensor.Buffer())))
        numbers += getattr(tensors[-1].value, "size", 0)
        if numbers > 2**24 + 16 * len(data):  # tensors may share a buffer, or be sparse
            raise ValueError("its weights outnumber its bytes")
    operators = map(main.Operators, range(main.OperatorsLength()))
    entries = map(model.Metadata, range(model.MetadataLength()))
    metadata = (each.Buffer() for each in entries if each.Name() == b"TFLITE_METADATA")
    return TfliteFile(
        tuple(tensors),
        tuple(tensors[index] for index in main.InputsAsNumpy()),
        tuple(tensors[index] for index in main.OutputsAsNumpy()),
        tuple(_operator(model, operator, tensors) for operator in operators),
        next((_buffer(data, model, index).tobytes() for index in metadata), b""),
    )


def _buffer(data: bytes, model: tflite.Model, index: int) -> np.ndarray:
    buffer = model.Buffers(index)
    if buffer.DataLength():
        return buffer.DataAsNumpy()
    return np.frombuffer(data, np.uint8, buffer.Size(), buffer.Offset())  # after the flatbuffer


def _tensor(tensor: tflite.Tensor, stored: np.ndarray) -> TfliteTensor:
    if tensor.ShapeLength() > 8:
        raise ValueError(f"a tensor has {tensor.ShapeLength()} axes")
    shape = tuple(tensor.Shape(axis) for axis in range(tensor.ShapeLength()))
    dtype = np.dtype(_DTYPES.get(tensor.Type(), "V1"))
    quantisation, scales, zeros = tensor.Quantization(), np.zeros(1), np.zeros(1)
    if quantisation and quantisation.ScaleLength() and dtype.kind in "iu":
        scales, zeros = quantisation.ScaleAsNumpy(), quantisation.ZeroPointAsNumpy()
    value = None
    if stored.size and dtype.kind != "V":
        sparsity, value = tensor.Sparsity(), stored.view(dtype)
        value = _densify(value, shape, sparsity) if sparsity else value.reshape(shape)
        if scales.any():
            # Old converters give a bias the axis of its weights, which it does not have.
            axis = min(quantisation.QuantizedDimension(), len(shape) - 1)
            along = [-1 if each == axis else 1 for each in range(len(shape))]
            offsets, factors = (
                np.broadcast_to(np.reshape(each, along), shape) for each in (zeros, scales)
            )
            value = (value.astype(np.float64) - offsets) * factors
        value = value.astype(np.float32 if value.dtype.kind == "f" else np.int64)
    return TfliteTensor(shape, dtype, float(scales[0]), int(np.ravel(zeros)[0]), value)


def _densify(values: np.ndarray, shape: tuple[int, ...], sparsity: Any) -> np.ndarray:
    """Each axis, in the stored order, is dense or lists the indices that each row above has."""
    order = sparsity.TraversalOrderAsNumpy()[:16].tolist()
    blocked = sparsity.BlockMapAsNumpy()[:8].tolist() if sparsity.BlockMapLength() else []
    levels = [sparsity.DimMetadata(at) for at in range(len(order))]
    blocks = [levels[order.index(len(shape) + at)].DenseSize() for at in range(len(blocked))]
    sides = [*shape, *blocks]
    for axis, block in zip(blocked, blocks, strict=True):
        sides[axis] //= block
    stored = np.zeros(max(check_size(sides), check_size(shape)), values.dtype)
    places = np.zeros(1, np.int64)
    for axis, level in zip(order, levels, strict=True):
        if level.Format() == tflite.DimensionType.DENSE:
            check_size([len(places), sides[axis]])
            places = (places[:, None] * sides[axis] + np.arange(sides[axis])).ravel()
        else:
            counts = np.diff(_indices(level.ArraySegmentsType(), level.ArraySegments()))
            indices = _indices(level.ArrayIndicesType(), level.ArrayIndices())
            if counts.sum() != len(indices):
                raise ValueError("a sparse tensor's rows do not fit its indices")
            places = np.repeat(places, counts) * sides[axis] + indices
    stored[places] = values
    # Each axis is followed by its block's.
    within = {axis: [len(shape) + at] for at, axis in enumerate(blocked)}
    axes = [order.index(at) for axis in range(len(shape)) for at in (axis, *within.get(axis, []))]
    return stored.reshape([sides[axis] for axis in order]).transpose(axes).reshape(shape)


def _indices(kind: int, table: Any) -> np.ndarray:
    vector = _INDEX_TABLES[kind]()
    vector.Init(table.Bytes, table.Pos)
    return vector.ValuesAsNumpy().astype(np.int64)


def _operator(
    model: tflite.Model, operator: tflite.Operator, tensors: list[TfliteTensor]
) -> Operator:
    code = model.OperatorCodes(operator.OpcodeIndex())
    # A converter may fill either of two fields. The `tflite` package reads only the older one.
    at = code._tab.Offset(_NEWER_CODE)
    newer = code._tab.Get(Int32Flags, code._tab.Pos + at) if at else 0
    number = max(newer, code.DeprecatedBuiltinCode())
    kind = _OPERATOR_NAMES.get(number, f"number {number}")
    options = None
    if kind == "CUSTOM":
        kind = code.CustomCode()[:100].decode()
        options = bytes(operator.CustomOptionsAsNumpy())
    elif (table := operator.BuiltinOptions()) and operator.BuiltinOptionsType() in _OPTION_TABLES:
        options = getattr(tflite, _OPTION_TABLES[operator.BuiltinOptionsType()])()
        options.Init(table.Bytes, table.Pos)
    inputs = map(operator.Inputs, range(operator.InputsLength()))
    outputs = map(operator.Outputs, range(operator.OutputsLength()))
    return Operator(
        _ROLES.get(kind, ""),
        tuple(tensors[index] for index in inputs if index >= 0),
        tuple(tensors[index] for index in outputs),
        kind,
        options,
    )

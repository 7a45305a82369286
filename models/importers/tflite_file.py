"""A TFLite flatbuffer as plain data."""

import io
import zipfile
from dataclasses import dataclass
from typing import Any

import numpy as np
import tflite
from flatbuffers import flexbuffers
from flatbuffers.table import Table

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


@dataclass(frozen=True, eq=False)
class Tensor:
    shape: tuple[int, ...]
    dtype: np.dtype
    scale: float  # real = scale · (stored - zero); 0 if the tensor is not quantised
    zero: int
    value: np.ndarray | None  # of a constant, dequantised


@dataclass(frozen=True)
class Operator:
    kind: str
    inputs: tuple[Tensor, ...]
    outputs: tuple[Tensor, ...]
    options: Any  # a built-in operator's table, or a custom one's bytes


@dataclass(frozen=True)
class TfliteFile:
    inputs: tuple[Tensor, ...]
    outputs: tuple[Tensor, ...]
    operators: tuple[Operator, ...]
    normalisation: tuple[np.ndarray, np.ndarray] | None  # mean and std, from its metadata


def read_tflite(data: bytes) -> TfliteFile:
    model = tflite.Model.GetRootAs(data)
    main = model.Subgraphs(0)
    tensors = [_tensor(model, main.Tensors(index)) for index in range(main.TensorsLength())]
    operators = map(main.Operators, range(main.OperatorsLength()))
    return TfliteFile(
        tuple(tensors[index] for index in main.InputsAsNumpy()),
        tuple(tensors[index] for index in main.OutputsAsNumpy()),
        tuple(_operator(model, operator, tensors) for operator in operators),
        _normalisation(model),
    )


def custom_options(operator: Operator) -> dict[str, Any]:
    return flexbuffers.Loads(operator.options)


def packed_labels(data: bytes) -> bytes | None:
    """The label file that TFLite's metadata tools append to a model as a zip archive."""
    try:
        with zipfile.ZipFile(io.BytesIO(data)) as archive:
            names = archive.namelist()
            return archive.read(names[0]) if len(names) == 1 else None
    except zipfile.BadZipFile:
        return None


def _tensor(model: tflite.Model, tensor: tflite.Tensor) -> Tensor:
    shape = tuple(tensor.Shape(axis) for axis in range(tensor.ShapeLength()))
    dtype = np.dtype(_DTYPES.get(tensor.Type(), "V1"))
    quantisation, scales, zeros = tensor.Quantization(), np.zeros(1), np.zeros(1)
    if quantisation and quantisation.ScaleLength() and dtype.kind in "iu":
        scales, zeros = quantisation.ScaleAsNumpy(), quantisation.ZeroPointAsNumpy()
    buffer, value = model.Buffers(tensor.Buffer()), None
    if buffer.DataLength() and dtype.kind != "V" and not tensor.Sparsity():
        value = buffer.DataAsNumpy().view(dtype).reshape(shape)
        if scales.any():
            # Old converters give a bias the axis of its weights, which it does not have.
            axis = min(quantisation.QuantizedDimension(), len(shape) - 1)
            along = [-1 if each == axis else 1 for each in range(len(shape))]
            value = (value.astype(np.float64) - np.reshape(zeros, along)) * scales.reshape(along)
        if value.dtype.kind == "f":
            value = value.astype(np.float32)
    return Tensor(shape, dtype, float(scales[0]), int(np.ravel(zeros)[0]), value)


def _operator(model: tflite.Model, operator: tflite.Operator, tensors: list[Tensor]) -> Operator:
    code = model.OperatorCodes(operator.OpcodeIndex())
    kind = _OPERATOR_NAMES.get(code.BuiltinCode(), f"number {code.BuiltinCode()}")
    options = None
    if kind == "CUSTOM":
        kind = code.CustomCode().decode()
        options = bytes(operator.CustomOptionsAsNumpy())
    elif (table := operator.BuiltinOptions()) and operator.BuiltinOptionsType() in _OPTION_TABLES:
        options = getattr(tflite, _OPTION_TABLES[operator.BuiltinOptionsType()])()
        options.Init(table.Bytes, table.Pos)
    inputs = map(operator.Inputs, range(operator.InputsLength()))
    outputs = map(operator.Outputs, range(operator.OutputsLength()))
    return Operator(
        kind,
        tuple(tensors[index] for index in inputs if index >= 0),
        tuple(tensors[index] for index in outputs),
        options,
    )


def _normalisation(model: tflite.Model) -> tuple[np.ndarray, np.ndarray] | None:
    """Follows subgraph_metadata, input_tensor_metadata, process_units in the metadata schema."""
    for entry in map(model.Metadata, range(model.MetadataLength())):
        if entry.Name() != b"TFLITE_METADATA":
            continue
        data = model.Buffers(entry.Buffer()).DataAsNumpy().tobytes()
        tables = [Table(data, int.from_bytes(data[:4], "little"))]
        for field in (3, 2, 4):
            tables = _tables(tables[0], field) if tables else []
        for unit in tables:
            if (kind := unit.Offset(4)) and data[unit.Pos + kind] == 1:  # NormalizationOptions
                options = Table(data, unit.Indirect(unit.Pos + unit.Offset(6)))
                return _floats(options, 0), _floats(options, 1)
    return None


def _vector(table: Table, field: int) -> range:
    """The positions of the four-byte elements of a table's vector."""
    offset = table.Offset(4 + 2 * field)
    start = table.Vector(offset) if offset else 0
    return range(start, start + 4 * table.VectorLen(offset), 4) if offset else range(0)


def _tables(table: Table, field: int) -> list[Table]:
    return [Table(table.Bytes, table.Indirect(at)) for at in _vector(table, field)]


def _floats(table: Table, field: int) -> np.ndarray:
    positions = _vector(table, field)
    return np.frombuffer(table.Bytes, "<f4", len(positions), positions.start)

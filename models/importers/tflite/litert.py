"""A file in LiteRT, for the import's check."""

from collections.abc import Callable
from typing import Any

import flatbuffers
import numpy as np

from ssdserve.errors import SetupError
from ssdserve.models.importers.source import RunSource
from ssdserve.models.importers.tflite.file import read_tflite
from ssdserve.models.importers.translation.nodes import explained

RUNTIME = "LiteRT (ai-edge-litert)"


def start_litert(data: bytes, arrange: Callable) -> RunSource:
    """`arrange` makes the answer of the file's outputs, which it takes as floats."""
    from ai_edge_litert.interpreter import Interpreter

    try:
        interpreter = Interpreter(model_content=data)
        interpreter.allocate_tensors()
    except (RuntimeError, ValueError) as error:
        raise SetupError(f"LiteRT cannot run the file (--no-check skips it): {error}") from error
    (image,), outputs = interpreter.get_input_details(), interpreter.get_output_details()

    def read(output: dict) -> np.ndarray:
        value = interpreter.get_tensor(output["index"]).astype(np.float32)
        scale, zero = output["quantization"]
        return (value - zero) * scale if scale else value

    def run(_photo: np.ndarray, planar: np.ndarray) -> Any:
        value = (planar.transpose(1, 2, 0) if image["shape"][3] == 3 else planar)[None]
        if image["dtype"] != np.float32:
            levels, (scale, zero) = np.iinfo(image["dtype"]), image["quantization"]
            value = np.rint(value / (scale or 1) + zero).clip(levels.min, levels.max)
        with explained("LiteRT cannot run the file (--no-check skips it)"):
            interpreter.set_tensor(image["index"], value.astype(image["dtype"]))
            interpreter.invoke()
        return arrange(list(map(read, outputs)))

    return run


def start_in_floats(data: bytes, arrange: Callable) -> RunSource:
    """The same, with every quantised tensor made a float one."""
    from ai_edge_litert import schema_py_generated as schema

    model, file = schema.ModelT.InitFromPackedBuf(data), read_tflite(data)
    for buffer in model.buffers:
        if buffer.size:  # it lies after the flatbuffer
            buffer.data = np.frombuffer(data, np.uint8, buffer.size, buffer.offset)
            buffer.offset = buffer.size = 0
    for stored, tensor in zip(model.subgraphs[0].tensors, file.tensors, strict=True):
        if tensor.scale:
            stored.type, stored.quantization = schema.TensorType.FLOAT32, None
            if tensor.value is not None:
                stored.buffer = len(model.buffers)
                model.buffers.append(schema.BufferT(np.frombuffer(tensor.value.tobytes(), "u1")))
    kinds = schema.BuiltinOperator
    for code in model.operatorCodes:
        if max(code.builtinCode, code.deprecatedBuiltinCode) in (kinds.QUANTIZE, kinds.DEQUANTIZE):
            code.builtinCode = code.deprecatedBuiltinCode = kinds.CAST
        code.version = 1
    builder = flatbuffers.Builder()
    builder.Finish(model.Pack(builder), b"TFL3")
    return start_litert(bytes(builder.Output()), arrange)

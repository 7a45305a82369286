"""Turns a float32 ONNX network into a float16 one."""

import onnx
from onnxruntime.transformers.float16 import convert_float_to_float16


def to_half(network: bytes) -> bytes:
    """The input and the outputs become float16 too."""
    model = convert_float_to_float16(onnx.load_model_from_string(network), keep_io_types=False)
    return model.SerializeToString()

"""Turns a float32 ONNX network into a float16 one."""

import onnx
from onnxruntime.transformers.float16 import DEFAULT_OP_BLOCK_LIST, convert_float_to_float16

_IN_FLOATS = [*DEFAULT_OP_BLOCK_LIST, "GridSample"]  # which has no CUDA kernel for halves


def to_half(network: bytes) -> bytes:
    """The input and the outputs become float16 too."""
    model = onnx.load_model_from_string(network)
    half = convert_float_to_float16(model, keep_io_types=False, op_block_list=_IN_FLOATS)
    return half.SerializeToString()

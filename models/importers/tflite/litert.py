"""The untouched file in LiteRT, for the import's check."""

from collections.abc import Callable
from typing import Any

import numpy as np

from ssdserve.errors import SetupError
from ssdserve.models.importers.source import RunSource
from ssdserve.models.importers.tflite.file import Tensor
from ssdserve.models.importers.translation.nodes import explained

RUNTIME = "LiteRT (ai-edge-litert)"


def start_litert(data: bytes, image: Tensor, arrange: Callable) -> RunSource:
    """`arrange` makes the answer of the file's outputs, which it takes as floats."""
    from ai_edge_litert.interpreter import Interpreter

    try:
        interpreter = Interpreter(model_content=data)
        interpreter.allocate_tensors()
    except (RuntimeError, ValueError) as error:
        raise SetupError(f"LiteRT cannot run the file (--no-check skips it): {error}") from error
    entry, outputs = interpreter.get_input_details()[0]["index"], interpreter.get_output_details()

    def read(output: dict) -> np.ndarray:
        value = interpreter.get_tensor(output["index"]).astype(np.float32)
        scale, zero = output["quantization"]
        return (value - zero) * scale if scale else value

    def run(_photo: np.ndarray, planar: np.ndarray) -> Any:
        value = planar.transpose(1, 2, 0)[None]
        if image.dtype.kind in "iu":
            levels = np.iinfo(image.dtype)
            value = np.rint(value / (image.scale or 1) + image.zero).clip(levels.min, levels.max)
        with explained("LiteRT cannot run the file (--no-check skips it)"):
            interpreter.set_tensor(entry, value.astype(image.dtype))
            interpreter.invoke()
        return arrange(list(map(read, outputs)))

    return run

"""The network on the CPU, in float32. It is also the reference for both GPU engines."""

import numpy as np
import onnxruntime

from ssdserve.errors import SetupError
from ssdserve.models.bundle import BOXES, INPUT, SCORES, Bundle


class CpuRunner:
    def __init__(self, bundle: Bundle, threads: int) -> None:
        """With 0 `threads`, ONNX Runtime takes one a core."""
        options = session_options(threads)
        self._session = open_session(bundle, bundle.network, options, ["CPUExecutionProvider"])

    def run(self, images: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """From float32 [n, 3, height, width] to boxes [n, anchors, 4] and raw scores."""
        boxes, scores = self._session.run([BOXES, SCORES], {INPUT: np.ascontiguousarray(images)})
        return boxes, scores


def session_options(threads: int) -> onnxruntime.SessionOptions:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    options.log_severity_level = 3  # errors only
    # Idle threads that spin would take cores from the decoders beside them.
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    return options


def open_session(
    bundle: Bundle, network: bytes, options: onnxruntime.SessionOptions, providers: list
) -> onnxruntime.InferenceSession:
    try:
        return onnxruntime.InferenceSession(network, options, providers, enable_fallback=False)
    except Exception as error:  # ONNX Runtime's exceptions share no narrower base
        raise SetupError(
            f"ONNX Runtime cannot load the network of {bundle.manifest.name}: {error}"
        ) from error

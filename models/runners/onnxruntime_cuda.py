"""Any bundle's network on the GPU, in ONNX Runtime, with a CUDA graph for each batch bucket."""

from bisect import bisect_left

import cupy
import numpy as np
import onnxruntime

from ssdserve.errors import SetupError
from ssdserve.gpu.device import missing_from_onnxruntime
from ssdserve.gpu.kernels import Stream
from ssdserve.models.bundle import BOXES, INPUT, SCORES, Bundle
from ssdserve.models.runners.cpu import open_session, session_options
from ssdserve.models.runners.half import to_half

_PROVIDER = "CUDAExecutionProvider"


class OnnxRuntimeRunner:
    """ONNX Runtime's graphs belong to a thread, so run this on the thread that made it."""

    engine = "onnxruntime"

    def __init__(
        self,
        bundle: Bundle,
        dtype: type,
        stream: Stream,
        buckets: list[int],
        fuse_bias: bool = False,
    ) -> None:
        """`buckets` are batch sizes, rising."""
        spec, anchors = bundle.manifest.input, len(bundle.anchors)
        self.max_batch = max_batch = buckets[-1]
        self._buckets = buckets
        with stream:
            planes = cupy.zeros((max_batch, 3, spec.height, spec.width), dtype)
            self.boxes = cupy.zeros((max_batch, anchors, bundle.manifest.head.box_columns), dtype)
            self.scores = cupy.zeros((max_batch, anchors, len(bundle.manifest.classes)), dtype)
        self.input = planes.transpose(0, 2, 3, 1)

        device = cupy.cuda.runtime.getDevice()
        self._session = _open(bundle, dtype, device, stream, fuse_bias)
        self._calls = []
        for bucket in buckets:
            binding = self._session.io_binding()
            for bind, name, array in (
                (binding.bind_input, INPUT, planes),
                (binding.bind_output, BOXES, self.boxes),
                (binding.bind_output, SCORES, self.scores),
            ):
                bind(name, "cuda", device, dtype, (bucket, *array.shape[1:]), array.data.ptr)
            options = onnxruntime.RunOptions()
            options.add_run_config_entry("gpu_graph_id", str(bucket))
            options.add_run_config_entry("disable_synchronize_execution_providers", "1")
            self._calls.append((binding, options))

        # A bucket's first run captures its graph. The others fit in the memory the largest took.
        for bucket in reversed(buckets):
            try:
                self.run(bucket)
            except Exception as error:  # ONNX Runtime's exceptions share no narrower base
                raise SetupError(
                    f"ONNX Runtime cannot run {bundle.manifest.name} on the GPU "
                    f"at batch {bucket}: {missing_from_onnxruntime() or error}"
                ) from error
        stream.synchronize()

    def run(self, count: int) -> None:
        self._session.run_with_iobinding(*self._calls[bisect_left(self._buckets, count)])


def _open(
    bundle: Bundle, dtype: type, device: int, stream: Stream, fuse_bias: bool
) -> onnxruntime.InferenceSession:
    onnxruntime.preload_dlls()
    options = session_options(threads=1)
    options.enable_mem_pattern = False  # it would hold a block of its own for every bucket
    provider = {
        "device_id": device,
        "user_compute_stream": str(stream.ptr),
        "enable_cuda_graph": "1",  # which also refuses a network with work left on the CPU
        "prefer_nhwc": "1",
        "fuse_conv_bias": str(int(fuse_bias)),
        "use_tf32": "0",  # it has no more digits than fp16, and fp32 is for models that need more
        "cudnn_conv_algo_search": "HEURISTIC",
        "arena_extend_strategy": "kSameAsRequested",
    }
    network = to_half(bundle.network) if dtype is np.float16 else bundle.network
    session = open_session(bundle, network, options, [(_PROVIDER, provider)])
    if session.get_providers()[0] != _PROVIDER:  # a provider that fails to load is only logged
        raise SetupError(
            "ONNX Runtime cannot load its CUDA provider, which needs CUDA 13 and cuDNN 9: "
            "pip install 'ssdserve[cuda]'"
        )
    return session

"""Any bundle's network on the GPU, in ONNX Runtime, with a CUDA graph for each batch bucket."""

from bisect import bisect_left
from collections.abc import Callable
from time import monotonic

import cupy
import numpy as np
import onnxruntime

from ssdserve.errors import SetupError
from ssdserve.gpu.device import missing_from_onnxruntime
from ssdserve.gpu.kernels import DeviceArray, Stream
from ssdserve.models.bundle import BOXES, INPUT, SCORES, Bundle
from ssdserve.models.runners.cpu import open_session, session_options
from ssdserve.models.runners.half import to_half

_PROVIDER = "CUDAExecutionProvider"
_FATAL = 4  # a severity
_NO_GRAPH = -1
_PLANNING_SECONDS = 5.5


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
        """`buckets` are batch sizes, rising. Those between the ends may be left out."""
        spec, anchors = bundle.manifest.input, len(bundle.anchors)
        self.max_batch = max_batch = buckets[-1]
        with stream:
            planes = cupy.zeros((max_batch, 3, spec.height, spec.width), dtype)
            self.boxes = cupy.zeros((max_batch, anchors, bundle.manifest.head.box_columns), dtype)
            self.scores = cupy.zeros((max_batch, anchors, len(bundle.manifest.classes)), dtype)
        self.input = planes.transpose(0, 2, 3, 1)

        arrays = {INPUT: planes, BOXES: self.boxes, SCORES: self.scores}
        device = cupy.cuda.runtime.getDevice()
        network = to_half(bundle.network) if dtype is np.float16 else bundle.network
        onnxruntime.preload_dlls()
        # It logs an error for each cuDNN plan that it tries and drops. Real ones are raised.
        onnxruntime.set_default_logger_severity(_FATAL)

        def prepare(images: int) -> _Bucket:
            return _Bucket(_open(bundle, network, device, stream, fuse_bias), arrays, images)

        try:
            planned = plan_in_time(buckets, prepare)
            self._buckets = sorted(planned)
            self._sessions = [planned[images] for images in self._buckets]
            for session in self._sessions:
                session.run()
        except Exception as error:  # ONNX Runtime's exceptions share no narrower base
            missing = missing_from_onnxruntime()
            if isinstance(error, SetupError) and not missing:
                raise
            raise SetupError(
                f"ONNX Runtime cannot run {bundle.manifest.name} on the GPU "
                f"at batches up to {max_batch}: {missing or error}"
            ) from error
        stream.synchronize()

    def run(self, count: int) -> None:
        self._sessions[bisect_left(self._buckets, count)].run()


class _Bucket:
    """A session for one batch size. Its first `run` captures its graph."""

    def __init__(
        self, session: onnxruntime.InferenceSession, arrays: dict[str, DeviceArray], images: int
    ) -> None:
        self._session, self._binding = session, session.io_binding()
        for name, array in arrays.items():
            bind = self._binding.bind_input if name == INPUT else self._binding.bind_output
            shape = images, *array.shape[1:]
            bind(name, "cuda", array.device.id, array.dtype.type, shape, array.data.ptr)
        self._options = _run_options(graph=1)
        session.run_with_iobinding(self._binding, _run_options(graph=_NO_GRAPH))

    def run(self) -> None:
        self._session.run_with_iobinding(self._binding, self._options)


def plan_in_time(buckets: list[int], prepare: Callable[[int], _Bucket]) -> dict[int, _Bucket]:
    """cuDNN takes seconds to plan a network for one batch size, and threads do not help. So after
    the largest and the smallest, sizes are added from the middle out only while there is time."""
    began = monotonic()
    planned = {images: prepare(images) for images in dict.fromkeys((buckets[-1], buckets[0]))}
    for index in sorted(range(1, len(buckets) - 1), key=lambda i: abs(i - len(buckets) // 2)):
        if (monotonic() - began) * (1 + 1 / len(planned)) > _PLANNING_SECONDS:
            break
        planned[buckets[index]] = prepare(buckets[index])
    return planned


def _run_options(graph: int) -> onnxruntime.RunOptions:
    options = onnxruntime.RunOptions()
    options.add_run_config_entry("gpu_graph_id", str(graph))
    options.add_run_config_entry("disable_synchronize_execution_providers", "1")
    return options


def _open(
    bundle: Bundle, network: bytes, device: int, stream: Stream, fuse_bias: bool
) -> onnxruntime.InferenceSession:
    options = session_options(threads=1)
    options.log_severity_level = _FATAL
    options.enable_mem_pattern = False  # it would hold a second copy of the activations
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
    session = open_session(bundle, network, options, [(_PROVIDER, provider)])
    if session.get_providers()[0] != _PROVIDER:  # a provider that fails to load is only logged
        raise SetupError(
            "ONNX Runtime cannot load its CUDA provider, which needs CUDA 13 and cuDNN 9: "
            "pip install 'ssdserve[cuda]'"
        )
    return session

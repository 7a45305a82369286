"""Chooses the engine that runs a network on the GPU, and trusts it only after a check."""

import logging
from typing import Protocol

import numpy as np
from cupy.cuda import runtime

from ssdserve.errors import SetupError
from ssdserve.gpu.kernels import DeviceArray, Stream
from ssdserve.model_spec import Engine
from ssdserve.models.bundle import Bundle
from ssdserve.models.fused.engine import FusedRunner
from ssdserve.models.fused.layers import NotCovered
from ssdserve.models.runners.onnxruntime_cuda import OnnxRuntimeRunner
from ssdserve.models.runners.sample import Sample

log = logging.getLogger(__name__)


class GpuRunner(Protocol):
    """The arrays are float16 or float32, stay at their addresses, and have strides of their own."""

    engine: str
    max_batch: int
    input: DeviceArray  # [max_batch, height, width, 3]
    boxes: DeviceArray  # [max_batch, anchors, 4]
    scores: DeviceArray  # [max_batch, anchors, columns]

    def run(self, count: int) -> None:
        """Enqueue the network, for the first `count` images at least."""


def open_runner(bundle: Bundle, engine: Engine, stream: Stream, max_batch: int) -> GpuRunner:
    """A warm runner on the current card. `stream` must not be the default stream."""
    name, sample = bundle.manifest.name, Sample(bundle)
    if engine != "onnxruntime":
        try:
            return _open_fused(bundle, stream, max_batch, sample)
        except NotCovered as reason:
            if engine == "fused":
                raise SetupError(
                    f"the fused engine cannot run {name}: {reason}; use --engine auto"
                ) from reason
            log.info("%s runs in ONNX Runtime, not the fused engine: %s", name, reason)

    buckets = sorted({min(2**power, max_batch) for power in range(max_batch.bit_length() + 1)})
    if bundle.manifest.precision == "fp16":
        runner = OnnxRuntimeRunner(bundle, np.float16, stream, buckets)
        fault = _disagreement(runner, sample, [max_batch], stream)
        if fault is None:
            return runner
        log.warning("%s runs in fp32, because in fp16 %s", name, fault)
        del runner  # frees its memory for the next
    runner = OnnxRuntimeRunner(bundle, np.float32, stream, buckets)
    if fault := _disagreement(runner, sample, [max_batch], stream):
        raise SetupError(f"{name} cannot run on this GPU: even in fp32 {fault}")
    return runner


def run_from_host(
    runner: GpuRunner, images: np.ndarray, stream: Stream
) -> tuple[np.ndarray, np.ndarray]:
    """As `CpuRunner.run`, with copies and a wait: for checks and benchmarks, not for serving."""
    count = len(images)
    memory, mirror = _host_mirror(runner.input, count)
    mirror[...] = images.transpose(0, 2, 3, 1)
    runtime.memcpyAsync(
        runner.input.data.ptr,
        memory.ctypes.data,
        memory.nbytes,
        runtime.memcpyHostToDevice,
        stream.ptr,
    )
    runner.run(count)
    return _download(runner.boxes, count, stream), _download(runner.scores, count, stream)


def _open_fused(bundle: Bundle, stream: Stream, max_batch: int, sample: Sample) -> FusedRunner:
    runner = FusedRunner(bundle, stream, max_batch)
    if fault := _disagreement(runner, sample, runner.tuned_batches, stream):
        raise NotCovered(fault)
    return runner


def _disagreement(
    runner: GpuRunner, sample: Sample, batches: list[int], stream: Stream
) -> str | None:
    """The sample goes last in each batch, where a fault in a stride or a bound would show."""
    for batch in batches:
        checked = sample.images[:batch]
        images = np.zeros((batch, *checked.shape[1:]), np.float32)
        images[-len(checked) :] = checked
        boxes, scores = run_from_host(runner, images, stream)
        if fault := sample.disagreement(boxes[-len(checked) :], scores[-len(checked) :]):
            return fault
    return None


def _download(array: DeviceArray, count: int, stream: Stream) -> np.ndarray:
    memory, mirror = _host_mirror(array, count)
    runtime.memcpyAsync(
        memory.ctypes.data, array.data.ptr, memory.nbytes, runtime.memcpyDeviceToHost, stream.ptr
    )
    stream.synchronize()
    return mirror.astype(np.float32)


def _host_mirror(array: DeviceArray, count: int) -> tuple[np.ndarray, np.ndarray]:
    """Zeroed bytes, and a view of them that is laid out as `array[:count]` is."""
    shape = (count, *array.shape[1:])
    last = sum((extent - 1) * stride for extent, stride in zip(shape, array.strides, strict=True))
    memory = np.zeros(last + array.dtype.itemsize, np.uint8)
    return memory, np.ndarray(shape, array.dtype, memory, strides=array.strides)

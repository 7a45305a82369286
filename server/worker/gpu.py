"""The pipeline on the GPU. Each of two lanes uploads and decodes on a stream of its own, while
the one network stream works through the batch before."""

from collections.abc import Sequence
from dataclasses import dataclass

import cupy
import numpy as np
from cupy.cuda import runtime

from ssdserve.errors import SetupError
from ssdserve.gpu.kernels import DeviceArray, Stream
from ssdserve.gpu.workspace import Workspace
from ssdserve.models.bundle import Bundle
from ssdserve.models.descriptors import DETECTION, GROUP, RULE
from ssdserve.models.multibox.gpu import Multibox
from ssdserve.models.multibox.merge import merge
from ssdserve.models.runners.gpu import open_runner
from ssdserve.preprocess.network_input.gpu import write_inputs
from ssdserve.server.ipc.job import FLAGGED
from ssdserve.server.ipc.pool_state import Capacity
from ssdserve.server.settings import PipelineSettings
from ssdserve.server.telemetry.recorder import MetricsRecorder
from ssdserve.server.worker.backend import Answers, loading
from ssdserve.server.worker.batcher import Batch
from ssdserve.server.worker.gpu_decode import DecodeStage, Decoding, new_decoding

_BYTE, _INT32 = np.dtype(np.uint8), np.dtype(np.int32)
_NOT_READY = 600  # cudaErrorNotReady
_BATCH_SLACK = 4 << 20  # of workspace, for what the stages take once a batch


class _Lane:
    def __init__(self, memory: DeviceArray, staging_bytes: int) -> None:
        self.workspace = Workspace(memory, staging_bytes)
        self.stream = cupy.cuda.Stream(non_blocking=True)
        self.began, self.decoded = cupy.cuda.Event(), cupy.cuda.Event()
        self.finished = cupy.cuda.Event(block=True)  # waiting on it frees the core


class _Model:
    """From pictures to detections, on the network stream."""

    def __init__(self, bundle: Bundle, settings: PipelineSettings, stream: Stream) -> None:
        self._spec = bundle.manifest.input
        self._stream = stream
        with loading(bundle):
            self.runner = open_runner(bundle, settings.engine, stream, settings.max_batch)
            head, columns = bundle.manifest.head, len(bundle.manifest.classes)
            self._multibox = Multibox(head, bundle.anchors, columns, self.runner.max_batch)

    def detect(
        self, batch: Batch, pictures: np.ndarray, workspace: Workspace
    ) -> tuple[np.ndarray, np.ndarray]:
        """Host arrays for the items' counts and rows, valid once the stream gets there."""
        stream, runner, stride = self._stream, self.runner, batch.stride
        views, items = len(batch.views), len(batch.items)
        rows = counts = rules = thresholds = 0
        for first in range(0, views, runner.max_batch):
            chunk = batch.views[first : first + runner.max_batch]
            write_inputs(self._spec, pictures, chunk, runner.input, workspace, stream)
            runner.run(len(chunk))
            if first == 0:  # prepared while the network already runs
                rules = workspace.upload(batch.rules_and_thresholds, stream)
                thresholds = rules + batch.rules.nbytes
                rows = workspace.take(views * (stride * DETECTION.size + 4))
                counts = rows + views * stride * DETECTION.size
            self._multibox.run(
                runner.boxes,
                runner.scores,
                len(chunk),
                rules + first * RULE.size,
                thresholds + first * batch.thresholds.strides[0],
                rows + first * stride * DETECTION.size,
                counts + first * 4,
                stride,
                stream,
            )
        size = items * stride * DETECTION.size
        if views == items:  # the counts follow the rows, so one copy brings both
            both = workspace.download(rows, size + 4 * items, _BYTE, stream)
            return both[size:].view(_INT32), both[:size].reshape(items, -1)
        rows, counts = merge(_groups(batch.items), rules, rows, counts, stride, workspace, stream)
        host_rows = workspace.download(rows, size, _BYTE, stream)
        return workspace.download(counts, items, _INT32, stream), host_rows.reshape(items, -1)


@dataclass(frozen=True)
class _PendingBatch:
    lane: _Lane
    decoder: DecodeStage
    decoding: Decoding
    counts: np.ndarray
    rows: np.ndarray

    def done(self) -> bool:
        # Not Event.done, which takes a CUDA error for "not yet", for ever. `finish` raises it.
        return bool(runtime.eventQuery(self.lane.finished.ptr) != _NOT_READY)

    def finish(self) -> Answers:
        lane = self.lane
        lane.finished.synchronize()
        self.counts[self.decoder.finish(self.decoding, completed=True)] = FLAGGED
        decode = cupy.cuda.get_elapsed_time(lane.began, lane.decoded) / 1e3
        network = cupy.cuda.get_elapsed_time(lane.decoded, lane.finished) / 1e3
        return Answers(self.counts, self.rows, decode, network)


class GpuBackend:
    def __init__(
        self, bundles: Sequence[Bundle], settings: PipelineSettings, recorder: MetricsRecorder
    ) -> None:
        self._recorder = recorder
        self._stream = cupy.cuda.Stream(non_blocking=True)
        self._models = [_Model(bundle, settings, self._stream) for bundle in bundles]
        self.engines = [model.runner.engine for model in self._models]
        try:
            pool = cupy.empty(settings.gpu_pool_bytes, np.uint8)
            self._decoder = DecodeStage(settings.cache, recorder)
        except MemoryError as error:
            raise SetupError(f"lower --gpu-pool-mib or --cache-mib: {error}") from error
        half, staging = len(pool) // 2, _staging_bytes(bundles, settings)
        self._lanes = [_Lane(pool[:half], staging), _Lane(pool[half:], staging)]
        self._whole = _Lane(pool, staging)  # for a batch that runs alone
        slack = _BATCH_SLACK + 2 * staging
        self.capacity = Capacity(settings.max_batch, half - slack, len(pool) - slack, depth=2)
        runtime.deviceSynchronize()  # what loading left on other streams

    def attach(self, arena: np.ndarray) -> None:
        runtime.hostRegister(arena.ctypes.data, arena.nbytes, 0)

    def detach(self, arena: np.ndarray) -> None:
        runtime.hostUnregister(arena.ctypes.data)

    def take_readings(self) -> None:
        free, total = runtime.memGetInfo()
        self._recorder.set(total - free, "gpu_memory_bytes")
        self._recorder.set(self._decoder.cached_bytes, "cache_bytes")

    def launch(self, batch: Batch) -> _PendingBatch:
        lane = self._whole if batch.alone else self._lanes[0]
        lane.workspace.reset()
        decoding = new_decoding(batch)
        try:
            lane.began.record(lane.stream)
            self._decoder.start(batch, decoding, lane.workspace, lane.stream)
            lane.decoded.record(lane.stream)
            self._stream.wait_event(lane.decoded)
            counts, rows = self._models[batch.model].detect(
                batch, decoding.pictures, lane.workspace
            )
            lane.finished.record(self._stream)
        except MemoryError:
            runtime.deviceSynchronize()  # before the slots go back to their front ends
            self._decoder.finish(decoding, completed=False)
            raise
        self._lanes.reverse()
        return _PendingBatch(lane, self._decoder, decoding, counts, rows)


def _groups(items: np.ndarray) -> np.ndarray:
    groups = np.empty(len(items), GROUP.dtype)
    groups["count"], groups["tiled"] = items["views"], items["tiled"]
    groups["first"] = items["views"].cumsum() - items["views"]
    return groups


def _staging_bytes(bundles: Sequence[Bundle], settings: PipelineSettings) -> int:
    """Enough for the descriptors and the answers of the largest batch that the limits allow."""
    views = max(settings.max_batch, settings.limits.max_crops)
    columns = max(len(bundle.manifest.classes) for bundle in bundles)
    return views * (settings.limits.max_detections * DETECTION.size + 4 * columns) + _BATCH_SLACK

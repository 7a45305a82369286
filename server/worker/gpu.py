"""The pipeline on the GPU. Each lane uploads and decodes on a stream of its own, while the one
network stream works through the batch before."""

import logging
from collections.abc import Callable, Sequence
from typing import Any

import cupy
import numpy as np
from cupy.cuda import runtime

from ssdserve.errors import SetupError
from ssdserve.gpu.kernels import DeviceArray, Stream, start_compiling
from ssdserve.gpu.workspace import ALIGNMENT, Workspace
from ssdserve.models.bundle import Bundle
from ssdserve.models.engines.choice import open_runner, plan_smaller_batches
from ssdserve.models.multibox.descriptors import GROUP, RULE
from ssdserve.models.multibox.gpu import Multibox
from ssdserve.models.multibox.merge import merge
from ssdserve.options import MOST_DETECTIONS
from ssdserve.preprocess.network_input.gpu import write_inputs
from ssdserve.schema.rows import row_dtype
from ssdserve.server.ipc.items import WorkClass
from ssdserve.server.ipc.job import FLAGGED
from ssdserve.server.ipc.pool_state import Capacity
from ssdserve.server.ipc.shared_memory import Mapping
from ssdserve.server.settings import PipelineSettings
from ssdserve.server.telemetry.recorder import MetricsRecorder
from ssdserve.server.worker.backend import Answers, loading
from ssdserve.server.worker.batcher import Batch, is_progressive
from ssdserve.server.worker.gpu_decode import DecodeStage, new_decoding
from ssdserve.system.free_list import FreeList, aligned

log = logging.getLogger(__name__)

_BYTE, _INT32 = np.dtype(np.uint8), np.dtype(np.int32)
_NOT_READY = 600  # cudaErrorNotReady
_BATCH_SLACK = 4 << 20  # of workspace, for what the stages take once a batch


# Two sequential batches overlap. A progressive one takes milliseconds whatever it holds, so its
# throughput comes from the images in flight.
_SEQUENTIAL_LANES, _PROGRESSIVE_LANES, _LARGE_PROGRESSIVE_LANES = 2, 4, 2
_PROGRESSIVE_BATCHES = 2  # a progressive batch's size, in baseline ones
_URGENT = -1  # a stream's priority


class _Lane:
    def __init__(self, pool: DeviceArray, staging_bytes: int, priority: int) -> None:
        self.workspace = Workspace(pool, staging_bytes)
        self.stream = cupy.cuda.Stream(non_blocking=True, priority=priority)
        self.began, self.decoded, self.finished = (cupy.cuda.Event() for _ in range(3))
        self.batch: Batch | None = None
        self.start = self.size = 0  # its stretch of the pool


class _Model:
    """From pictures to detections, on the network stream."""

    def __init__(self, bundle: Bundle, settings: PipelineSettings, stream: Stream) -> None:
        self._spec = bundle.manifest.input
        self._keypoints = bundle.manifest.head.keypoints
        self.stream = stream
        with loading(bundle):
            self.runner = open_runner(bundle, settings.engine, stream, settings.max_batch)
            head, columns = bundle.manifest.head, len(bundle.manifest.classes)
            self._multibox = Multibox(head, bundle.anchors, columns, self.runner.max_batch)

    def detect(
        self, batch: Batch, pictures: np.ndarray, workspace: Workspace
    ) -> tuple[np.ndarray, np.ndarray]:
        """Host arrays for the items' counts and rows, valid once the stream gets there."""
        stream, runner, stride = self.stream, self.runner, batch.stride
        views, items = len(batch.views), len(batch.items)
        rows = counts = rules = thresholds = 0
        for first in range(0, views, runner.max_batch):
            chunk = batch.views[first : first + runner.max_batch]
            write_inputs(self._spec, pictures, chunk, runner.input, workspace, stream)
            runner.run(len(chunk))
            if first == 0:  # prepared while the network already runs
                rules = workspace.upload(batch.rules_and_thresholds, stream)
                thresholds = rules + batch.rules.nbytes
                rows = workspace.take(views * (stride * batch.row_bytes + 4))
                counts = rows + views * stride * batch.row_bytes
            self._multibox.run(
                runner.boxes,
                runner.scores,
                len(chunk),
                rules + first * RULE.size,
                thresholds + first * batch.thresholds.strides[0],
                rows + first * stride * batch.row_bytes,
                counts + first * 4,
                stride,
                stream,
            )
        size = items * stride * batch.row_bytes
        if views == items:  # the counts follow the rows, so one copy brings both
            both = workspace.download(rows, size + 4 * items, _BYTE, stream)
            return both[size:].view(_INT32), both[:size].reshape(items, -1)
        rows, counts = merge(
            _groups(batch.items), rules, rows, counts, stride, workspace, stream, self._keypoints
        )
        host_rows = workspace.download(rows, size, _BYTE, stream)
        return workspace.download(counts, items, _INT32, stream), host_rows.reshape(items, -1)


class _GpuBatch:
    def __init__(
        self,
        batch: Batch,
        lane: _Lane,
        model: _Model,
        decoder: DecodeStage,
        release: Callable[[_Lane], None],
    ) -> None:
        self.lane, self.decoding = lane, new_decoding(batch)
        self._batch, self._model, self._decoder, self._release = batch, model, decoder, release
        self._found: tuple[np.ndarray, np.ndarray] | MemoryError | None = None
        try:
            lane.began.record(lane.stream)
            decoder.start(batch, self.decoding, lane.workspace, lane.stream)
            lane.decoded.record(lane.stream)
        except MemoryError as error:
            self._found = error
        if not is_progressive(batch.work_class):
            self._detect()

    def done(self) -> bool:
        # A progressive batch joins the network's stream only once decoded, or all would wait.
        if self._found is None and _reached(self.lane.decoded):
            self._detect()
        failed = isinstance(self._found, MemoryError)
        return failed or (self._found is not None and _reached(self.lane.finished))

    def finish(self) -> Answers:
        lane = self.lane
        self._detect()
        self._release(lane)
        if not isinstance(self._found, tuple):
            lane.stream.synchronize()  # before the slots go back to their front ends
            self._model.stream.synchronize()
            self._decoder.finish(self.decoding, completed=False)
            raise MemoryError(self._found)
        lane.finished.synchronize()
        counts, rows = self._found
        if len(flagged := self._decoder.finish(self.decoding, completed=True)):
            counts[flagged] = FLAGGED
        decode = cupy.cuda.get_elapsed_time(lane.began, lane.decoded) / 1e3
        network = cupy.cuda.get_elapsed_time(lane.decoded, lane.finished) / 1e3
        return Answers(counts, rows, decode, network)

    def _detect(self) -> None:
        if self._found is not None:
            return
        lane, stream = self.lane, self._model.stream
        try:
            stream.wait_event(lane.decoded)
            self._found = self._model.detect(self._batch, self.decoding.pictures, lane.workspace)
            lane.finished.record(stream)
        except MemoryError as error:
            self._found = error


def _reached(event: Any) -> bool:
    # Not Event.done, which takes a CUDA error for "not yet", for ever. `finish` raises it.
    return bool(runtime.eventQuery(event.ptr) != _NOT_READY)


class GpuBackend:
    """Batches share one pool. Progressive ones together get at most half of it."""

    def __init__(
        self, bundles: Sequence[Bundle], settings: PipelineSettings, recorder: MetricsRecorder
    ) -> None:
        self._recorder = recorder
        start_compiling()
        stream = cupy.cuda.Stream(non_blocking=True, priority=_URGENT)
        self._models = [_Model(bundle, settings, stream) for bundle in bundles]
        self.engines = [model.runner.engine for model in self._models]
        self.precisions = [model.runner.precision for model in self._models]
        try:
            pool = cupy.empty(settings.gpu_pool_bytes, np.uint8)
            self._decoder = DecodeStage(settings.cache, recorder)
        except MemoryError as error:
            raise SetupError(f"lower --gpu-pool-mib or --cache-mib: {error}") from error
        staging = _staging_bytes(bundles, settings)
        self._sequential = [_Lane(pool, staging, _URGENT) for _ in range(_SEQUENTIAL_LANES)]
        self._progressive = [_Lane(pool, staging, 0) for _ in range(_PROGRESSIVE_LANES)]
        self._free, self._half = FreeList(len(pool)), len(pool) // 2
        self._slack = _BATCH_SLACK + 2 * staging
        self._pinned: set[int] = set()
        self.capacity = Capacity(
            settings.network_runs * settings.max_batch,
            self._half - self._slack,
            len(pool) - self._slack,
        )
        runtime.deviceSynchronize()  # what loading left on other streams
        plan_smaller_batches([model.runner for model in self._models], settings.own_process)

    def attach(self, arena: Mapping) -> None:
        try:
            runtime.hostRegister(arena.address, len(arena.memory), 0)
            self._pinned.add(arena.address)
        except runtime.CUDARuntimeError as error:  # as in Docker on WSL2
            log.warning("CUDA will not pin shared memory, so uploads are slower: %s", error)

    def detach(self, arena: Mapping) -> None:
        if arena.address in self._pinned:
            self._pinned.remove(arena.address)
            runtime.hostUnregister(arena.address)

    def take_readings(self) -> None:
        free, total = runtime.memGetInfo()
        self._recorder.set(total - free, "gpu_memory_bytes")
        self._recorder.set(self._decoder.cached_bytes, "cache_bytes")

    def room(self, work_class: int) -> tuple[int, int]:
        views, size, lanes = self.capacity.batch_views, self._half, self._lanes_for(work_class)
        busy = [lane.batch.work_class for lane in lanes if lane.batch]
        large = busy.count(work_class) if work_class == WorkClass.LARGE_PROGRESSIVE else 0
        if len(busy) == len(lanes) or large == _LARGE_PROGRESSIVE_LANES:
            return 0, 0
        if is_progressive(work_class):
            views *= _PROGRESSIVE_BATCHES
            size -= sum(lane.size for lane in lanes if lane.batch)
        return views, min(size, self._free.largest()) - self._slack

    def launch(self, batch: Batch) -> _GpuBatch:
        size = aligned(batch.cost + self._slack - ALIGNMENT, ALIGNMENT)
        if (start := self._free.take(size)) is None:
            raise MemoryError(f"the pool has no {size:,} bytes free")
        lane = next(lane for lane in self._lanes_for(batch.work_class) if not lane.batch)
        lane.batch, lane.start, lane.size = batch, start, size
        lane.workspace.reset(start, size)
        return _GpuBatch(batch, lane, self._models[batch.model], self._decoder, self._release)

    def _lanes_for(self, work_class: int) -> list[_Lane]:
        return self._progressive if is_progressive(work_class) else self._sequential

    def _release(self, lane: _Lane) -> None:
        self._free.give_back(lane.start, lane.size)
        lane.batch = None


def _groups(items: np.ndarray) -> np.ndarray:
    groups = np.empty(len(items), GROUP.dtype)
    groups["count"], groups["tiled"] = items["views"], items["tiled"]
    groups["first"] = items["views"].cumsum() - items["views"]
    return groups


def _staging_bytes(bundles: Sequence[Bundle], settings: PipelineSettings) -> int:
    """Enough for the descriptors and the answers of the largest batch that the limits allow."""
    views = max(
        _PROGRESSIVE_BATCHES * settings.network_runs * settings.max_batch, settings.limits.max_crops
    )
    columns = max(len(bundle.manifest.classes) for bundle in bundles)
    row = row_dtype(max(bundle.manifest.head.keypoints for bundle in bundles)).itemsize
    return views * (MOST_DETECTIONS * row + 4 * columns) + _BATCH_SLACK

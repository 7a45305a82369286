"""The pipeline in Pillow, NumPy and ONNX Runtime: the same stages and results as on the GPU."""

import sys
import time
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ssdserve.errors import DetectError
from ssdserve.models.bundle import Bundle
from ssdserve.models.engines.cpu import CpuRunner
from ssdserve.models.multibox import cpu as multibox
from ssdserve.preprocess.cache.index import CacheIndex
from ssdserve.preprocess.descriptors import Layout
from ssdserve.preprocess.network_input.cpu import host_input
from ssdserve.preprocess.network_input.sampled_rows import unpacked
from ssdserve.preprocess.pillow.decode import decode_on_host, raw_to_rgb
from ssdserve.schema.rows import row_dtype
from ssdserve.server.ipc.items import ENCODED
from ssdserve.server.ipc.job import FLAGGED
from ssdserve.server.ipc.pool_state import Capacity
from ssdserve.server.ipc.shared_memory import Mapping
from ssdserve.server.settings import PipelineSettings
from ssdserve.server.telemetry.recorder import MetricsRecorder
from ssdserve.server.worker.backend import Answers, loading
from ssdserve.server.worker.batcher import Batch


@dataclass(frozen=True)
class _FinishedBatch:
    answers: Answers

    def done(self) -> bool:
        return True

    def finish(self) -> Answers:
        return self.answers


class CpuBackend:
    # Batching gains nothing on a CPU, and jobs of one image spread evenly over the workers.
    capacity = Capacity(batch_views=1, batch_bytes=sys.maxsize, most_bytes=sys.maxsize)

    def __init__(
        self, bundles: Sequence[Bundle], settings: PipelineSettings, recorder: MetricsRecorder
    ) -> None:
        self._bundles = bundles
        self._limits = settings.limits
        self._recorder = recorder
        self._runners = [_open_runner(bundle, settings.cpu_threads) for bundle in bundles]
        self.engines = ["onnxruntime"] * len(bundles)
        self.precisions = ["fp32"] * len(bundles)
        self._cache = CacheIndex(settings.cache)
        self._store = np.empty(settings.cache.size_bytes, np.uint8)

    def attach(self, arena: Mapping) -> None:
        pass

    def detach(self, arena: Mapping) -> None:
        pass

    def room(self, work_class: int) -> tuple[int, int]:
        return 1, sys.maxsize

    def take_readings(self) -> None:
        self._recorder.set(self._cache.used_bytes, "cache_bytes")

    def launch(self, batch: Batch) -> _FinishedBatch:
        keypoints = self._bundles[batch.model].manifest.head.keypoints
        counts = np.full(len(batch.items), FLAGGED, np.int32)
        rows = np.zeros((len(batch.items), batch.stride), row_dtype(keypoints))
        started, decoding = time.monotonic(), 0.0
        for index, payload in enumerate(batch.payloads()):
            before = time.monotonic()
            pixels = self._pixels(batch.items[index], payload)
            decoding += time.monotonic() - before
            if pixels is not None:
                found = self._detect(batch, index, pixels)
                counts[index] = len(found)
                rows[index, : len(found)] = found
        network = time.monotonic() - started - decoding
        return _FinishedBatch(Answers(counts, rows.view(np.uint8), decoding, network))

    def _pixels(self, item: np.void, payload: memoryview) -> np.ndarray | None:
        width, height, digest = int(item["width"]), int(item["height"]), int(item["digest"])
        if item["rows_at"]:
            payload = unpacked(payload, int(item["rows_at"]), height, int(item["pitch"]))
        if item["layout"] != ENCODED:
            return raw_to_rgb(payload, width, height, Layout(item["layout"]))
        if entry := self._cache.find(digest, len(payload)):
            stored = self._store[entry.offset : entry.offset + entry.room]
            same = stored[entry.size : entry.size + len(payload)].tobytes() == payload.tobytes()
            self._cache.release(entry, valid=same)  # nothing is admitted while it is read
            if same:
                self._recorder.count("decodes", "cache")
                return stored[: entry.size].reshape(height, width, 3)
        try:
            pixels = decode_on_host(payload.tobytes(), self._limits, allow_partial=False).pixels
        except DetectError:
            return None  # the front end words the error, as it does for the GPU
        if pixels.shape != (height, width, 3):
            return None
        self._recorder.count("decodes", "pillow")
        if entry := self._cache.admit(digest, len(payload), width * height, pixels.nbytes, b""):
            stored = self._store[entry.offset : entry.offset + entry.size + len(payload)]
            stored[: entry.size], stored[entry.size :] = pixels.reshape(-1), payload
            self._cache.release(entry, valid=True)
        return pixels

    def _detect(self, batch: Batch, index: int, pixels: np.ndarray) -> np.ndarray:
        bundle, runner = self._bundles[batch.model], self._runners[batch.model]
        manifest = bundle.manifest
        mine = np.flatnonzero(batch.views["picture"] == index)
        found = []
        for view in mine:
            boxes, scores = runner.run(host_input(manifest.input, pixels, batch.views[view])[None])
            rule, thresholds = batch.rules[view], batch.thresholds[view]
            found.append(
                multibox.detect(
                    manifest.head, bundle.anchors, boxes[0], scores[0], rule, thresholds
                )
            )
        return multibox.merge(found, batch.rules[mine], bool(batch.items[index]["tiled"]))


def _open_runner(bundle: Bundle, threads: int) -> CpuRunner:
    with loading(bundle):
        return CpuRunner(bundle, threads)

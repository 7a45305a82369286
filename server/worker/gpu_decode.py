"""The first half of a batch on the GPU: from payloads in shared memory to pictures."""

from dataclasses import dataclass, field

import numpy as np
from cupy.cuda import runtime

from ssdserve.gpu.kernels import Stream
from ssdserve.gpu.workspace import Workspace
from ssdserve.preprocess.cache.gpu import DeviceCache
from ssdserve.preprocess.cache.index import CacheSettings, Entry
from ssdserve.preprocess.descriptors import PICTURE, Layout
from ssdserve.preprocess.jpeg.decoder import decode
from ssdserve.server.ipc.job import ENCODED
from ssdserve.server.telemetry.recorder import MetricsRecorder
from ssdserve.server.worker.batcher import Batch

_INT32 = np.dtype(np.int32)
_NONE = np.empty(0, np.int32)


@dataclass
class Decoding:
    """One batch's decoding, under way."""

    pictures: np.ndarray  # one an item
    decoded: np.ndarray = field(default_factory=lambda: _NONE)  # the items that took the kernels
    flags: np.ndarray = field(default_factory=lambda: _NONE)  # theirs, once the stream gets there
    hits: list[Entry] = field(default_factory=list)
    kept: list[Entry | None] = field(default_factory=list)  # one for each of `decoded`


class DecodeStage:
    def __init__(self, cache: CacheSettings, recorder: MetricsRecorder) -> None:
        self._cache = DeviceCache(cache) if cache.size_bytes else None
        self._recorder = recorder

    @property
    def cached_bytes(self) -> int:
        return self._cache.index.used_bytes if self._cache else 0

    def start(self, batch: Batch, work: Decoding, workspace: Workspace, stream: Stream) -> None:
        """Fills in `work`, which must then be given to `finish`, even if this raises."""
        jpegs = batch.jpegs
        raw = len(jpegs) < len(batch.items)
        encoded = np.flatnonzero(batch.items["layout"] == ENCODED) if raw else np.arange(len(jpegs))
        if self._cache:
            missed, files = self._look_up(self._cache, batch, encoded, work)
            if work.hits:
                work.pictures[encoded[~missed]] = self._cache.fetch(work.hits, workspace, stream)
                encoded, jpegs = encoded[missed], jpegs[missed]
        if not (raw or len(encoded)):
            return
        addresses = _upload(batch, workspace, stream)
        if raw:
            _describe_raw(batch.items, addresses, work.pictures)
        if len(encoded):
            decoded = decode(jpegs, addresses[encoded], workspace, stream)
            if len(encoded) == len(batch.items):
                work.pictures = decoded.pictures
            else:
                work.pictures[encoded] = decoded.pictures
            work.decoded = encoded
            work.flags = workspace.download(decoded.flags, len(encoded), _INT32, stream)
            if self._cache:
                work.kept = self._cache.keep(
                    files, decoded.pictures, decoded.sizes, workspace, stream
                )

    def finish(self, work: Decoding, completed: bool) -> np.ndarray:
        """Once the GPU has let go of the batch. Gives the items that were flagged."""
        if self._cache:
            for entry in work.hits:
                self._cache.index.release(entry, valid=True)
            for kept, flag in zip(work.kept, work.flags.tolist(), strict=False):
                if kept is not None:
                    self._cache.index.release(kept, valid=completed and not flag)
        flagged = work.decoded[work.flags != 0] if completed else work.decoded
        self._recorder.count("decodes", "gpu", by=len(work.decoded) - len(flagged))
        self._recorder.count("decodes", "cache", by=len(work.hits))
        return flagged

    @staticmethod
    def _look_up(
        cache: DeviceCache, batch: Batch, encoded: np.ndarray, work: Decoding
    ) -> tuple[np.ndarray, list[tuple[int, np.ndarray]]]:
        """Which of `encoded` missed, and their digests and files."""
        files = list(zip(batch.items["digest"].tolist(), batch.payloads(), strict=True))
        files = [files[index] for index in encoded.tolist()]
        found = [cache.index.find(*file) for file in files]
        work.hits = [entry for entry in found if entry]
        missed = [entry is None for entry in found]
        return np.array(missed, bool), [f for f, miss in zip(files, missed, strict=True) if miss]


def new_decoding(batch: Batch) -> Decoding:
    return Decoding(np.zeros(len(batch.items), PICTURE.dtype))


def _upload(batch: Batch, workspace: Workspace, stream: Stream) -> np.ndarray:
    """One copy a job, straight from its front end's arena. Gives each item's device address."""
    starts = []
    for job in batch.jobs:
        size, source = len(job.payloads), job.payloads.ctypes.data
        start = workspace.take(size)
        runtime.memcpyAsync(start, source, size, runtime.memcpyHostToDevice, stream.ptr)
        starts += [start] * job.item_count
    return np.array(starts, np.uint64) + batch.items["offset"]


def _describe_raw(items: np.ndarray, addresses: np.ndarray, pictures: np.ndarray) -> None:
    raw = np.flatnonzero(items["layout"] != ENCODED)
    layout, width, height = items["layout"][raw], items["width"][raw], items["height"][raw]
    interleaved = (layout == Layout.RGB) | (layout == Layout.BGR)
    pictures["layout"][raw], pictures["width"][raw], pictures["height"][raw] = layout, width, height
    pictures["pitch"][raw] = (width * np.where(interleaved, 3, 1))[:, None]
    pictures["plane"][raw, 0] = addresses[raw]
    pictures["plane"][raw, 1] = addresses[raw] + width.astype(np.uint64) * height.astype(np.uint64)

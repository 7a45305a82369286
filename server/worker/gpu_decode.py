"""The first half of a batch on the GPU: from payloads in shared memory to pictures."""

from dataclasses import dataclass, field

import numpy as np
from cupy.cuda import runtime

from ssdserve.gpu.kernels import Stream
from ssdserve.gpu.workspace import Workspace
from ssdserve.preprocess.cache.gpu import DeviceCache
from ssdserve.preprocess.cache.index import CacheSettings, Entry
from ssdserve.preprocess.descriptors import PICTURE
from ssdserve.preprocess.jpeg import decoder, progressive
from ssdserve.preprocess.jpeg.header import RECORDS, Kind
from ssdserve.server.ipc.items import ENCODED
from ssdserve.server.telemetry.recorder import MetricsRecorder
from ssdserve.server.worker.batcher import Batch, is_progressive

_INT32 = np.dtype(np.int32)
DECODERS = {Kind.SEQUENTIAL: decoder.decode, Kind.PROGRESSIVE: progressive.decode}
_NONE = np.empty(0, np.int32)


@dataclass(slots=True)
class Decoding:
    """One batch's decoding, under way. The flags are valid once the stream gets there."""

    pictures: np.ndarray  # one an item
    decoded: np.ndarray  # the items that took the kernels
    flags: np.ndarray
    fetched: np.ndarray  # those that came from the cache
    mismatches: np.ndarray
    hits: list[Entry] = field(default_factory=list)  # one for each of `fetched`
    kept: dict[int, Entry] = field(default_factory=dict)  # by place in `decoded`


def new_decoding(batch: Batch) -> Decoding:
    return Decoding(np.zeros(len(batch.items), PICTURE.dtype), _NONE, _NONE, _NONE, _NONE)


class DecodeStage:
    def __init__(self, cache: CacheSettings, recorder: MetricsRecorder) -> None:
        self._cache = DeviceCache(cache) if cache.size_bytes else None
        self._recorder = recorder

    @property
    def cached_bytes(self) -> int:
        return self._cache.index.used_bytes if self._cache else 0

    def start(self, batch: Batch, work: Decoding, workspace: Workspace, stream: Stream) -> None:
        """Fills in `work`, which must then be given to `finish`, even if this raises."""
        items, addresses = batch.items, _upload(batch, workspace, stream)
        kind = Kind.PROGRESSIVE if is_progressive(batch.work_class) else Kind.SEQUENTIAL
        records = np.frombuffer(batch.records, RECORDS[kind].dtype)
        if len(records) < len(items):
            _describe_raw(items, addresses, work.pictures)
            encoded = np.flatnonzero(items["layout"] == ENCODED)
        else:
            encoded = np.arange(len(items))
        if self._cache:
            found = self._cache.index.find_all(items["digest"][encoded], items["size"][encoded])
            if hits := [entry for entry in found if entry]:
                hit = np.array([entry is not None for entry in found])
                work.hits, work.fetched = hits, encoded[hit]
                work.pictures[work.fetched], work.mismatches = self._cache.fetch(
                    hits, addresses[work.fetched], workspace, stream
                )
                encoded, records = encoded[~hit], records[~hit]
        if not len(encoded):
            return
        whole = len(encoded) == len(items)
        files = addresses if whole else addresses[encoded]
        decoded = DECODERS[kind](records, files, workspace, stream)
        if whole:
            work.pictures = decoded.pictures
        else:
            work.pictures[encoded] = decoded.pictures
        work.decoded = encoded
        work.flags = workspace.download(decoded.flags, len(encoded), _INT32, stream)
        if self._cache:
            keys = items["digest"][encoded], items["size"][encoded]
            self._cache.keep(*keys, files, decoded, work.kept, workspace, stream)

    def finish(self, work: Decoding, completed: bool) -> np.ndarray:
        """Once the GPU has let go of the batch. Gives the items that were flagged."""
        if self._cache:
            for place, entry in enumerate(work.hits):
                self._cache.index.release(entry, valid=not (completed and work.mismatches[place]))
            for place, entry in work.kept.items():
                self._cache.index.release(entry, valid=completed and not work.flags[place])
        if not completed:
            return _NONE
        flagged = work.decoded[work.flags != 0]
        self._recorder.count("decodes", "gpu", by=len(work.decoded) - len(flagged))
        if not work.hits:
            return flagged
        mistaken = work.fetched[work.mismatches != 0]
        self._recorder.count("decodes", "cache", by=len(work.hits) - len(mistaken))
        return np.concatenate([flagged, mistaken])


def _upload(batch: Batch, workspace: Workspace, stream: Stream) -> np.ndarray:
    """One copy a job, straight from its front end's arena. Gives each item's device address."""
    starts = []
    for job in batch.jobs:
        size, source = len(job.payloads), job.payloads_address
        start = workspace.take(size)
        runtime.memcpyAsync(start, source, size, runtime.memcpyHostToDevice, stream.ptr)
        starts += [start] * job.item_count
    return np.array(starts, np.uint64) + batch.items["offset"]


def _describe_raw(items: np.ndarray, addresses: np.ndarray, pictures: np.ndarray) -> None:
    where = np.flatnonzero(items["layout"] != ENCODED)
    raw = items[where]
    for name in ("layout", "width", "height"):
        pictures[name][where] = raw[name]
    pictures["pitch"][where] = raw["pitch"][:, None]
    first = np.where(raw["size"], addresses[where], raw["source"])
    pictures["plane"][where, 0] = first
    pictures["plane"][where, 1] = first + raw["pitch"].astype(np.uint64) * raw["height"].astype(
        np.uint64
    )

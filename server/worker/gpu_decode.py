"""The first half of a batch on the GPU: from payloads in shared memory to pictures."""

from dataclasses import dataclass, field

import numpy as np

from ssdserve.gpu.kernels import Stream
from ssdserve.gpu.workspace import Workspace
from ssdserve.preprocess.cache.gpu import DeviceCache
from ssdserve.preprocess.cache.index import CacheEntry, CacheSettings
from ssdserve.preprocess.descriptors import PICTURE
from ssdserve.preprocess.jpeg.driver import PinnedRun, decode_jpegs, upload
from ssdserve.preprocess.jpeg.header import RECORDS, Kind
from ssdserve.server.ipc.items import ENCODED, ITEM
from ssdserve.server.telemetry.recorder import MetricsRecorder
from ssdserve.server.worker.batcher import Batch, is_progressive

_NONE = np.empty(0, np.int32)


@dataclass(slots=True)
class BatchDecoding:
    """One batch's decoding, under way. The flags are valid once the stream gets there."""

    pictures: np.ndarray  # one an item
    decoded: np.ndarray  # the items that took the kernels
    flags: np.ndarray
    fetched: np.ndarray  # those that came from the cache
    mismatches: np.ndarray
    hits: list[CacheEntry] = field(default_factory=list)  # one for each of `fetched`
    kept: dict[int, CacheEntry] = field(default_factory=dict)  # by place in `decoded`


def new_decoding(batch: Batch) -> BatchDecoding:
    return BatchDecoding(np.zeros(len(batch.items), PICTURE.dtype), _NONE, _NONE, _NONE, _NONE)


class DecodeStage:
    def __init__(self, cache: CacheSettings, recorder: MetricsRecorder) -> None:
        self._cache = DeviceCache(cache) if cache.size_bytes else None
        self._recorder = recorder

    @property
    def cached_bytes(self) -> int:
        return self._cache.index.used_bytes if self._cache else 0

    def start(
        self, batch: Batch, work: BatchDecoding, workspace: Workspace, stream: Stream
    ) -> None:
        """Fills in `work`, which must then be given to `finish`, even if this raises."""
        items = batch.items
        runs = [PinnedRun(j.payloads_address, len(j.payloads), j.item_count) for j in batch.jobs]
        addresses = upload(runs, items["offset"], workspace, stream)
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
        decoded = decode_jpegs(kind, records, files, workspace, stream)
        if whole:
            work.pictures = decoded.pictures
        else:
            work.pictures[encoded] = decoded.pictures
        work.decoded, work.flags = encoded, decoded.flags
        if self._cache:
            keys = items["digest"][encoded], items["size"][encoded]
            self._cache.keep(*keys, files, decoded, work.kept, workspace, stream)

    def finish(self, work: BatchDecoding, completed: bool) -> np.ndarray:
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


def _describe_raw(items: np.ndarray, addresses: np.ndarray, pictures: np.ndarray) -> None:
    described = zip(ITEM.flat.iter_unpack(items.data), addresses.tolist(), strict=True)
    for index, ((source, size, _, _, layout, width, height, pitch, rows_at, *_), at) in enumerate(
        described
    ):
        if layout != ENCODED:
            first = at + rows_at if size else source
            planes = first, first + pitch * height, at if rows_at else 0
            picture = *planes, *[pitch] * 3, width, height, layout, *[0] * 6
            PICTURE.flat.pack_into(pictures.data, index * PICTURE.size, *picture)

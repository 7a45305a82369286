"""The decoder cache on the GPU: decoded planes stay in a store of plain device memory."""

from collections.abc import Sequence
from pathlib import Path

import cupy
import numpy as np
from cupy.cuda import runtime

from ssdserve.free_list import aligned
from ssdserve.gpu.kernels import Program, Stream
from ssdserve.gpu.structs import CStruct
from ssdserve.gpu.workspace import Workspace
from ssdserve.preprocess.cache.index import CacheIndex, CacheSettings, Entry
from ssdserve.preprocess.descriptors import PICTURE

RANGE = CStruct("Range", source="u8", target="u8", size="u8")
_THREADS = 256
_BYTES_A_BLOCK = _THREADS * 16 * 4
GATHER = Program(Path(__file__).with_name("gather.cu"), [RANGE], {"THREADS": _THREADS})


class DeviceCache:
    """An entry's description is its PICTURE, with plane addresses counted from the first."""

    def __init__(self, settings: CacheSettings) -> None:
        self.index = CacheIndex(settings)
        self._batch_copy = settings.batch_copy
        self._store = cupy.empty(settings.size_bytes, np.uint8)
        GATHER.kernel("copy_ranges")

    def fetch(self, hits: Sequence[Entry], workspace: Workspace, stream: Stream) -> np.ndarray:
        """Copies the hits into the workspace, and gives their PICTUREs there."""
        ranges = np.empty(len(hits), RANGE.dtype)
        ranges["source"] = [self._store.data.ptr + hit.offset for hit in hits]
        ranges["target"] = [workspace.take(hit.size) for hit in hits]
        ranges["size"] = [hit.size for hit in hits]
        self._copy(ranges, workspace, stream)
        pictures = np.frombuffer(bytearray().join(hit.description for hit in hits), PICTURE.dtype)
        pictures["plane"] += ranges["target"][:, None]
        return pictures

    def keep(
        self,
        files: Sequence[tuple[int, np.ndarray]],
        pictures: np.ndarray,
        sizes: np.ndarray,
        workspace: Workspace,
        stream: Stream,
    ) -> list[Entry | None]:
        """Copies into the store those of the decoded (digest, file) pairs that the policy wants."""
        starts = pictures["plane"][:, 0].tolist()
        relative = pictures.copy()
        relative["plane"] -= pictures["plane"][:, :1]
        pixels = (pictures["width"].astype(np.int64) * pictures["height"]).tolist()
        entries = [
            self.index.admit(digest, file, pixels[i], aligned(size, 16), relative[i].tobytes())
            for i, ((digest, file), size) in enumerate(zip(files, sizes.tolist(), strict=True))
        ]
        ranges = [
            (start, self._store.data.ptr + entry.offset, entry.size)
            for start, entry in zip(starts, entries, strict=True)
            if entry is not None
        ]
        if ranges:
            self._copy(np.array(ranges, RANGE.dtype), workspace, stream)
        return entries

    def _copy(self, ranges: np.ndarray, workspace: Workspace, stream: Stream) -> None:
        if self._batch_copy:
            grid = -(-int(ranges["size"].mean()) // _BYTES_A_BLOCK), len(ranges)
            address = workspace.upload(ranges, stream)
            GATHER.launch("copy_ranges", grid, _THREADS, address, stream=stream)
        else:
            for source, target, size in ranges.tolist():
                runtime.memcpyAsync(target, source, size, runtime.memcpyDeviceToDevice, stream.ptr)

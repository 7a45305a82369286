"""The decoder cache on the GPU: decoded planes stay in a store of plain device memory."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import cupy
import numpy as np
from cupy.cuda import runtime

from ssdserve.gpu.kernels import Program, Stream
from ssdserve.gpu.structs import CStruct
from ssdserve.gpu.workspace import Workspace
from ssdserve.preprocess.cache.index import CacheEntry, CacheIndex, CacheSettings
from ssdserve.preprocess.descriptors import PICTURE
from ssdserve.system.free_list import aligned

if TYPE_CHECKING:
    from ssdserve.preprocess.jpeg.driver import DecodedJpegs

RANGE = CStruct("Range", source="u8", target="u8", size="u8")
_INT32 = np.dtype(np.int32)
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

    def fetch(
        self, hits: Sequence[CacheEntry], files: np.ndarray, workspace: Workspace, stream: Stream
    ) -> tuple[np.ndarray, np.ndarray]:
        """Copies the hits into the workspace and gives their PICTUREs there; and, once the stream
        gets there, which of them were not made from the file at that address of `files`."""
        stored, sizes, file_sizes = np.array(
            [(hit.offset, hit.size, hit.file_size) for hit in hits], np.uint64
        ).T
        stored = stored + self._store.data.ptr
        targets = workspace.take(sizes.sum()) + sizes.cumsum() - sizes
        self._copy(np.stack([stored, targets, sizes], 1), workspace, stream)
        pairs = np.stack([stored + sizes, files, file_sizes], 1)
        mismatches = workspace.upload(np.zeros(len(hits), _INT32), stream)
        arguments = workspace.upload(pairs, stream), mismatches
        GATHER.launch("compare_ranges", _grid(pairs), _THREADS, *arguments, stream=stream)
        pictures = np.frombuffer(bytearray().join([hit.description for hit in hits]), PICTURE.dtype)
        pictures["plane"] += targets[:, None]
        return pictures, workspace.download(mismatches, len(hits), _INT32, stream)

    def keep(
        self,
        digests: np.ndarray,
        file_sizes: np.ndarray,
        files: np.ndarray,
        decoded: "DecodedJpegs",
        kept: dict[int, CacheEntry],
        workspace: Workspace,
        stream: Stream,
    ) -> None:
        """Copies into the store those of a decoder's results that the policy wants. Their entries
        go into `kept`, by index, for the caller to release even if this raises."""
        pictures = decoded.pictures
        ranges: list[tuple[int, int, int]] = []
        relative = pictures.copy()
        relative["plane"] -= pictures["plane"][:, :1]
        pixels = pictures["width"].astype(np.int64) * pictures["height"]
        columns = digests, file_sizes, files, pixels, pictures["plane"][:, 0], decoded.sizes
        for i, row in enumerate(zip(*(column.tolist() for column in columns), strict=True)):
            digest, file_size, file, area, planes, size = row
            if entry := self.index.admit(
                digest, file_size, area, aligned(size, 256), relative[i].tobytes()
            ):
                kept[i], at = entry, self._store.data.ptr + entry.offset
                ranges += (
                    (planes, at, aligned(size, 16)),
                    (file, at + entry.size, aligned(file_size, 16)),
                )
        if ranges:
            self._copy(np.array(ranges, np.uint64), workspace, stream)

    def _copy(self, ranges: np.ndarray, workspace: Workspace, stream: Stream) -> None:
        if self._batch_copy:
            address = workspace.upload(ranges, stream)
            GATHER.launch("copy_ranges", _grid(ranges), _THREADS, address, stream=stream)
        else:
            for source, target, size in ranges.tolist():
                runtime.memcpyAsync(target, source, size, runtime.memcpyDeviceToDevice, stream.ptr)


def _grid(ranges: np.ndarray) -> tuple[int, int]:
    """`ranges` has a RANGE's three numbers in each row."""
    return -(-int(ranges[:, 2].mean()) // _BYTES_A_BLOCK), len(ranges)

"""All that the server does to decode a batch, front end's part and worker's, in one thread."""

from itertools import cycle, islice

import cupy
import numpy as np
from cupy.cuda import runtime

from ssdserve.errors import SetupError
from ssdserve.free_list import aligned
from ssdserve.gpu.workspace import Workspace
from ssdserve.limits import Limits
from ssdserve.preprocess.jpeg.decoder import decode
from ssdserve.preprocess.jpeg.header import JPEG, JpegHeader, parse_header
from ssdserve.preprocess.network_input.rgb import to_rgb
from ssdserve.scripts.bench import gpu_clock

_LIMITS = Limits()
_INT32 = np.dtype(np.int32)
_FILES_A_COPY = 8  # the first files cross the bus while the later ones are parsed
_GPU_TIME_RUNS = 4


class PinnedFiles:
    """Files in pinned memory, as the worker finds them. A batch that wraps is one span too."""

    def __init__(self, files: list[bytes], count: int) -> None:
        self.files = list(islice(cycle(files), len(files) + count))
        self.edges = np.cumsum([0, *(aligned(len(data) + 16) for data in self.files)]).tolist()
        self.pinned = cupy.cuda.alloc_pinned_memory(self.edges[-1])
        memory = np.frombuffer(self.pinned, np.uint8, self.edges[-1])
        self.views = [
            memory[at : at + len(f)] for at, f in zip(self.edges, self.files, strict=False)
        ]
        for view, data in zip(self.views, self.files, strict=True):
            view[:] = np.frombuffer(data, np.uint8)


class Lane:
    """Memory and a stream for one batch at a time, of up to `count` of `files`."""

    def __init__(self, files: list[bytes], count: int) -> None:
        room = count * aligned(max(map(len, files)) + 16)
        self._pinned = cupy.cuda.alloc_pinned_memory(room)
        self._host = np.frombuffer(self._pinned, np.uint8, room).data
        self._device = cupy.empty(room, np.uint8)
        most = max(h.scratch_bytes + 3 * h.width * h.height for h in map(_header_of, files))
        self._memory = cupy.empty(count * (most + 1024) + 4096, np.uint8)
        self.workspace = Workspace(self._memory, 1 << 20)
        self._stream = cupy.cuda.Stream(non_blocking=True)
        self._flags = self._pictures = np.zeros(0, np.int32)

    def start(self, files: list[bytes]) -> None:
        self.finish()
        self._decode(*self._upload(files))

    def start_pinned(self, source: PinnedFiles, first: int, count: int) -> None:
        self.finish()
        edges, device = source.edges[first : first + count + 1], self._device.data.ptr
        start, kind = source.pinned.ptr + edges[0], runtime.memcpyHostToDevice
        runtime.memcpyAsync(device, start, edges[-1] - edges[0], kind, self._stream.ptr)
        records = b"".join([_header_of(f).record for f in source.files[first : first + count]])
        addresses = np.array(edges[:-1], np.uint64) + (device - edges[0])
        self._decode(np.frombuffer(records, JPEG.dtype), addresses)

    def finish(self) -> None:
        self._stream.synchronize()
        if self._flags.any():
            raise SetupError("a photo is damaged, so the decoder's kernels left it to Pillow")

    def run(self, files: list[bytes]) -> None:
        self.start(files)
        self.finish()

    def pixels(self, index: int) -> np.ndarray:
        picture = self._pictures[index]
        start = int(picture["plane"][0]) - self._memory.data.ptr
        shape = int(picture["height"]), int(picture["width"]), 3
        return np.asarray(self._memory[start : start + int(np.prod(shape))].get()).reshape(shape)

    def gpu_microseconds(self, files: list[bytes]) -> float:
        """Replayed from a graph, so that no time passes while Python prepares a launch."""
        self.run(files)
        described, stream = self._upload(files), self._stream
        self.workspace.reset()
        self._flags = self._flags[:0]
        replay = gpu_clock.as_graph(lambda: decode(*described, self.workspace, stream), stream)
        return gpu_clock.microseconds(replay, stream, _GPU_TIME_RUNS)

    def _decode(self, records: np.ndarray, addresses: np.ndarray) -> None:
        self.workspace.reset()
        decoded = decode(records, addresses, self.workspace, self._stream)
        self._pictures = to_rgb(decoded.pictures, self.workspace, self._stream)
        self._flags = self.workspace.download(decoded.flags, len(records), _INT32, self._stream)

    def _upload(self, files: list[bytes]) -> tuple[np.ndarray, np.ndarray]:
        records, starts, end, device = [], [], 0, self._device.data.ptr
        for first in range(0, len(files), _FILES_A_COPY):
            sent = end
            for data in files[first : first + _FILES_A_COPY]:
                records.append(_header_of(data).record)
                starts.append(device + end)
                self._host[end : end + len(data)] = data
                end += aligned(len(data) + 16)
            source, kind = self._pinned.ptr + sent, runtime.memcpyHostToDevice
            runtime.memcpyAsync(device + sent, source, end - sent, kind, self._stream.ptr)
        return np.frombuffer(b"".join(records), JPEG.dtype), np.array(starts, np.uint64)


def _header_of(data: bytes) -> JpegHeader:
    header = parse_header(data, _LIMITS)
    if header is None:
        raise SetupError("the decoder suite needs baseline JPEGs, grey or in colour")
    return header

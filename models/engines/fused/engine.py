"""Runs a plan: its memory, its kernels, and a CUDA graph for each batch bucket."""

from bisect import bisect_left
from dataclasses import replace
from itertools import pairwise, product
from math import log
from typing import Any

import cupy
import numpy as np
from cupy.cuda import runtime

from ssdserve.gpu.kernels import DeviceArray, Stream, start_compiling
from ssdserve.models.bundle import Bundle
from ssdserve.models.engines.fused.kernel.launcher import Argument, Card, Kernel, Launcher
from ssdserve.models.engines.fused.launchers import make_launcher
from ssdserve.models.engines.fused.network import Step
from ssdserve.models.engines.fused.plan import make_plan
from ssdserve.models.engines.fused.schedule import make_schedule
from ssdserve.models.engines.fused.tensors import NotCovered, Span, Tensor

_FEW_IMAGES = 2
_MIDDLING_BATCH = 12
_LEAST_SPLIT_BATCH = 48
_TRIAL_TILES, _TRIAL_RUNS, _TRIAL_ROUNDS = 3, 3, 5
_ONE_IMAGE_RUNS = 10  # its kernels are so short that fewer would time the host
_Memory = tuple[int, int]  # an address, and the bytes that each image adds to it


class FusedRunner:
    engine = "fused"

    def __init__(self, bundle: Bundle, stream: Stream, max_batch: int) -> None:
        """Raises NotCovered before it takes any memory."""
        manifest, anchors = bundle.manifest, len(bundle.anchors)
        self.card, plan = current_card(), make_plan(bundle)
        largest = max(_chunks_in(each) for step in plan.steps for each in step.reads)
        if max_batch * max(largest, anchors * plan.row_chunks) >= 2**31:
            raise NotCovered(f"a batch of {max_batch} is past its kernels' 32-bit offsets")

        self.max_batch = max_batch
        self.precision: str = "int8" if manifest.precision == "int8" else "fp16"
        # Only these sizes get tiles of their own, since every tile is a kernel to compile.
        self.tuned_batches = sorted({1, min(_MIDDLING_BATCH, max_batch), max_batch})
        sizes = [len(_parts(batch)[-1]) for batch in self.tuned_batches]
        self._buckets = _buckets(max_batch)
        self._stream = stream
        self._schedule = make_schedule(plan.steps)
        self.launchers = [make_launcher(step) for step in plan.steps]
        shortlists = [
            {
                size: self._start_kernels(launcher, size, _TRIAL_TILES if size == sizes[-1] else 1)
                for size in sizes
            }
            for launcher in self.launchers
        ]

        self._arrays: list[DeviceArray] = []
        with stream:
            # The input's spare channels and columns are zero, and stay so.
            pixels = plan.input.width * plan.input_packing
            images = self._zeros(plan.input.height, pixels, 8 // plan.input_packing)
            rows = self._zeros(anchors, 8 * plan.row_chunks, dtype=plan.row_type.dtype)
            self._rows, self._tensors = _memory_of(rows), {plan.input: _memory_of(images)}
            for tensors in self._schedule.buffers:
                buffer = self._zeros(max(tensor.image_bytes for tensor in tensors) // 2)
                self._tensors |= dict.fromkeys(tensors, _memory_of(buffer))
            self._arguments = [self._place(launcher) for launcher in self.launchers]
        self.input = images[:, :, : manifest.input.width, :3]
        self.scores = rows[:, :, : len(manifest.classes)]
        self.boxes = rows[:, :, plan.box_column : plan.box_column + manifest.head.box_columns]

        kernels = {
            size: [self._choose(index, size, each[size]) for index, each in enumerate(shortlists)]
            for size in sizes
        }
        if self.card.overlaps:
            _split_cache_alike(kernels[1])
            self._spread = [
                self._choose(index, 1, [kernel, replace(kernel, spread=True)])
                for index, kernel in enumerate(kernels[1])
            ]
        self._streams: list[Stream] = []
        self._graphs = [
            self._graph(bucket, kernels[_nearest(len(_parts(bucket)[-1]), sizes)])
            for bucket in self._buckets
        ]
        for graph in self._graphs:
            graph.upload(stream)
        stream.synchronize()

    def run(self, count: int) -> None:
        self._graphs[bisect_left(self._buckets, count)].launch(self._stream)

    def _start_kernels(self, launcher: Launcher, images: int, most: int) -> list[Kernel]:
        """They compile while the next are chosen."""
        kernels = launcher.kernels(images, self.card, most)
        start_compiling(kernel.program for kernel in kernels)
        return kernels

    def _zeros(self, *shape: int, dtype: type = np.float16) -> DeviceArray:
        array = cupy.empty((self.max_batch, *shape), dtype)
        runtime.memsetAsync(array.data.ptr, 0, array.nbytes, self._stream.ptr)
        self._arrays.append(array)
        return array

    def _locate(self, what: Argument) -> _Memory:
        if what is None:
            return 0, 0
        if isinstance(what, Span):
            address, stride = self._tensors[what.tensor]
            return address + what.first * what.tensor.type.chunk_bytes, stride
        self._arrays.append(cupy.asarray(what))
        return self._arrays[-1].data.ptr, 0

    def _place(self, launcher: Launcher) -> tuple[np.ndarray, np.ndarray]:
        """Its inputs, and its output and other arguments, as rows of a _Memory."""
        step = launcher.step
        inputs = [self._locate(each) for each in launcher.code.inputs] or [(0, 0)]
        rest = [self._output(step), *map(self._locate, launcher.arguments())]
        return np.array(inputs, np.int64), np.array(rest, np.int64)

    def _output(self, step: Step) -> _Memory:
        if step.place:
            offset = step.place.offset * step.last.target.type.chunk_bytes
            return self._rows[0] + offset, self._rows[1]
        return self._tensors[step.last.target]

    def _choose(self, index: int, images: int, kernels: list[Kernel]) -> Kernel:
        """Every tile gives the same bits, so the clock may decide."""
        if len(kernels) == 1:
            return kernels[0]
        graphs = []
        for kernel in kernels:
            kernel.program.kernel(kernel.name)  # waits for the compiler
            self._stream.begin_capture()
            for _ in range(_TRIAL_RUNS if images > 1 else _ONE_IMAGE_RUNS):
                self.launch(index, kernel, 0, images, self._stream, self.card.overlaps)
            graphs.append(self._stream.end_capture())
        return kernels[_quickest(graphs, self._stream)]

    def _graph(self, images: int, kernels: list[Kernel]) -> Any:
        """Branches run side by side. For a few images the clock decides whether one line of
        overlapping kernels is quicker, and whether to spread those that gain by it alone."""
        if images > _FEW_IMAGES or not self.card.overlaps:
            return self._capture(images, kernels, self._schedule.lanes)
        ways = product((kernels, self._spread), (self._schedule.lanes, [0] * len(kernels)))
        graphs = [self._capture(images, *way) for way in ways]
        return graphs[_quickest(graphs, self._stream)]

    def _capture(self, images: int, kernels: list[Kernel], lanes: list[int]) -> Any:
        parts, count = _parts(images), max(lanes) + 1
        while len(self._streams) < len(parts) * count:
            self._streams.append(cupy.cuda.Stream(non_blocking=True))
        trunk, *others = streams = self._streams[: len(parts) * count]
        trunk.begin_capture()
        start = trunk.record()
        for stream in others:
            stream.wait_event(start)
        for number, part in enumerate(parts):
            self._enqueue(part, kernels, [streams[number * count + lane] for lane in lanes])
        for stream in others:
            trunk.wait_event(stream.record())
        return trunk.end_capture()

    def _enqueue(self, part: range, kernels: list[Kernel], streams: list[Stream]) -> None:
        finished = list[Any]()
        for index, (kernel, stream) in enumerate(zip(kernels, streams, strict=True)):
            foreign = [need for need in self._schedule.needs[index] if streams[need] is not stream]
            for need in foreign:
                stream.wait_event(finished[need])
            early = self.card.overlaps and not foreign
            self.launch(index, kernel, part.start, len(part), stream, early)
            finished.append(stream.record())

    def launch(
        self, index: int, kernel: Kernel, first: int, images: int, lane: Stream, early: bool
    ) -> None:
        inputs, rest = (each @ (1, first) for each in self._arguments[index])
        output, *weights = rest.tolist()
        kernel.program.launch(
            kernel.name,
            kernel.grid(images),
            kernel.threads,
            *(inputs, output, np.int32(images), *weights),
            stream=lane,
            shared_bytes=kernel.shared_bytes_for(images, self.card),
            early=early,
        )


def current_card() -> Card:
    index = runtime.getDevice()
    properties = runtime.getDeviceProperties(index)
    kilohertz = runtime.deviceGetAttribute(runtime.cudaDevAttrClockRate, index)
    memory_kilohertz = runtime.deviceGetAttribute(runtime.cudaDevAttrMemoryClockRate, index)
    bus_bits = runtime.deviceGetAttribute(runtime.cudaDevAttrGlobalMemoryBusWidth, index)
    return Card(
        properties["multiProcessorCount"],
        properties["sharedMemPerBlockOptin"],
        10 * properties["major"] + properties["minor"],
        kilohertz / 1e6,
        2 * memory_kilohertz * bus_bits / 8e6,  # memory moves data twice a cycle
    )


def _split_cache_alike(kernels: list[Kernel]) -> None:
    """Gives each the most shared memory and the least L1. A multiprocessor changes that split only
    when it is idle, so kernels that differ in it cannot overlap there."""
    for kernel in kernels:
        kernel.program.kernel(kernel.name).preferred_shared_memory_carveout = 100


def _buckets(max_batch: int) -> list[int]:
    """Every size up to 32, and then steps of at most a sixteenth."""
    sizes = range(1, max_batch)
    return [
        *(size for size in sizes if size % (1 << max(size.bit_length() - 5, 0)) == 0),
        max_batch,
    ]


def _parts(images: int) -> list[range]:
    """A large batch runs as two halves side by side, which fill the gaps in each other's work."""
    cuts = (0, images // 2, images) if images >= _LEAST_SPLIT_BATCH else (0, images)
    return [range(*bounds) for bounds in pairwise(cuts)]


def _nearest(images: int, sizes: list[int]) -> int:
    return min(sizes, key=lambda size: abs(log(size / images)))


def _quickest(graphs: list[Any], stream: Stream) -> int:
    """They take turns, and each one's best time counts, since the card may have other work."""
    events = [stream.record()]
    for graph in graphs * _TRIAL_ROUNDS:
        graph.launch(stream)
        events.append(stream.record())
    stream.synchronize()
    times = [cupy.cuda.get_elapsed_time(*pair) for pair in pairwise(events)]
    return int(np.argmin(times)) % len(graphs)


def _chunks_in(tensor: Tensor) -> int:
    return tensor.pixels * tensor.chunks


def _memory_of(array: DeviceArray) -> _Memory:
    return array.data.ptr, array.strides[0]

"""Runs a plan: its memory, its kernels, and a CUDA graph for each batch bucket."""

from bisect import bisect_left
from itertools import pairwise
from typing import Any

import cupy
import numpy as np
from cupy.cuda import runtime

from ssdserve.gpu.kernels import DeviceArray, Stream, start_compiling
from ssdserve.models.bundle import Bundle
from ssdserve.models.fused.cost import choose_tiles, tuned_batches
from ssdserve.models.fused.launchers import Kernel, Launcher
from ssdserve.models.fused.layers import Conv, NotCovered, Span, Tensor
from ssdserve.models.fused.plan import Step, make_plan
from ssdserve.models.fused.schedule import make_schedule
from ssdserve.models.fused.tiles import Card

_CHUNK_BYTES = 16
_Memory = tuple[int, int]  # an address, and the bytes that each image adds to it


class FusedRunner:
    engine = "fused"

    def __init__(self, bundle: Bundle, stream: Stream, max_batch: int) -> None:
        """Raises NotCovered before it takes any memory."""
        manifest, anchors = bundle.manifest, len(bundle.anchors)
        self._card, plan = current_card(), make_plan(bundle)
        largest = max(_chunks_in(each) for step in plan.steps for each in step.reads)
        if max_batch * max(largest, anchors * plan.row_chunks) >= 2**31:
            raise NotCovered(f"a batch of {max_batch} is past its kernels' 32-bit offsets")

        self.max_batch = max_batch
        self.tuned_batches = tuned_batches(max_batch)
        self._buckets = _buckets(max_batch)
        self._stream = stream
        self._schedule = make_schedule(plan.steps)
        self._launchers = [Launcher(step) for step in plan.steps]
        kernels = [self._start_kernels(launcher) for launcher in self._launchers]

        self._arrays: list[DeviceArray] = []
        with stream:
            # The input's spare channels and columns are zero, and stay so.
            pixels = plan.input.width * plan.input_packing
            images = self._zeros(plan.input.height, pixels, 8 // plan.input_packing)
            rows = self._zeros(anchors, 8 * plan.row_chunks)
            self._rows, self._tensors = _memory_of(rows), {plan.input: _memory_of(images)}
            for tensors in self._schedule.buffers:
                buffer = self._zeros(max(map(_chunks_in, tensors)), 8)
                self._tensors |= dict.fromkeys(tensors, _memory_of(buffer))
            self._arguments = [self._place(launcher) for launcher in self._launchers]
        self.input = images[:, :, : manifest.input.width, :3]
        self.scores = rows[:, :, : len(manifest.classes)]
        self.boxes = rows[:, :, plan.box_column : plan.box_column + manifest.head.box_columns]

        self._lanes: list[Stream] = []
        self._graphs = [
            self._capture(bucket, [each[index] for each in kernels])
            for index, bucket in enumerate(self._buckets)
        ]
        for graph in self._graphs:
            graph.upload(stream)
        stream.synchronize()

    def run(self, count: int) -> None:
        self._graphs[bisect_left(self._buckets, count)].launch(self._stream)

    def _start_kernels(self, launcher: Launcher) -> list[Kernel]:
        """One for each bucket. They compile while the next step's are chosen."""
        tiles = choose_tiles(launcher.step, self._buckets, self._card)
        kernels = {tile: launcher.kernel(tile) for tile in set(tiles)}
        start_compiling(kernel.program for kernel in kernels.values())
        return [kernels[tile] for tile in tiles]

    def _zeros(self, *shape: int) -> DeviceArray:
        array = cupy.empty((self.max_batch, *shape), np.float16)
        runtime.memsetAsync(array.data.ptr, 0, array.nbytes, self._stream.ptr)
        self._arrays.append(array)
        return array

    def _locate(self, what: Span | np.ndarray | None) -> _Memory:
        if what is None:
            return 0, 0
        if isinstance(what, Span):
            address, stride = self._tensors[what.tensor]
            return address + what.first * _CHUNK_BYTES, stride
        self._arrays.append(cupy.asarray(what))
        return self._arrays[-1].data.ptr, 0

    def _place(self, launcher: Launcher) -> tuple[np.ndarray, np.ndarray]:
        """Its inputs, and its output and weights, as rows of a _Memory."""
        step = launcher.step
        inputs = [self._locate(each) for each in launcher.inputs] or [(0, 0)]
        rest = [self._output(step), *map(self._locate, launcher.weights())]
        if isinstance(step.layer, Conv):
            rest.append(self._tensors[step.layer.target] if step.stores_both else (0, 0))
        return np.array(inputs, np.int64), np.array(rest, np.int64)

    def _output(self, step: Step) -> _Memory:
        if step.place:
            return self._rows[0] + step.place.offset * _CHUNK_BYTES, self._rows[1]
        return self._tensors[step.last.target]

    def _capture(
        self, images: int, kernels: list[Kernel], parts: int = 1, early: bool = False
    ) -> Any:
        """Branches fork from the trunk, so that heads run beside its small last layers."""
        count = max(self._schedule.lanes) + 1
        while len(self._lanes) < parts * count:
            self._lanes.append(cupy.cuda.Stream(non_blocking=True))
        trunk, *others = lanes = self._lanes[: parts * count]
        trunk.begin_capture()
        start = trunk.record()
        for lane in others:
            lane.wait_event(start)
        for part, (first, end) in enumerate(
            pairwise(images * i // parts for i in range(parts + 1))
        ):
            self._enqueue(first, end - first, kernels, lanes[part * count :], early)
        for lane in others:
            trunk.wait_event(lane.record())
        return trunk.end_capture()

    def _enqueue(
        self, first: int, images: int, kernels: list[Kernel], lanes: list[Stream], early: bool
    ) -> None:
        schedule, finished = self._schedule, list[Any]()
        for index, kernel in enumerate(kernels):
            own = schedule.lanes[index]
            foreign = [need for need in schedule.needs[index] if schedule.lanes[need] != own]
            for need in foreign:
                lanes[own].wait_event(finished[need])
            early_start = early and not foreign and self._card.capability >= 90
            self._launch(index, kernel, first, images, lanes[own], early_start)
            finished.append(lanes[own].record())

    def _launch(
        self, index: int, kernel: Kernel, first: int, images: int, lane: Stream, early: bool
    ) -> None:
        inputs, rest = (each @ (1, first) for each in self._arguments[index])
        output, *weights = rest.tolist()
        kernel.program.launch(
            kernel.program.path.stem,
            kernel.grid(images),
            kernel.threads,
            *(inputs, output, np.int32(images), *weights),
            stream=lane,
            shared_bytes=kernel.shared_bytes,
            early=early,
        )


def current_card() -> Card:
    properties = runtime.getDeviceProperties(runtime.getDevice())
    if properties["major"] < 8:
        capability = f"{properties['major']}.{properties['minor']}"
        raise NotCovered(f"it needs compute capability 8.0, and this card has {capability}")
    sizes = properties["multiProcessorCount"], properties["sharedMemPerBlockOptin"]
    return Card(*sizes, 10 * properties["major"] + properties["minor"])


def _buckets(max_batch: int) -> list[int]:
    """Every size up to 32, and then steps of at most a sixteenth."""
    sizes = range(1, max_batch)
    return [
        *(size for size in sizes if size % (1 << max(size.bit_length() - 5, 0)) == 0),
        max_batch,
    ]


def _chunks_in(tensor: Tensor) -> int:
    return tensor.pixels * tensor.chunks


def _memory_of(array: DeviceArray) -> _Memory:
    return array.data.ptr, array.strides[0]

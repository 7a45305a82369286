"""Runs a plan: its memory, its kernels, and a CUDA graph for each batch bucket."""

from bisect import bisect_left
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import cupy
import numpy as np
from cupy.cuda import runtime

from ssdserve.gpu.kernels import DeviceArray, Program, Stream
from ssdserve.models.bundle import Bundle
from ssdserve.models.fused import launchers
from ssdserve.models.fused.cost import choose_tiles, tuned_batches
from ssdserve.models.fused.layers import NotCovered, Tensor, read_network
from ssdserve.models.fused.plan import Step, make_plan
from ssdserve.models.fused.schedule import make_schedule
from ssdserve.models.fused.tiles import Card, Tile

_CHUNK_BYTES = 16
_COMPILER_THREADS = 8


class FusedRunner:
    engine = "fused"

    def __init__(self, bundle: Bundle, stream: Stream, max_batch: int) -> None:
        """Raises NotCovered before it takes any memory."""
        manifest, anchors = bundle.manifest, len(bundle.anchors)
        if manifest.precision != "fp16":
            raise NotCovered(f"the bundle asks for {manifest.precision}")
        card = current_card()
        network = read_network(bundle.network, manifest.input.height, manifest.input.width)
        plan = make_plan(network, anchors, len(manifest.classes))
        largest = max(_chunks_in(each) for step in plan.steps for each in step.reads)
        if max_batch * max(largest, anchors * plan.row_chunks) >= 2**31:
            raise NotCovered(f"a batch of {max_batch} is past its kernels' 32-bit offsets")

        self.max_batch = max_batch
        self.tuned_batches = tuned_batches(max_batch)
        self._buckets = _buckets(max_batch)
        self._stream = stream
        self._steps = plan.steps
        self._schedule = make_schedule(plan.steps)
        tiles = [choose_tiles(step, self._buckets, card) for step in plan.steps]
        self._compile(tiles)

        self._memory: list[DeviceArray] = []
        with stream:
            # The input's spare channels and columns are zero, and stay so.
            pixels = plan.input.width * plan.input_packing
            images = self._zeros(max_batch, plan.input.height, pixels, 8 // plan.input_packing)
            rows = self._zeros(max_batch, anchors, 8 * plan.row_chunks)
            addresses = {plan.input: images.data.ptr}
            for tensors in self._schedule.buffers:
                buffer = self._zeros(max_batch, max(map(_chunks_in, tensors)), 8)
                addresses |= dict.fromkeys(tensors, buffer.data.ptr)
            self._operands = [self._place(step, addresses, rows.data.ptr) for step in plan.steps]
        self.input = images[:, :, : manifest.input.width, :3]
        self.scores = rows[:, :, : len(manifest.classes)]
        self.boxes = rows[:, :, plan.box_column : plan.box_column + 4]

        lanes = [cupy.cuda.Stream(non_blocking=True) for _ in set(self._schedule.lanes)]
        self._graphs = [
            self._capture(bucket, [each[index] for each in tiles], lanes)
            for index, bucket in enumerate(self._buckets)
        ]
        for graph in self._graphs:
            graph.upload(stream)
        stream.synchronize()

    def run(self, count: int) -> None:
        self._graphs[bisect_left(self._buckets, count)].launch(self._stream)

    def _compile(self, tiles: list[list[Tile | None]]) -> None:
        programs = {
            launchers.program_for(step, tile)
            for step, choices in zip(self._steps, tiles, strict=True)
            for tile in set(choices)
        }
        device = runtime.getDevice()

        def load(program: Program) -> None:
            runtime.setDevice(device)  # each thread has a current card of its own
            program.kernel(program.path.stem)

        with ThreadPoolExecutor(_COMPILER_THREADS) as pool:
            list(pool.map(load, programs))

    def _zeros(self, *shape: int) -> DeviceArray:
        self._memory.append(cupy.zeros(shape, np.float16))
        return self._memory[-1]

    def _upload(self, array: np.ndarray) -> int:
        self._memory.append(cupy.asarray(array))
        return self._memory[-1].data.ptr

    def _place(self, step: Step, addresses: dict[Tensor, int], rows: int) -> launchers.Operands:
        conv, depthwise = step.conv, step.depthwise
        if step.head:
            output = rows + step.head.offset * _CHUNK_BYTES
        else:
            output = addresses[conv.target] if conv and step.stores_conv else 0
        return launchers.Operands(
            input=addresses[step.reads[0]],
            weights=self._upload(launchers.conv_weights(conv)) if conv else 0,
            biases=self._upload(launchers.conv_biases(conv)) if conv else 0,
            residual=addresses[conv.residual] if conv and conv.residual else 0,
            output=output,
            filters=self._upload(launchers.depthwise_filters(depthwise)) if depthwise else 0,
            filtered=addresses[depthwise.target] if depthwise else 0,
        )

    def _capture(self, images: int, tiles: list[Tile | None], lanes: list[Stream]) -> Any:
        """The heads fork from the trunk, so that they run beside its small last layers."""
        trunk, schedule = lanes[0], self._schedule
        trunk.begin_capture()
        start = trunk.record()
        for lane in lanes[1:]:
            lane.wait_event(start)
        finished: list[Any] = []
        for index, step in enumerate(self._steps):
            lane = lanes[schedule.lanes[index]]
            for need in schedule.needs[index]:
                if schedule.lanes[need] != schedule.lanes[index]:
                    lane.wait_event(finished[need])
            launchers.launch(step, tiles[index], self._operands[index], images, lane)
            finished.append(lane.record())
        for lane in lanes[1:]:
            trunk.wait_event(lane.record())
        return trunk.end_capture()


def current_card() -> Card:
    properties = runtime.getDeviceProperties(runtime.getDevice())
    if properties["major"] < 8:
        capability = f"{properties['major']}.{properties['minor']}"
        raise NotCovered(f"it needs compute capability 8.0, and this card has {capability}")
    return Card(properties["multiProcessorCount"], properties["sharedMemPerBlockOptin"])


def _buckets(max_batch: int) -> list[int]:
    """Every size up to 32, and then steps of at most a sixteenth."""
    sizes = range(1, max_batch)
    return [
        *(size for size in sizes if size % (1 << max(size.bit_length() - 5, 0)) == 0),
        max_batch,
    ]


def _chunks_in(tensor: Tensor) -> int:
    return tensor.height * tensor.width * tensor.chunks

"""A step's kernels, each compiled for its shapes, and its weights in the order they read them."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path

import numpy as np

from ssdserve.gpu.kernels import Extent, Program
from ssdserve.models.engines.fused.formula_code import FormulaCode, Macros, as_clamp, clamp_macros
from ssdserve.models.engines.fused.layers import (
    OWN,
    Conv,
    Depthwise,
    Reduce,
    Span,
    Window,
    ceil_div,
    is_activation,
    sources_of,
)
from ssdserve.models.engines.fused.plan import Step
from ssdserve.models.engines.fused.tiles import Shape, Tile

_THREADS = 128
_POOLED_CHUNKS = 4  # by one block of a global pooling


@dataclass(frozen=True)
class Kernel:
    program: Program
    grid: Callable[[int], Extent]  # for a number of images
    threads: int
    shared_bytes: int = 0

    @property
    def name(self) -> str:
        return self.program.path.stem


class Launcher:
    """Every kernel takes `inputs`, its output and the number of images, in that order, and then
    each of `weights`. A convolution's last is where it stores a result that it also filters."""

    def __init__(self, step: Step) -> None:
        self.step = step
        layer, last = step.layer, step.last
        whole = [Span(tensor, 0, tensor.chunks) for tensor in sources_of(layer)]
        spans = list(layer.sources) if isinstance(layer, Conv) else []
        code = FormulaCode(spans + whole[len(spans) :])
        self._macros, rest = _output_macros(step), last.formula
        if isinstance(layer, Conv):
            early = layer.formula if is_activation(layer.formula) else OWN
            self._macros |= _conv_macros(step, layer) | clamp_macros(early) | code.activation(early)
            rest = OWN if last is layer and early is rest else rest
        if isinstance(last, Depthwise):
            self._macros |= _depthwise_macros(last) | clamp_macros(rest, "DW_")
            rest = OWN if as_clamp(rest) else rest
        self._macros |= code.finish(rest, last.target)
        self.inputs = code.inputs

    def weights(self) -> list[np.ndarray | None]:
        layer, last = self.step.layer, self.step.last
        filters = depthwise_filters(last) if isinstance(last, Depthwise) else None
        if isinstance(layer, Conv):
            return [conv_weights(layer), _to_chunks(layer.bias.astype(np.float32)), filters]
        return [filters] if isinstance(layer, Depthwise) else []

    def kernel(self, tile: Tile | None) -> Kernel:
        """Only a convolution has a tile."""
        layer, target = self.step.layer, self.step.last.target
        if tile:
            macros = self._macros | _tile_macros(tile)
            program = _program("conv.cu", tuple(macros.items()))
            blocks = partial(tile.grid, Shape.of(self.step))
            return Kernel(program, blocks, tile.threads, tile.shared_bytes)

        threads, file, work = _THREADS, "map.cu", target.pixels * target.chunks
        macros = {}
        if isinstance(layer, Depthwise):
            strip = min(2 if layer.window.size[0] <= 3 else 4, target.height)
            file, macros = "depthwise.cu", {"STRIP": strip}
            work = ceil_div(target.height, strip) * target.width * target.chunks
        elif isinstance(layer, Reduce):
            source = layer.source
            macros = {"PIXELS": source.pixels, "IN_CHANNELS": source.channels}
            file, work = "l2_norm.cu", 8 * source.pixels
            if layer.kind != "norm":
                threads = 512 if source.pixels > 512 else _THREADS
                file, work = "pool.cu", ceil_div(source.chunks, _POOLED_CHUNKS) * threads
                macros |= {"BLOCK_CHUNKS": _POOLED_CHUNKS, "MAXIMUM": int(layer.kind == "max")}
        program = _program(file, tuple((self._macros | macros | {"THREADS": threads}).items()))
        return Kernel(program, lambda images: (ceil_div(work, threads), images), threads)


def conv_weights(layer: Conv) -> np.ndarray:
    """float16 [depth, target channels, 8]: what the tensor cores read lies in one run."""
    padded = _to_chunks(_to_half(layer.weights))
    grouped = padded.reshape(len(padded), -1, _depth_group(layer), 8, layer.window.taps)
    return np.ascontiguousarray(grouped.transpose(1, 4, 2, 0, 3))


def depthwise_filters(layer: Depthwise) -> np.ndarray | None:
    if layer.filters is None:
        return None
    return np.ascontiguousarray(_to_chunks(_to_half(layer.filters).T).T)


def _depth_group(layer: Conv) -> int:
    """The depth runs through all taps for this many chunks before the next, so that the taps find
    each other's pixels in L1."""
    chunks = layer.weights.shape[1] // 8
    return 8 if chunks % 8 == 0 else chunks


def _to_chunks(values: np.ndarray) -> np.ndarray:
    """With zeros that fill the first axis up to whole chunks."""
    return np.pad(values, [(0, -len(values) % 8)] + [(0, 0)] * (values.ndim - 1))


def _to_half(values: np.ndarray) -> np.ndarray:
    with np.errstate(over="ignore"):  # the check at load reports an overflow
        return values.astype(np.float16)


@cache
def _program(file: str, macros: tuple[tuple[str, int | str], ...]) -> Program:
    """Layers of one shape share a kernel."""
    return Program(Path(__file__).with_name(file), constants=dict(macros))


def _output_macros(step: Step) -> Macros:
    target, place = step.last.target, step.place
    return {
        "OUT_HEIGHT": target.height,
        "OUT_WIDTH": target.width,
        "CHUNKS": target.chunks,
        "RUN": place.run if place else target.chunks,
        "RUN_PITCH": place.row_chunks if place else target.chunks,
        "IMAGE_PITCH": place.image_chunks if place else target.pixels * target.chunks,
    }


def _window_macros(window: Window, prefix: str = "") -> Macros:
    names = "KERNEL_HEIGHT KERNEL_WIDTH STRIDE_Y STRIDE_X PAD_TOP PAD_LEFT DILATION_Y DILATION_X"
    values = window.size + window.strides + window.pads + window.dilations
    return {prefix + name: f"({value})" for name, value in zip(names.split(), values, strict=True)}


def _conv_macros(step: Step, layer: Conv) -> Macros:
    sources = layer.sources
    return _window_macros(layer.window) | {
        "IN_HEIGHT": sources[0].tensor.height,
        "IN_WIDTH": sources[0].tensor.width,
        "IN_CHUNKS": sum(span.chunks for span in sources),
        "SOURCES": len(sources),
        "SOURCE_CHUNKS": ", ".join(str(span.chunks) for span in sources),
        "SOURCE_PITCHES": ", ".join(str(span.tensor.chunks) for span in sources),
        "GATED": int(layer.gate is not None),
        "DEPTH_GROUP": _depth_group(layer),
        "HEIGHT": layer.target.height,
        "WIDTH": layer.target.width,
        "DEPTHWISE": int(step.then is not None),
        "STORE_BOTH": int(step.stores_both),
    }


def _depthwise_macros(layer: Depthwise) -> Macros:
    macros: Macros = _window_macros(layer.window, "DW_") | {
        "HEIGHT": layer.source.height,
        "WIDTH": layer.source.width,
        "DW_KIND": layer.kind.upper(),
    }
    if layer.float_sums:
        macros["FLOAT_SUMS"] = 1
    return macros


def _tile_macros(tile: Tile) -> Macros:
    macros: Macros = {
        "WARPS_DOWN": tile.warps_down,
        "WARPS_ACROSS": tile.warps_across,
        "WARP_ROWS": tile.warp_rows,
        "WARP_CHUNKS": tile.warp_chunks,
        "SLICE": tile.slice,
        "STAGES": tile.stages,
        "AHEAD": tile.ahead,
        "SHARED_BYTES": tile.shared_bytes,
        "RESIDENT_BLOCKS": tile.resident,
        "PERSISTENT": int(tile.persistent),
        "WARPGROUPS": int(tile.warpgroups),
    }
    if tile.warpgroups:  # the instruction names every register, which no C++ loop can spell
        count = 4 * tile.warp_chunks
        registers = ", ".join(f"%{index}" for index in range(count))
        macros["WGMMA"] = (
            f'"wgmma.mma_async.sync.aligned.m64n{2 * count}k16.f32.f16.f16 '
            f'{{{registers}}}, %{count}, %{count + 1}, 1, 1, 1, 0, 0;"'
        )
        macros["WGMMA_SUMS"] = ", ".join(f'"+f"(sums[{i // 4}][{i % 4}])' for i in range(count))
    if patch := tile.patch:
        macros |= {
            "TILE_HEIGHT": patch.tile_height,
            "TILE_WIDTH": patch.tile_width,
            "STRIP": patch.strip,
            "PATCH_HEIGHT": patch.height,
            "PATCH_WIDTH": patch.width,
        }
    return macros

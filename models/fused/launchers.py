"""A step's kernels, each compiled for its shapes, and its weights in the order they read them."""

from dataclasses import dataclass
from functools import cache
from pathlib import Path

import numpy as np

from ssdserve.gpu.kernels import Program, Stream
from ssdserve.models.fused.layers import Layer
from ssdserve.models.fused.plan import Step
from ssdserve.models.fused.tiles import Shape, Tile, ceil_div

_DEPTHWISE_THREADS = 128
_DEPTHWISE_STRIP = 2


@dataclass(frozen=True)
class Operands:
    """Device addresses; 0 for what a step lacks."""

    input: int
    weights: int
    biases: int
    residual: int
    output: int
    filters: int
    filtered: int


def launch(step: Step, tile: Tile | None, at: Operands, images: int, stream: Stream) -> None:
    """`tile` is None for a step that is only a depthwise layer."""
    program = program_for(step, tile)
    if tile:
        program.launch(
            "conv",
            tile.blocks(Shape.of(step), images),
            tile.threads,
            *(at.input, at.weights, at.biases, at.residual, at.output, at.filters, at.filtered),
            np.int32(images),
            stream=stream,
            shared_bytes=tile.shared_bytes,
        )
    else:
        (target,) = step.writes
        threads = ceil_div(target.height, _DEPTHWISE_STRIP) * target.width * target.chunks
        grid = ceil_div(threads, _DEPTHWISE_THREADS), images
        program.launch(
            "depthwise", grid, _DEPTHWISE_THREADS, at.input, at.filters, at.filtered, stream=stream
        )


def program_for(step: Step, tile: Tile | None) -> Program:
    constants = _depthwise_constants(step.depthwise) if step.depthwise else {}
    if tile is None:
        constants |= {"THREADS": _DEPTHWISE_THREADS, "STRIP": _DEPTHWISE_STRIP}
        return _program("depthwise.cu", tuple(constants.items()))
    constants |= _conv_constants(step) | _tile_constants(tile)
    return _program("conv.cu", tuple(constants.items()))


def conv_weights(layer: Layer) -> np.ndarray:
    """float16 [taps, source chunks, target channels, 8]: what ldmatrix reads lies in one run."""
    outputs, inputs = layer.weights.shape[:2]
    padded = np.pad(_to_half(layer.weights), ((0, -outputs % 8), (0, -inputs % 8), (0, 0), (0, 0)))
    chunked = padded.reshape(len(padded), layer.source.chunks, 8, -1)
    return np.ascontiguousarray(chunked.transpose(3, 1, 0, 2))


def conv_biases(layer: Layer) -> np.ndarray:
    return np.pad(layer.bias.astype(np.float32), (0, -len(layer.bias) % 8))


def depthwise_filters(layer: Layer) -> np.ndarray:
    """float16 [10, channels]: nine taps, then the bias."""
    rows = np.vstack([layer.weights.reshape(-1, 9).T, layer.bias])
    return np.ascontiguousarray(np.pad(_to_half(rows), ((0, 0), (0, -len(layer.bias) % 8))))


def _to_half(values: np.ndarray) -> np.ndarray:
    with np.errstate(over="ignore"):  # the check at load reports an overflow
        return values.astype(np.float16)


@cache
def _program(file: str, constants: tuple[tuple[str, int | str], ...]) -> Program:
    """Layers of one shape share a kernel."""
    return Program(Path(__file__).with_name(file), constants=dict(constants))


def _conv_constants(step: Step) -> dict[str, int | str]:
    assert step.conv
    layer, source, target, head = step.conv, step.conv.source, step.conv.target, step.head
    return {
        "IN_HEIGHT": source.height,
        "IN_WIDTH": source.width,
        "IN_CHUNKS": source.chunks,
        "HEIGHT": target.height,
        "WIDTH": target.width,
        "CHUNKS": target.chunks,
        "KERNEL_HEIGHT": layer.weights.shape[2],
        "KERNEL_WIDTH": layer.weights.shape[3],
        "STRIDE_Y": layer.strides[0],
        "STRIDE_X": layer.strides[1],
        "PAD_TOP": layer.pads[0],
        "PAD_LEFT": layer.pads[1],
        "LOW": f"{layer.clamp[0]:e}f",
        "HIGH": f"{layer.clamp[1]:e}f",
        "RESIDUAL": int(layer.residual is not None),
        "DEPTHWISE": int(step.depthwise is not None),
        "STORE": int(step.stores_conv),
        "RUN": head.run if head else target.chunks,
        "RUN_PITCH": head.row_chunks if head else target.chunks,
        "IMAGE_PITCH": head.image_chunks if head else target.height * target.width * target.chunks,
    }


def _depthwise_constants(layer: Layer) -> dict[str, int | str]:
    return {
        "HEIGHT": layer.source.height,
        "WIDTH": layer.source.width,
        "CHUNKS": layer.source.chunks,
        "DW_HEIGHT": layer.target.height,
        "DW_WIDTH": layer.target.width,
        "DW_STRIDE": layer.strides[0],
        "DW_PAD_TOP": layer.pads[0],
        "DW_PAD_LEFT": layer.pads[1],
        "DW_LOW": f"{layer.clamp[0]:e}f",
        "DW_HIGH": f"{layer.clamp[1]:e}f",
    }


def _tile_constants(tile: Tile) -> dict[str, int | str]:
    constants: dict[str, int | str] = {
        "WARPS_DOWN": tile.warps_down,
        "WARPS_ACROSS": tile.warps_across,
        "WARP_ROWS": tile.warp_rows,
        "WARP_CHUNKS": tile.warp_chunks,
        "SLICE": tile.slice,
        "STAGES": tile.stages,
        "SHARED_BYTES": tile.shared_bytes,
        "RESIDENT_BLOCKS": tile.resident,
    }
    if patch := tile.patch:
        constants |= {
            "TILE_HEIGHT": patch.tile_height,
            "TILE_WIDTH": patch.tile_width,
            "STRIP": patch.strip,
            "PATCH_HEIGHT": patch.height,
            "PATCH_WIDTH": patch.width,
        }
    return constants

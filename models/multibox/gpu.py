"""Multibox detection for a batch on the GPU, in two launches. `cpu.py` is its reference."""

import math
import struct
from pathlib import Path

import cupy
import numpy as np

from ssdserve.errors import SetupError
from ssdserve.gpu.kernels import DeviceArray, Program, Stream
from ssdserve.gpu.structs import CStruct
from ssdserve.model_spec import HeadSpec
from ssdserve.models.descriptors import DETECTION, RULE, Nms

MAX_DETECTIONS = 1024  # an input's kept boxes live in one block's shared memory
NMS_CONSTANTS = {f"NMS_{mode.name}": mode.value for mode in Nms}

_ACTIVATIONS = ("none", "sigmoid", "softmax")
_CODINGS = ("centre_size", "linear", "corners")
_SCAN_THREADS = 256
_SCAN_ROWS = 8
_NMS_THREADS = 1024

# A model's HeadSpec and the addresses of its scratch memory; passed to the kernels by value.
_HEAD = CStruct(
    "Head",
    anchors="u8",
    best_keys="u8",  # Key [inputs, anchors]
    normalisers="u8",  # float2 [inputs, anchors]
    seen="u8",  # int [inputs, columns]
    anchor_count="i4",
    columns="i4",
    column_bits="i4",  # a key's index is anchor << column_bits | column
    activation="i4",
    coding="i4",
    y_first="i4",
    variances="4f4",
    max_log_size="f4",
    clip_before_nms="i4",
    keep_equal_score="i4",
    suppress_equal_iou="i4",
    max_per_class="i4",
)
# One run's addresses. Strides are in elements, from one input and from one anchor to the next.
_RUN = CStruct(
    "Run",
    scores="u8",
    score_strides="2i8",
    boxes="u8",
    box_strides="2i8",
    box_bytes="i8",
    rules="u8",
    thresholds="u8",
    detections="u8",
    counts="u8",
    stride="i8",
)
_pack_run = struct.Struct(f"{_RUN.size // 8}q").pack  # a tenth of NumPy's time
_CONSTANTS = {
    **NMS_CONSTANTS,
    **{f"ACTIVATION_{name.upper()}": index for index, name in enumerate(_ACTIVATIONS)},
    **{f"CODING_{name.upper()}": index for index, name in enumerate(_CODINGS)},
    "SCAN_THREADS": _SCAN_THREADS,
    "SCAN_ROWS": _SCAN_ROWS,
    "NMS_THREADS": _NMS_THREADS,
    "MAX_KEPT": MAX_DETECTIONS,
}
_SCAN = Program(Path(__file__).with_name("scan.cu"), [_HEAD, _RUN, RULE], _CONSTANTS)
_NMS = Program(Path(__file__).with_name("nms.cu"), [_HEAD, _RUN, RULE, DETECTION], _CONSTANTS)
_KERNELS = {2: ("scan_float16", "nms_float16"), 4: ("scan_float32", "nms_float32")}  # by item size


class Multibox:
    """One model's detector. It owns its scratch memory, so its runs go on one stream at a time."""

    def __init__(self, head: HeadSpec, anchors: np.ndarray, columns: int, max_batch: int) -> None:
        column_bits = (columns - 1).bit_length()
        if column_bits > 16 or len(anchors) << column_bits >= 1 << 32:
            raise SetupError(f"{len(anchors):,} anchors × {columns:,} classes is too large a head")
        self._max_batch = max_batch
        self._scan_blocks = -(-len(anchors) // (_SCAN_THREADS // 32 * _SCAN_ROWS))
        self._memory = (
            cupy.asarray(np.ascontiguousarray(anchors, np.float32)),
            cupy.empty((max_batch, len(anchors)), np.uint64),
            cupy.empty((max_batch, len(anchors), 2), np.float32),
            cupy.empty((max_batch, columns), np.int32),
        )
        cupy.cuda.get_current_stream().synchronize()  # runs may use any other stream
        self._head = _HEAD.pack(
            *(array.data.ptr for array in self._memory),
            len(anchors),
            columns,
            column_bits,
            _ACTIVATIONS.index(head.activation),
            _CODINGS.index(head.coding),
            head.order == "yx",
            head.variances,
            math.inf if head.max_log_size is None else head.max_log_size,
            head.clip_before_nms,
            head.keep_equal_score,
            head.suppress_equal_iou,
            head.max_per_class,
        )

    def run(
        self,
        boxes: DeviceArray,
        scores: DeviceArray,
        count: int,
        rules: int,
        thresholds: int,
        detections: int,
        counts: int,
        stride: int,
        stream: Stream,
    ) -> None:
        """Enqueue detection in the first `count` inputs of heads [N, A, 4] and [N, A, C].

        The addresses are of RULE[count], float32[count, C], DETECTION[count, stride] and
        int32[count]. No rule's `max_detections` may exceed `stride`.
        """
        if not 0 < count <= self._max_batch:
            raise ValueError(f"takes 1 to {self._max_batch} inputs, not {count}")
        if stride > MAX_DETECTIONS:
            raise ValueError(f"keeps at most {MAX_DETECTIONS} boxes an input, not {stride}")
        scan, nms = _KERNELS[scores.itemsize]
        addresses = rules, thresholds, detections, counts
        run = (
            self._head,
            _pack_run(*_rows(scores), *_rows(boxes), boxes.itemsize, *addresses, stride),
        )
        _SCAN.launch(scan, (self._scan_blocks, count), _SCAN_THREADS, *run, stream=stream)
        _NMS.launch(nms, count, _NMS_THREADS, *run, stream=stream)


def _rows(head: DeviceArray) -> tuple[int, int, int]:
    """Its address, and the elements from one input to the next and one anchor to the next."""
    by_input, by_anchor, _ = head.strides
    return head.data.ptr, by_input // head.itemsize, by_anchor // head.itemsize

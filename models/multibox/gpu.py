"""Multibox detection for a batch on the GPU, in two launches. `cpu.py` is its reference."""

import math
import struct
from functools import cache
from pathlib import Path
from typing import get_args

import cupy
import numpy as np
from msgspec.structs import replace

from ssdserve.errors import SetupError
from ssdserve.gpu.kernels import DeviceArray, Program, Stream
from ssdserve.gpu.structs import CStruct
from ssdserve.models.multibox.calibration import LEAST_SHARE, RAW_BOXES, curve_table
from ssdserve.models.multibox.descriptors import DETECTION, RULE, Nms
from ssdserve.schema.model_spec import Calibration, Coding, HeadSpec, Objectness, Transform
from ssdserve.schema.rows import row_dtype

MAX_DETECTIONS = 1024  # an input's kept boxes live in one block's shared memory
NMS_CONSTANTS = {f"NMS_{mode.name}": mode.value for mode in Nms}

_ACTIVATIONS = ("none", "sigmoid", "softmax")
_CODINGS, _OBJECTNESS, _TRANSFORMS = map(get_args, (Coding, Objectness, Transform))
_SCAN_THREADS = 256
_SCAN_ROWS = 8
_NMS_THREADS = 1024

# A model's HeadSpec and the addresses of its scratch memory; passed to the kernels by value.
_HEAD = CStruct(
    "Head",
    anchors="u8",
    cells="u8",  # float2 [anchors], for the bounded coding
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
    bins="i4",
    objectness="i4",
    keypoints="i4",
)
_CURVES = CStruct(
    "Curves",
    table="u8",
    columns="i4",
    coordinates="i4",  # of a row's keypoints
    transform="i4",
    default_score="f4",
    keep_equal_score="i4",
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
    **{f"OBJECTNESS_{name.upper()}": index for index, name in enumerate(_OBJECTNESS)},
    "SCAN_THREADS": _SCAN_THREADS,
    "SCAN_ROWS": _SCAN_ROWS,
    "NMS_THREADS": _NMS_THREADS,
    "MAX_KEPT": MAX_DETECTIONS,
}
_CALIBRATE = Program(
    Path(__file__).with_name("calibrate.cu"),
    [_CURVES, RULE, DETECTION],
    {
        **NMS_CONSTANTS,
        **{f"TRANSFORM_{name.upper()}": index for index, name in enumerate(_TRANSFORMS)},
        "MAX_KEPT": MAX_DETECTIONS,
        "RAW_BOXES": RAW_BOXES,
        "LEAST_SHARE": f"{LEAST_SHARE}f",
    },
)


@cache
def programs(score_bytes: int, extended: bool) -> tuple[Program, ...]:
    """The scan and NMS. A model compiles only the code for its own kind of heads."""
    kind: dict[str, int | str] = {
        "SCORE": {2: "__half", 4: "float"}[score_bytes],
        "EXTENDED": int(extended),
    }
    structs = [_HEAD, _RUN, RULE, DETECTION]
    paths = (Path(__file__).with_name(name) for name in ("scan.cu", "nms.cu"))
    return tuple(Program(path, structs, {**_CONSTANTS, **kind}) for path in paths)


# Made now, so that they compile beside the others at start. Few models give float32.
_USUAL_PROGRAMS = programs(2, False), programs(2, True)


class Multibox:
    """One model's detector. It owns its scratch memory, so its runs go on one stream at a time."""

    def __init__(self, head: HeadSpec, anchors: np.ndarray, columns: int, max_batch: int) -> None:
        column_bits = (columns - 1).bit_length()
        if column_bits > 16 or len(anchors) << column_bits >= 1 << 32:
            raise SetupError(f"{len(anchors):,} anchors × {columns:,} classes is too large a head")
        if head.coding == "queries":  # which is the linear coding, with the input as every anchor
            head = replace(head, coding="linear", variances=(1.0, 1.0, 1.0, 1.0))
            anchors = np.tile(np.array([0, 0, 1, 1], np.float32), (len(anchors), 1))
        self._max_batch = max_batch
        self._scan_blocks = -(-len(anchors) // (_SCAN_THREADS // 32 * _SCAN_ROWS))
        self._extended = head.box_columns > 4 or _CODINGS.index(head.coding) > _CODINGS.index(
            "corners"
        )
        self._calibrator = head.calibration and _Calibrator(head, head.calibration, max_batch)
        self._memory = (
            cupy.asarray(np.ascontiguousarray(anchors[:, :4], np.float32)),
            cupy.asarray(np.ascontiguousarray(anchors[:, -2:], np.float32)),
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
            head.bins,
            _OBJECTNESS.index(head.objectness),
            head.keypoints,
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
        """Enqueue detection in the first `count` inputs of heads [N, A, columns].

        The addresses are of RULE[count], float32[count, C], row_dtype(keypoints)[count, stride]
        and int32[count]. No rule's `max_detections` may exceed `stride`.
        """
        if not 0 < count <= self._max_batch:
            raise ValueError(f"takes 1 to {self._max_batch} inputs, not {count}")
        if stride > MAX_DETECTIONS:
            raise ValueError(f"keeps at most {MAX_DETECTIONS} boxes an input, not {stride}")
        scan, nms = programs(scores.itemsize, self._extended)
        wanted = addresses = rules, thresholds, detections, counts, int(stride)
        if self._calibrator:
            addresses = self._calibrator.before_nms(count, wanted, stream)
        run = self._head, _pack_run(*_rows(scores), *_rows(boxes), boxes.itemsize, *addresses)
        scan.launch("scan", (self._scan_blocks, count), _SCAN_THREADS, *run, stream=stream)
        nms.launch("nms", count, _NMS_THREADS, *run, stream=stream)
        if self._calibrator:
            self._calibrator.after_nms(count, addresses, wanted, stream)


_Addresses = tuple[int, int, int, int, int]  # rules, thresholds, rows and counts; then the stride


class _Calibrator:
    """Has NMS write to scratch memory under wider rules, and then calibrates what it kept."""

    def __init__(self, head: HeadSpec, calibration: Calibration, max_batch: int) -> None:
        columns, row_bytes = len(calibration.curves), row_dtype(head.keypoints).itemsize
        sizes = RULE.size, 4 * columns, MAX_DETECTIONS * row_bytes, 4
        self._scratch = [cupy.empty(max_batch * size, np.uint8) for size in sizes]
        self._table = cupy.asarray(curve_table(calibration))
        self._curves = _CURVES.pack(
            self._table.data.ptr,
            columns,
            2 * head.keypoints,
            _TRANSFORMS.index(calibration.transform),
            calibration.default_score,
            head.keep_equal_score,
        )

    def before_nms(self, count: int, wanted: _Addresses, stream: Stream) -> _Addresses:
        rules, thresholds, rows, counts = (array.data.ptr for array in self._scratch)
        arguments = self._curves, *wanted[:2], rules, thresholds
        _CALIBRATE.launch("widen_rules", count, 128, *arguments, stream=stream)
        return rules, thresholds, rows, counts, max(wanted[4], RAW_BOXES)

    def after_nms(self, count: int, raw: _Addresses, wanted: _Addresses, stream: Stream) -> None:
        arguments = self._curves, *wanted[:2], *raw[2:], *wanted[2:]
        _CALIBRATE.launch("calibrate", count, -(-raw[4] // 32) * 32, *arguments, stream=stream)


def _rows(head: DeviceArray) -> tuple[int, int, int]:
    """Its address, and the elements from one input to the next and one anchor to the next."""
    by_input, by_anchor, _ = head.strides
    return head.data.ptr, by_input // head.itemsize, by_anchor // head.itemsize

"""Makes images ready for a worker: JPEGs by their headers, and pixels as they are."""

from array import array
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from xxhash import xxh3_64_intdigest

from ssdserve.errors import DetectError, ErrorCode
from ssdserve.inputs import RawPixels
from ssdserve.limits import check_bytes, check_pixels, check_sides
from ssdserve.native.library import Library
from ssdserve.native.spans import SPAN, address_of, spans_of
from ssdserve.preprocess.descriptors import Layout
from ssdserve.preprocess.jpeg.header import (
    HEADER,
    RECORD_BYTES,
    RECORDS,
    Kind,
    check_limits,
    read_headers,
)
from ssdserve.server.frontend.call import DevicePixels, Images
from ssdserve.server.frontend.planner import Planner
from ssdserve.server.ipc.items import ENCODED, ITEM, Items, Plan, ViewPlan, WorkClass
from ssdserve.server.settings import PipelineSettings

HUGE_PIXELS = 16_000_000
_HALF_BYTES_A_PIXEL = {"rgb": 6, "bgr": 6, "grey": 2, "nv12": 3}
_DIGESTED_BYTES = 4096  # at each end of a file
_HEADER_INTS = HEADER.size // 4
_describe_files = Library(
    Path(__file__).with_suffix(".c"),
    [SPAN, HEADER, ITEM],
    {
        **{f"CLASS_{each.name}": each.value for each in WorkClass},
        **{f"KIND_{kind.name}": kind.value for kind in RECORDS},
        **{f"{kind.name}_BYTES": record.size for kind, record in RECORDS.items()},
        "RECORD_BYTES": RECORD_BYTES,
        "ENCODED": ENCODED,
        "HUGE_PIXELS": HUGE_PIXELS,
        "LARGE_PROGRESSIVE_BYTES": 400_000,
    },
).function("describe_files", "ppppiip", brief=True)

Rest = dict[int, DetectError | None]  # by index; None for a file that has to go through Pillow


class Intake:
    def __init__(self, settings: PipelineSettings) -> None:
        self._limits = settings.limits
        self.caching = settings.cache.size_bytes > 0

    def items(
        self, images: Images, planner: Planner, plans: Sequence[Plan], cached: bool = True
    ) -> tuple[Items, Rest]:
        """The items are in the order of their work classes."""
        buffers, count, most = images.buffers(), len(plans), self._limits.max_image_bytes
        spans = spans_of(buffers)
        headers, records = read_headers(spans, self._limits)
        digests = array("Q", map(_digest, buffers)).tobytes() if cached and self.caching else None
        described = bytes(count * ITEM.size)  # nobody has seen it yet, so C may fill it
        alike = _describe_files(spans, headers, records, digests, count, most, described)
        items = Items(range(count), buffers, [], described, records)
        if not (alike and images.all_files):
            return self._sort_out(images, planner, plans, items, headers)
        numbers, step = memoryview(headers).cast("i"), _HEADER_INTS
        shapes = numbers[1::step], numbers[2::step], numbers[3::step]
        items.view_plans = list(map(planner.view_plan, plans, *shapes))
        return items, {}

    def _sort_out(
        self, images: Images, planner: Planner, plans: Sequence[Plan], items: Items, headers: bytes
    ) -> tuple[Items, Rest]:
        described, arrays = bytearray(items.described), []
        items.view_plans = [None] * len(plans)  # type: ignore[list-item]
        rest: Rest = {}
        for index, header in enumerate(HEADER.flat.iter_unpack(headers)):
            content, (kind, width, height, orientation, _) = images.contents[index], header
            try:
                if isinstance(content, DetectError):
                    raise content
                check_bytes(len(items.payloads[index]), self._limits)
                if isinstance(content, RawPixels | DevicePixels):
                    width, height, orientation = content.width, content.height, 1
                    at = index * ITEM.size
                    described[at : at + ITEM.size] = self._describe_pixels(content)
                    arrays += [content.array] if isinstance(content, DevicePixels) else []
                elif kind not in (Kind.SEQUENTIAL, Kind.PROGRESSIVE):
                    check_limits(kind, width, height, self._limits)
                    rest[index] = None
                    continue
                items.view_plans[index] = planner.view_plan(
                    plans[index], width, height, orientation
                )
            except DetectError as error:
                rest[index] = error
        items.described, items.held = bytes(described), (items.held, arrays)
        order = np.frombuffer(described, ITEM.dtype)["work_class"].argsort(kind="stable").tolist()
        return items.at([index for index in order if index not in rest]), rest

    def _describe_pixels(self, pixels: RawPixels | DevicePixels) -> bytes:
        width, height = pixels.width, pixels.height
        if isinstance(pixels, DevicePixels):
            check_pixels(width, height, self._limits)
            check_sides(width, height)
            return _pixels(pixels.address, 0, Layout.RGB, width, height, pixels.pitch)
        self._check_raw(pixels)
        layout = Layout[pixels.format.upper()]
        pitch = width * (3 if layout in (Layout.RGB, Layout.BGR) else 1)
        return _pixels(address_of(pixels.data), len(pixels.data), layout, width, height, pitch)

    def _check_raw(self, raw: RawPixels) -> None:
        shape = f"{raw.width} x {raw.height} {raw.format}"
        if raw.format not in _HALF_BYTES_A_PIXEL:
            cause = f"raw pixels need a format: {', '.join(_HALF_BYTES_A_PIXEL)}"
        elif (pixels := raw.width * raw.height) > self._limits.max_pixels:
            raise DetectError(
                ErrorCode.TOO_LARGE,
                f"the image has {pixels:,} pixels; the limit is {self._limits.max_pixels:,}",
            )
        elif pixels == 0:
            cause = f"{shape} has no pixels"
        elif raw.format == "nv12" and (raw.width % 2 or raw.height % 2):
            cause = f"{shape} needs an even width and height"
        elif len(raw.data) != (expected := pixels * _HALF_BYTES_A_PIXEL[raw.format] // 2):
            cause = f"{shape} takes {expected:,} bytes with no row padding, not {len(raw.data):,}"
        else:
            check_sides(raw.width, raw.height)
            return
        raise DetectError(ErrorCode.INVALID_ARGUMENT, cause)


def rgb_item(index: int, pixels: np.ndarray, view_plan: ViewPlan) -> Items:
    (height, width, _), data = pixels.shape, pixels.reshape(-1).data
    described = _pixels(address_of(data), len(data), Layout.RGB, width, height, 3 * width)
    return Items([index], [data], [view_plan], described)


def _pixels(source: int, size: int, layout: Layout, width: int, height: int, pitch: int) -> bytes:
    work_class = WorkClass.HUGE if width * height > HUGE_PIXELS else WorkClass.USUAL
    shape = layout, width, height, pitch, work_class
    return ITEM.flat.pack(source, size, 0, 0, 0, 0, *shape, 0, 0, 0)


def _digest(file: bytes | memoryview) -> int:
    """Only a guess at which cached file this is: the worker compares all their bytes."""
    head = xxh3_64_intdigest(file[:_DIGESTED_BYTES], len(file))
    return xxh3_64_intdigest(file[-_DIGESTED_BYTES:], head) or 1

"""Makes images ready for a worker: JPEGs by their headers, and pixels as they are."""

from collections.abc import Sequence
from typing import Any

from xxhash import xxh3_64_intdigest

from ssdserve.errors import DetectError, ErrorCode
from ssdserve.inputs import RawPixels
from ssdserve.limits import check_bytes, check_pixels, check_sides
from ssdserve.preprocess.descriptors import Layout
from ssdserve.preprocess.jpeg.header import RECORD_BYTES, RECORDS, Kind, check_limits, read_headers
from ssdserve.server.frontend.call import Content, Images
from ssdserve.server.frontend.planner import Planner
from ssdserve.server.ipc.job import ENCODED, Item, Plan, ViewPlan, WorkClass
from ssdserve.server.settings import PipelineSettings
from ssdserve.spans import SPAN, spans_of

HUGE_PIXELS = 16_000_000
_LARGE_PROGRESSIVE_BYTES = 400_000
_HALF_BYTES_A_PIXEL = {"rgb": 6, "bgr": 6, "grey": 2, "nv12": 3}
_DIGESTED_BYTES = 4096  # at each end of a file
_RECORD_BYTES: dict[int, int] = {kind: record.size for kind, record in RECORDS.items()}
_USUAL, _HUGE, _PROGRESSIVE, _LARGE_PROGRESSIVE = map(int, WorkClass)
_SEQUENTIAL = int(Kind.SEQUENTIAL)


class Intake:
    def __init__(self, settings: PipelineSettings) -> None:
        self._limits = settings.limits
        self._caching = settings.cache.size_bytes > 0

    def items(
        self, images: Images, planner: Planner, plans: Sequence[Plan]
    ) -> list[Item | DetectError | None]:
        """None for a file that has to go through Pillow. This loop runs once an image."""
        spans = spans_of(images.buffers())
        headers, records = read_headers(spans, self._limits)
        items: list[Any] = []
        most, view_plan_of = self._limits.max_image_bytes, planner.view_plan
        for index, (content, plan, (source, size), header) in enumerate(
            zip(images.contents, plans, SPAN.flat.iter_unpack(spans), headers, strict=True)
        ):
            kind, width, height, orientation, scratch = header
            if kind not in _RECORD_BYTES or size > most or type(content) is RawPixels:
                try:
                    items.append(self._other(index, content, size, header, planner, plan))
                except DetectError as error:
                    items.append(error)
                continue
            if kind == _SEQUENTIAL:
                work_class = _HUGE if width * height > HUGE_PIXELS else _USUAL
            else:
                work_class = _LARGE_PROGRESSIVE if size > _LARGE_PROGRESSIVE_BYTES else _PROGRESSIVE
            view_plan = view_plan_of(plan, width, height, orientation)
            cost, at = size + scratch + view_plan.scratch_bytes, index * RECORD_BYTES
            record = records[at : at + _RECORD_BYTES[kind]]
            digest = _digest(content) if self._caching else 0
            items.append(
                Item(
                    index,
                    content,
                    source,
                    size,
                    ENCODED,
                    width,
                    height,
                    view_plan,
                    work_class,
                    cost,
                    record,
                    digest,
                )
            )
        return items

    def _other(
        self,
        index: int,
        content: Content,
        size: int,
        header: tuple[Any, ...],
        planner: Planner,
        plan: Plan,
    ) -> Item | None:
        if isinstance(content, DetectError):
            raise content
        check_bytes(size, self._limits)
        if isinstance(content, bytes | memoryview):
            check_limits(header[0], header[1], header[2], self._limits)
            return None
        width, height = content.width, content.height
        if isinstance(content, RawPixels):
            self._check_raw(content)
            view_plan = planner.view_plan(plan, width, height, 1)
            return pixels_item(
                index, content.data, Layout[content.format.upper()], width, height, view_plan
            )
        check_pixels(width, height, self._limits)
        check_sides(width, height)
        item = pixels_item(
            index, b"", Layout.RGB, width, height, planner.view_plan(plan, width, height, 1)
        )
        item.payload, item.source, item.pitch = content.array, content.address, content.pitch
        return item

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


def pixels_item(
    index: int,
    data: bytes | memoryview,
    layout: Layout,
    width: int,
    height: int,
    view_plan: ViewPlan,
) -> Item:
    source, size = SPAN.flat.unpack(spans_of([data]))
    work_class = _HUGE if width * height > HUGE_PIXELS else _USUAL
    cost = size + view_plan.scratch_bytes
    pitch = width * (3 if layout in (Layout.RGB, Layout.BGR) else 1)
    return Item(
        index, data, source, size, layout, width, height, view_plan, work_class, cost, pitch=pitch
    )


def _digest(file: bytes | memoryview) -> int:
    """Only a guess at which cached file this is: the worker compares all their bytes."""
    head = xxh3_64_intdigest(file[:_DIGESTED_BYTES], len(file))
    return xxh3_64_intdigest(file[-_DIGESTED_BYTES:], head) or 1

"""Makes images ready for a worker: JPEGs by their headers, and pixels as they are."""

from collections.abc import Sequence
from itertools import count
from typing import get_args

from xxhash import xxh3_64_intdigest

from ssdserve.errors import DetectError, bare, invalid
from ssdserve.inputs import PixelFormat, RawPixels
from ssdserve.limits import check_bytes, check_pixels, check_sides
from ssdserve.native.spans import spans_of
from ssdserve.preprocess.descriptors import Layout
from ssdserve.preprocess.jpeg.header import (
    HEADER,
    RECORD_BYTES,
    RECORDS,
    Kind,
    check_limits,
    read_headers,
)
from ssdserve.preprocess.network_input.sampled_rows import sampled_rows
from ssdserve.preprocess.pillow.image import HostImage
from ssdserve.server.frontend.call import Content, DevicePixels
from ssdserve.server.frontend.planner import ImagePlan
from ssdserve.server.ipc.items import Item, WorkClass
from ssdserve.server.settings import PipelineSettings

HUGE_PIXELS = 16_000_000
_LARGE_PROGRESSIVE_BYTES = 400_000
_HALF_BYTES_A_PIXEL = {"rgb": 6, "bgr": 6, "grey": 2, "nv12": 3, "rgbx": 8}
_PIXEL_BYTES = {Layout.RGB: 3, Layout.BGR: 3, Layout.RGBX: 4}  # in the first plane, if not 1
# For a smaller frame, or more views, finding the rows that are read costs more than it saves.
_SAMPLED_FROM_BYTES, _SAMPLED_VIEWS = 1 << 20, 8
_DIGESTED_BYTES = 4096  # at each end of a file
_FILES = bytes, memoryview
_RECORD_BYTES = {kind.value: record.size for kind, record in RECORDS.items()}
_SEQUENTIAL = Kind.SEQUENTIAL.value
_USUAL, _HUGE, _PROGRESSIVE, _LARGE_PROGRESSIVE = map(int, WorkClass)


class Intake:
    def __init__(self, settings: PipelineSettings) -> None:
        self.limits = settings.limits
        self._caching = settings.cache.size_bytes > 0

    def items(
        self, contents: Sequence[Content], plans: Sequence[ImagePlan]
    ) -> list[Item | DetectError | None]:
        """For each image its item, its error, or None if it is a file for Pillow."""
        files = [content if isinstance(content, _FILES) else b"" for content in contents]
        headers, records = read_headers(spans_of(files), self.limits)
        most_bytes, caching = self.limits.max_image_bytes, self._caching
        outcomes: list[Item | DetectError | None] = []
        described = zip(count(0, RECORD_BYTES), HEADER.flat.iter_unpack(headers), files, plans)
        for at, (kind, width, height, orientation, scratch_bytes), file, plan in described:
            if kind not in _RECORD_BYTES or len(file) > most_bytes:
                outcomes.append(self._other(contents[len(outcomes)], plan, kind, width, height))
                continue
            if kind == _SEQUENTIAL:
                work_class = _HUGE if width * height > HUGE_PIXELS else _USUAL
            else:
                large = len(file) > _LARGE_PROGRESSIVE_BYTES
                work_class = _LARGE_PROGRESSIVE if large else _PROGRESSIVE
            view_plan = plan.view_plans[width, height, orientation]
            record, digest = records[at : at + _RECORD_BYTES[kind]], caching and _digest(file)
            outcomes.append(
                Item(file, view_plan, work_class, width, height, record, scratch_bytes, digest)
            )
        return outcomes

    def _other(
        self, content: Content, plan: ImagePlan, kind: int, width: int, height: int
    ) -> Item | DetectError | None:
        """For all but the JPEGs that the kernels take."""
        if isinstance(content, DetectError):
            return content
        try:
            if isinstance(content, RawPixels | DevicePixels):
                return self._pixels(content, plan)
            check_bytes(len(content), self.limits)
            check_limits(kind, width, height, self.limits)
        except DetectError as error:
            return bare(error)
        return None

    def _pixels(self, pixels: RawPixels | DevicePixels, plan: ImagePlan) -> Item:
        width, height = pixels.width, pixels.height
        if isinstance(pixels, RawPixels):
            self._check_raw(pixels)
            return _pixel_item(pixels.data, Layout[pixels.format.upper()], width, height, 1, plan)
        check_pixels(width, height, self.limits)
        check_sides(width, height)
        item = _pixel_item(b"", Layout.RGB, width, height, 1, plan)
        item.source, item.pitch, item.held = pixels.address, pixels.pitch, pixels.array
        return item

    def _check_raw(self, raw: RawPixels) -> None:
        check_bytes(len(raw.data), self.limits)
        shape = f"{raw.width} x {raw.height} {raw.format}"
        if raw.format not in _HALF_BYTES_A_PIXEL:
            raise invalid(f"raw pixels need a format: {', '.join(get_args(PixelFormat))}")
        check_pixels(raw.width, raw.height, self.limits)
        if (pixels := raw.width * raw.height) == 0:
            raise invalid(f"{shape} has no pixels")
        if raw.format == "nv12" and (raw.width % 2 or raw.height % 2):
            raise invalid(f"{shape} needs an even width and height")
        if len(raw.data) != (expected := pixels * _HALF_BYTES_A_PIXEL[raw.format] // 2):
            raise invalid(
                f"{shape} takes {expected:,} bytes with no row padding, not {len(raw.data):,}"
            )
        check_sides(raw.width, raw.height)


def decoded_item(image: HostImage, plan: ImagePlan) -> Item:
    (height, width, _), data = image.pixels.shape, image.pixels.reshape(-1).data
    return _pixel_item(data, Layout.RGB, width, height, image.orientation, plan)


def _pixel_item(
    data: bytes | memoryview,
    layout: Layout,
    width: int,
    height: int,
    orientation: int,
    plan: ImagePlan,
) -> Item:
    work_class = _HUGE if width * height > HUGE_PIXELS else _USUAL
    pitch = width * _PIXEL_BYTES.get(layout, 1)
    view_plan = plan.view_plans[width, height, orientation]
    item = Item(data, view_plan, work_class, width, height, layout=layout, pitch=pitch)
    if pitch > width and len(data) >= _SAMPLED_FROM_BYTES and view_plan.count <= _SAMPLED_VIEWS:
        item.rows = sampled_rows(plan.input, view_plan.views, height, pitch)
    return item


def _digest(file: bytes | memoryview) -> int:
    """Only a guess at which cached file this is: the worker compares all their bytes."""
    head = xxh3_64_intdigest(file[:_DIGESTED_BYTES], len(file))
    return xxh3_64_intdigest(file[-_DIGESTED_BYTES:], head) or 1

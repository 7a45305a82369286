"""The one internal call, onto which every protocol translates, and its reply."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from ssdserve.errors import DetectError
from ssdserve.inputs import Image, RawPixels
from ssdserve.options import NO_OPTIONS, Options
from ssdserve.results import ResultBatch
from ssdserve.schema.rows import NOWHERE, Classes, Place
from ssdserve.server.ipc.items import RowTable
from ssdserve.server.ipc.pool_state import ServedModel


@dataclass(frozen=True, slots=True)
class DevicePixels:
    """RGB that is on the worker's card already, which only a caller in its process can have."""

    array: Any
    address: int
    width: int
    height: int
    pitch: int


# A view is a file still inside its message. An error is an image that its protocol refused.
Content = bytes | memoryview | RawPixels | DevicePixels | DetectError


@dataclass(slots=True)
class Images:
    """A call's images as columns, so that many need no object each."""

    contents: list[Any]  # of Content; a Dispatch takes them away
    ids: list[str]
    options: dict[int, Options]  # of those that have their own
    all_files: bool  # every content is bytes or a view

    @staticmethod
    def of(images: Sequence[Image[Content]]) -> "Images":
        contents = [image.content for image in images]
        options = {i: image.options for i, image in enumerate(images) if image.options is not None}
        all_files = all(isinstance(content, bytes | memoryview) for content in contents)
        return Images(contents, [image.id for image in images], options, all_files)

    def __len__(self) -> int:
        return len(self.ids)

    def buffers(self) -> list[bytes | memoryview]:
        """What each has in host memory."""
        return self.contents if self.all_files else list(map(_buffer_of, self.contents))


def _buffer_of(content: Content) -> bytes | memoryview:
    if isinstance(content, RawPixels):
        return content.data
    return content if isinstance(content, bytes | memoryview) else b""


@dataclass(slots=True)
class Call:
    images: Images | Sequence[Image[Content]]
    options: Options = NO_OPTIONS
    model: str = ""  # empty: the default
    timeout: float | None = None  # seconds from now
    id: str = ""


@dataclass(slots=True)
class Timing:
    """Seconds. Where a call rode in several batches, the longest of each stage."""

    intake: float = 0
    queue: float = 0
    decode: float = 0
    network: float = 0
    total: float = 0


@dataclass(slots=True)
class Reply:
    """As columns too, and still as the kernels' rows."""

    model: ServedModel
    ids: Sequence[str]
    answers: list[Any]  # each a DetectError, or a ViewPlan and the bytes of its rows
    timing: Timing = field(default_factory=Timing)
    failures: int = 0
    partial: set[int] = field(default_factory=set)
    zones: dict[int, list[tuple[str, ...]]] = field(default_factory=dict)  # of each row

    def results(self) -> ResultBatch:
        sizes, offsets, data, errors = [], [0], [], {}
        places: list[Place] = []
        table = RowTable(Classes(), self.model.manifest.head.keypoints, ())
        for index, answer in enumerate(self.answers):
            if type(answer) is not tuple:
                errors[index] = answer
                sizes.append((0, 0))
                offsets.append(offsets[-1])
                continue
            view_plan, rows = answer
            table = view_plan.plan.table
            sizes.append((view_plan.width, view_plan.height))
            data.append(rows)
            offsets.append(offsets[-1] + len(rows) // table.row_bytes)
            if table.regions or self.zones.get(index):
                crops = np.frombuffer(rows, table.dtype)["crop"].tolist()
                regions = [table.regions[crop] if table.regions else None for crop in crops]
                places += [NOWHERE] * (offsets[-2] - len(places))
                places += map(Place, regions, self.zones.get(index) or [()] * len(crops))
        return ResultBatch(
            self.ids,
            np.array(sizes, np.int32).reshape(-1, 2),
            np.array(offsets),
            np.frombuffer(b"".join(data), table.dtype),
            table.classes,
            [(self.model.manifest.name, self.model.version)] * len(sizes),
            errors,
            self.partial,
            places and places + [NOWHERE] * (offsets[-1] - len(places)),
        )


def drop_frames(error: BaseException) -> None:
    """An error's frames hold a call's images, often in a cycle. The collector counts objects, not
    bytes, so it would let gigabytes of failed calls pile up before it came."""
    link: BaseException | None = error
    while link is not None:
        link.__traceback__, link = None, link.__context__

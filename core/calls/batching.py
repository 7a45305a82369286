"""Cuts a caller's sources into batches, and keeps several under way in order."""

import os
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any, TypeVar

from ssdserve.calls.sources import Source, size_of, unwrap
from ssdserve.errors import DetectError, SetupError
from ssdserve.inputs import Image
from ssdserve.options import Options

Item = TypeVar("Item")
Outcome = TypeVar("Outcome")

_FIRST_IMAGES = 32


@dataclass(slots=True)
class ImageBatch:
    """Images as columns, so that many need no object each.

    A content is a file's bytes, pixels, the path of a file that is still to be read, or the
    DetectError that this image is to get.
    """

    contents: list[Any] = field(default_factory=list)
    ids: list[str] = field(default_factory=list)
    options: dict[int, Options] = field(default_factory=dict)  # of those that have their own
    all_files: bool = True  # every content is a file's bytes, or a view of them

    @staticmethod
    def of(images: Iterable[Image[Any]]) -> "ImageBatch":
        batch = ImageBatch()
        for image in images:
            batch.append(image.content, image.id, image.options)
        return batch

    def append(self, content: Any, id: str, options: Options | None) -> None:
        if options is not None:
            self.options[len(self.ids)] = options
        self.contents.append(content)
        self.ids.append(id)
        self.all_files &= isinstance(content, bytes | memoryview)

    def between(self, first: int, end: int) -> "ImageBatch":
        options = {i - first: own for i, own in self.options.items() if first <= i < end}
        return ImageBatch(self.contents[first:end], self.ids[first:end], options, self.all_files)

    def __len__(self) -> int:
        return len(self.ids)


@dataclass(frozen=True)
class Batching:
    """The batches that suit a transport."""

    most_images: int
    most_bytes: int  # unless one image alone has more
    ahead: int  # batches under way for one call
    max_image_bytes: int


# From a source, and whether it will stay as it is until it is answered, to a batch's content.
ReadSource = Callable[[Any, bool], Any]


def read_image(source: Source, index: int, read: ReadSource, lasting: bool) -> Image[Any]:
    """An image that cannot be read has its error for content."""
    inner, id, options = unwrap(source, index)
    try:
        return Image(inner if isinstance(inner, DetectError) else read(inner, lasting), id, options)
    except DetectError as error:
        return Image(error, id)


def cut(
    sources: Iterable[Source], read: ReadSource, lasting: bool, batching: Batching, ramp: bool
) -> Iterator[ImageBatch]:
    """Takes sources only as their batches are asked for. With `ramp` the first batches are
    smaller, so that the stages soon overlap."""
    batch, size = ImageBatch(), 0
    first = max(_FIRST_IMAGES, batching.most_images // 4)
    most = min(first, batching.most_images) if ramp else batching.most_images
    most_bytes, max_image_bytes = batching.most_bytes, batching.max_image_bytes
    for index, source in enumerate(sources):
        is_file = type(source) is bytes or (lasting and _is_view_of_bytes(source))
        if is_file and (added := len(source)) <= max_image_bytes:  # type: ignore[arg-type]
            image = None  # the commonest sources cost no object
        else:
            image = read_image(source, index, read, lasting)
            added = size_of(image.content)
        if size and size + added > most_bytes:
            yield batch
            batch, size = ImageBatch(), 0
        size += added
        if image is None:
            batch.contents.append(source)
            batch.ids.append(str(index))
        else:
            batch.append(image.content, image.id, image.options)
        if len(batch.ids) == most:
            yield batch
            batch, size = ImageBatch(), 0
            most = min(max(most, (index + 1) // 2), batching.most_images)
    if batch.ids:
        yield batch


def _is_view_of_bytes(source: Source) -> bool:
    return type(source) is memoryview and source.strides == (1,) and source.format == "B"


def in_order(
    items: Iterable[Item], start: Callable[[Item], Future[Outcome]], ahead: int
) -> Generator[tuple[Item, Future[Outcome]], None, None]:
    """Starts up to `ahead` items, and gives each with its future, which the caller waits for.

    Closing the generator cancels what is still under way.
    """
    started: deque[tuple[Item, Future[Outcome]]] = deque()
    process = os.getpid()

    def oldest() -> Iterator[tuple[Item, Future[Outcome]]]:
        yield started[0]
        check_process(process)
        started.popleft()

    try:
        for item in items:
            started.append((item, start(item)))
            while started and (len(started) >= ahead or started[0][1].done()):
                yield from oldest()
        while started:
            yield from oldest()
    finally:
        if os.getpid() == process:  # in a child, a lock may be held by a thread that is gone
            for _, future in started:
                future.cancel()


def check_process(process: int) -> None:
    if os.getpid() != process:
        raise SetupError("a call cannot go on after a fork; start it again in the child")

"""Takes each group of photos through `submit` on a thread, so that all the stages overlap."""

import gc
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait
from contextlib import closing, contextmanager
from functools import partial
from typing import Any, TypeVar

from ssdserve.calls.batching import in_order
from ssdserve.calls.methods import Caller
from ssdserve.errors import DetectError, invalid
from ssdserve.info import ModelInfo
from ssdserve.inputs import Image
from ssdserve.limits import MIB
from ssdserve.options import Options
from ssdserve.results import ResultBatch
from ssdserve.scripts.archive.formats.archive import Content
from ssdserve.scripts.archive.reading import PhotoGroup
from ssdserve.system.threads import DaemonThreads

T = TypeVar("T")

_MOST_BYTES = 256 * MIB  # of the groups that are under way
_LEAST_GPU_GROUP_PHOTOS = 128  # each group costs as much as dozens of photos
_CPU_GROUP_PHOTOS = 8  # so that results are still shown and saved as they come
# Holds the place of a photo that could not be read. A detector would take that photo's own error,
# if it is `unavailable`, for an outage of the server.
_UNREAD = invalid("not read")


class Query:
    """What is asked of a detector about each photo."""

    def __init__(self, detector: Caller, model: str | None, options: Mapping[str, Any]) -> None:
        self.detector = detector
        self.model_name = model
        self.options = options
        self.server = detector.list_models()
        batching = detector.batching()
        size = max(batching.most_images, _LEAST_GPU_GROUP_PHOTOS)
        on_cpu = self.server.device.lower().startswith("cpu")
        self.group_photos = _CPU_GROUP_PHOTOS if on_cpu else size
        # As many photos as `detect` would keep under way, and a group more that is being read.
        self.groups_ahead = -(-batching.ahead * batching.most_images // size) + 1
        self.bytes_ahead = min(_MOST_BYTES, self.server.limits.max_queued_bytes)

    def model(self) -> ModelInfo:
        return self.server.model(self.model_name)

    def results(
        self, ids: list[str], contents: Sequence[Content], own: Sequence[Options] = ()
    ) -> ResultBatch:
        """Waits for them. `own` is options for each photo. A detector's passing failure, such as a
        lack of memory, gets a second try."""
        if not ids:
            return ResultBatch.failed([], [])
        unread = {n: each for n, each in enumerate(contents) if isinstance(each, DetectError)}
        images: list[Any] = [_UNREAD if n in unread else each for n, each in enumerate(contents)]
        if own:
            images = [Image(each, "", options) for each, options in zip(images, own, strict=True)]
        for _ in range(2):
            batch = self.detector.submit(images, self.model_name, **self.options).result()
            if not any(error.retryable for error in batch.errors.values()):
                break
        batch.ids, batch.errors = ids, {**batch.errors, **unread}
        return batch


def without_passing_failures(batch: ResultBatch) -> tuple[ResultBatch, list[DetectError]]:
    """What may be recorded, and the failures that may not, each with its photo's id."""
    passing = {n: error for n, error in batch.errors.items() if error.retryable}
    if not passing:
        return batch, []
    named = [
        DetectError(each.code, f"{batch.ids[n]}: {each.message}") for n, each in passing.items()
    ]
    return batch.take([index for index in range(len(batch)) if index not in passing]), named


def each_done(
    groups: Iterable[PhotoGroup], work: Callable[[PhotoGroup], T], ahead: int, most_bytes: int
) -> Iterator[tuple[PhotoGroup, T]]:
    """In order, with up to `ahead` groups and `most_bytes` under way."""
    threads, sizes = DaemonThreads(ahead, "ssdserve-group"), dict[Future[T], int]()

    def start(group: PhotoGroup) -> Future[T]:
        for done in [each for each in sizes if each.done()]:
            del sizes[done]
        if sizes and sum(sizes.values()) + group.size > most_bytes:
            wait(sizes, return_when=FIRST_COMPLETED)
            return start(group)
        sizes[future := threads.submit(partial(work, group))] = group.size
        return future

    with closing(threads), _tuned_interpreter():
        for group, future in in_order(groups, start, ahead):
            yield group, future.result()


@contextmanager
def _tuned_interpreter() -> Iterator[None]:
    """By default, the thread that feeds the GPU would wait 5 ms for the GIL while another writes
    results, and the garbage collector would scan each group's JSON several times."""
    interval, thresholds = sys.getswitchinterval(), gc.get_threshold()
    sys.setswitchinterval(0.0001)
    gc.set_threshold(50_000)
    try:
        yield
    finally:
        sys.setswitchinterval(interval)
        gc.set_threshold(*thresholds)

"""Sends photos through a Detector or a Client, and hands their results on in groups."""

import time
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from itertools import islice
from typing import TYPE_CHECKING, Any

from ssdserve.errors import DetectError, SetupError
from ssdserve.info import ModelInfo
from ssdserve.results import Result, ResultBatch
from ssdserve.scripts.archive.reading import Photo

if TYPE_CHECKING:
    from ssdserve.client.sync import Client
    from ssdserve.server.detector import Detector

Group = tuple[list[Photo], list[Result]]

_MOST_PHOTOS = 512
_GROUP_SECONDS = 0.2  # a slow run's results are still shown and saved as they come
_NO_FILE = ""  # holds a failed photo's place: it fails in this process, and nothing is sent


@dataclass(frozen=True)
class Request:
    detector: "Client | Detector"
    model: str | None
    options: Mapping[str, Any]

    def groups(self, photos: Iterable[Photo]) -> Iterator[Group]:
        """In order. The photos carry the ids; those of the results mean nothing."""
        sent: deque[Photo] = deque()

        def contents() -> Iterator[Any]:
            for photo in photos:
                sent.append(photo)
                yield _NO_FILE if isinstance(photo[1], DetectError) else photo[1]

        answers = self.detector.detect_iter(contents(), self.model, **self.options)
        size = 1
        while True:
            began = time.monotonic()
            results: list[Result] = []
            try:
                results.extend(islice(answers, size))
            except (DetectError, SetupError):
                if results:
                    yield _paired(sent, results)
                raise
            if not results:
                return
            yield _paired(sent, results)
            quick = time.monotonic() - began < _GROUP_SECONDS
            size = min(2 * size, _MOST_PHOTOS) if quick else max(size // 2, 1)

    def try_again(self, photos: list[Photo], results: list[Result]) -> None:
        """Replaces the results whose detection failed for a passing reason."""
        places = [
            place
            for place, result in enumerate(results)
            if result.error and result.error.retryable and result.error is not photos[place][1]
        ]
        if places:
            contents: list[Any] = [photos[place][1] for place in places]
            again = self.detector.detect(contents, self.model, **self.options)
            for place, result in zip(places, again, strict=True):
                results[place] = result

    def model_info(self) -> ModelInfo:
        info = self.detector.list_models()
        served = {entry.name: entry for entry in info.models}
        if (name := self.model or info.default_model) not in served:
            raise SetupError(f"--model must name one of these: {', '.join(served)}")
        return served[name]


def _paired(sent: deque[Photo], results: list[Result]) -> Group:
    photos = [sent.popleft() for _ in results]
    for place, (id, content) in enumerate(photos):
        if isinstance(content, DetectError):
            results[place] = ResultBatch.failed([id], content)[0]
    return photos, results

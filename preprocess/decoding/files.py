"""The files of one call, and what becomes of those that cannot be decoded."""

import os
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from ssdserve.calls.sources import content_of, each_source
from ssdserve.errors import DetectError, ErrorCode, invalid
from ssdserve.inputs import Image, RawPixels
from ssdserve.limits import Limits
from ssdserve.preprocess.pillow.decode import HostImage, decode_on_host
from ssdserve.system.cpu_limit import cpu_limit

LIMITS = Limits()
CORES = cpu_limit()
_HOST_THREADS = min(CORES, 16)


class DecodeError(DetectError):
    """`files[index]` is bad. `code` says in what way."""

    def __init__(self, code: ErrorCode, message: str, index: int) -> None:
        super().__init__(code, message)
        self.index = index

    def __reduce__(self) -> tuple[Any, ...]:
        return DecodeError, (self.code, self.message, self.index)


OnError = Callable[[DecodeError], object] | None


class Files:
    def __init__(self, files: Any, allow_partial: bool, on_error: OnError) -> None:
        if on_error is not None and not callable(on_error):
            raise TypeError(f"on_error must be a function, such as a list's append: {on_error!r}")
        self._sources = list(each_source(files)[0])
        self._allow_partial, self._on_error = allow_partial, on_error
        self.errors: dict[int, DetectError] = {}
        most = LIMITS.max_image_bytes
        self.contents = [
            source if type(source) is bytes and len(source) <= most else self._read(index)
            for index, source in enumerate(self._sources)
        ]

    def __len__(self) -> int:
        return len(self._sources)

    def on_host(self, indexes: Sequence[int]) -> Iterator[tuple[int, HostImage]]:
        """Those that are good. Few are held at a time."""
        if not indexes:
            return
        with ThreadPoolExecutor(_HOST_THREADS) as threads:
            for first in range(0, len(indexes), 4 * _HOST_THREADS):
                some = indexes[first : first + 4 * _HOST_THREADS]
                for index, image in zip(some, threads.map(self._decode, some), strict=True):
                    if image is not None:
                        yield index, image

    def report(self) -> None:
        for index, cause in sorted(self.errors.items()):
            source = self._sources[index]
            name = f" ({os.fsdecode(source)!r})" if isinstance(source, str | os.PathLike) else ""
            error = DecodeError(cause.code, f"files[{index}]{name}: {cause.message}", index)
            if self._on_error is None:
                raise error
            self._on_error(error)

    def _read(self, index: int) -> bytes:
        source = self._sources[index]
        try:
            file = source.content if isinstance(source, Image) else source
            if isinstance(content := content_of(file, LIMITS.max_image_bytes), RawPixels):
                raise invalid("these are pixels already; pass a path or a file's bytes")
        except DetectError as error:
            self.errors[index] = error
            return b""
        return bytes(content)

    def _decode(self, index: int) -> HostImage | None:
        try:
            return decode_on_host(self.contents[index], LIMITS, self._allow_partial)
        except DetectError as error:
            self.errors.setdefault(index, error)
            return None

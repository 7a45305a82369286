"""Turns the sources on the command line into the names of photos and archives."""

import io
import os
import shutil
import sys
import threading
import zlib
from collections.abc import Iterator, Sequence
from itertools import islice
from pathlib import Path
from queue import SimpleQueue
from tempfile import TemporaryFile
from typing import IO

from ssdserve.errors import SetupError
from ssdserve.scripts.archive import remote
from ssdserve.scripts.data.photos import OWN_PICTURE, FolderScan, LeftOut
from ssdserve.scripts.sources.names import (
    STDIN,
    is_archive,
    is_http,
    is_photo,
    is_url,
    is_video,
    reason_to_leave_out,
)
from ssdserve.scripts.sources.urls import public_name

_CHUNK_NAMES = 1000


class Listing:
    """A thread lists ahead of the detection, so that work starts at once and the total is soon
    known. Names wait compressed, in a few bytes each."""

    def __init__(self, sources: Sequence[str], pictures: Sequence[Path] = ()) -> None:
        """Raises if there is nothing to read."""
        self.left_out = LeftOut()
        self.photos = self.archives = 0
        self.complete = False
        self._scan = FolderScan(self.left_out, pictures)
        self._makes_pictures = bool(pictures)
        self._chunks: SimpleQueue[bytes | Exception | None] = SimpleQueue()
        for source in sources:
            if is_url(source) and not is_video(source):
                remote.file_system(source)  # names a missing extra before any work is done
        listed = _copy_of_stdin() if STDIN in sources else None
        threading.Thread(target=self._list, args=(sources, listed), daemon=True).start()
        self._first = self._next_chunk()
        if not self._first:
            raise no_photo(sources, self.left_out)

    def __iter__(self) -> Iterator[str]:
        chunk = self._first
        while chunk:
            yield from chunk
            chunk = self._next_chunk()

    def _next_chunk(self) -> list[str]:
        if isinstance(chunk := self._chunks.get(), Exception):
            raise chunk
        return zlib.decompress(chunk).decode(errors="surrogatepass").split("\0") if chunk else []

    def _list(self, sources: Sequence[str], listed: IO[bytes] | None) -> None:
        try:
            names = (name for source in sources for name in self._names(source, listed))
            while chunk := list(islice(names, _CHUNK_NAMES)):
                archives = sum(map(is_archive, chunk))
                self.archives += archives
                self.photos += len(chunk) - archives
                self._chunks.put(zlib.compress("\0".join(chunk).encode(errors="surrogatepass"), 1))
            self.complete = True
            self._chunks.put(None)
        except Exception as error:
            self._chunks.put(error)

    def _names(self, source: str, listed: IO[bytes] | None) -> Iterator[str]:
        if source == STDIN and listed:
            yield from filter(self._is_input, _lines(listed))
        elif is_url(source):
            yield from self._in_bucket(source)
        # Path.is_dir raises for a name that may not be looked at, which must fail alone.
        elif os.path.isdir(source):  # noqa: PTH112
            yield from self._scan.photos(source)
        elif self._is_input(source):
            yield source

    def _is_input(self, name: str) -> bool:
        """A shell's `*.jpg` also names the pictures of the last run."""
        if own := self._makes_pictures and self._scan.is_output(name):
            self.left_out.add(OWN_PICTURE, name)
        return not own

    def _in_bucket(self, url: str) -> Iterator[str]:
        if is_http(url) or is_video(url):
            yield url
        elif "*" in url:
            yield from remote.matching(url)
        elif is_photo(url) or is_archive(url):
            yield url
        else:
            folder, name = f"{url.rstrip('/')}/", None
            for name in remote.below(folder):
                if reason := reason_to_leave_out(name):
                    self.left_out.add(reason, public_name(folder + name))
                else:
                    yield folder + name
            if name is None and not url.endswith("/"):
                yield url


def no_photo(sources: Sequence[str], left_out: LeftOut) -> SetupError:
    names = ", ".join("the list" if each == STDIN else public_name(each) for each in sources)
    return SetupError(f"there is no photo in {names}\n{left_out}".strip())


def _copy_of_stdin() -> IO[bytes]:
    """A thread that still reads standard input when Python exits would abort it."""
    copy = TemporaryFile()  # noqa: SIM115
    if sys.stdin is not None:
        shutil.copyfileobj(sys.stdin.buffer, copy)
    copy.seek(0)
    return copy


def _lines(file: IO[bytes]) -> Iterator[str]:
    if file.closed:  # `-` was given twice
        return
    with io.TextIOWrapper(file, "utf-8-sig", "surrogateescape") as lines:
        for number, line in enumerate(lines, 1):
            if "\0" in line:
                raise SetupError(
                    f"line {number} of standard input holds a NUL byte; "
                    "it must be a list in UTF-8, with a name on each line"
                )
            if name := line.strip():
                yield name

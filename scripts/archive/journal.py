"""What an unfinished job has done, in a file that only grows: `OUTPUT.partial/journal`.

Each record has a length and a checksum before it. The first says which job this is, and the rest
are entries. A record that a kill or a full disk cut short is dropped, with whatever follows it.
"""

import json
import os
import struct
import sys
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import Any, Self

import msgspec
from xxhash import xxh3_64_intdigest

from ssdserve.errors import SetupError
from ssdserve.scripts.output.batch import Batch

_HEADER = struct.Struct("<QQ")


class _Entry(msgspec.Struct):
    names: str  # as JSON, because a file's name need not be the UTF-8 that MessagePack demands
    batch: Batch


class Journal:
    """Iterating gives the batches. One run at a time holds it, and removes it if it is empty."""

    def __init__(self, folder: Path) -> None:
        folder.mkdir(exist_ok=True)
        self.path = folder / "journal"
        self._file = self.path.open("ab", buffering=0)
        if sys.platform != "win32":
            import fcntl

            try:
                fcntl.flock(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                self._file.close()
                raise SetupError(f"another run is at work on {folder}") from None
        self._end = 0  # of the last whole record that was read
        first = list(islice(self._records(), 2))
        self._has_entries = len(first) == 2
        self.job: dict[str, Any] | None = json.loads(first[0]) if self._has_entries else None

    def start(self, job: dict[str, Any]) -> None:
        self._file.truncate(0)
        self._has_entries = False
        self._append(json.dumps(job).encode())

    def resume(self) -> Iterator[tuple[Batch, list[str]]]:
        """What was added. Once that has been read, more can be."""
        yield from self._entries()
        self._file.truncate(self._end)

    def add(self, batch: Batch, finished_archives: list[str]) -> None:
        names = json.dumps([batch.ids, finished_archives])
        self._append(msgspec.msgpack.encode(_Entry(names, msgspec.structs.replace(batch, ids=[]))))
        self._has_entries = True

    def __iter__(self) -> Iterator[Batch]:
        yield from (batch for batch, _ in self._entries())
        if self._end != os.fstat(self._file.fileno()).st_size:
            raise SetupError(f"{self.path} was damaged during the run")

    def discard(self) -> None:
        self._has_entries = False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if not self._has_entries:
            with suppress(OSError):
                self.path.unlink()
                self.path.parent.rmdir()
        self._file.close()

    def _append(self, record: bytes) -> None:
        data = memoryview(_HEADER.pack(len(record), xxh3_64_intdigest(record)) + record)
        while data:
            data = data[self._file.write(data) :]

    def _entries(self) -> Iterator[tuple[Batch, list[str]]]:
        records = self._records()
        next(records)
        for record in records:
            entry = msgspec.msgpack.decode(record, type=_Entry)
            entry.batch.ids, archives = json.loads(entry.names)
            yield entry.batch, archives

    def _records(self) -> Iterator[bytes]:
        self._end = 0
        with self.path.open("rb") as file:
            size = os.fstat(file.fileno()).st_size
            while len(header := file.read(_HEADER.size)) == _HEADER.size:
                length, checksum = _HEADER.unpack(header)
                if length > size or xxh3_64_intdigest(record := file.read(length)) != checksum:
                    return
                self._end = file.tell()
                yield record

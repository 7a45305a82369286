"""What an unfinished job has done, in a file that only grows: `OUTPUT.partial/journal`.

Each record has a length and a checksum before it. The first says which job this is, and the rest
are entries. A record that a kill or a full disk cut short is dropped, with whatever follows it.
"""

import fcntl
import json
import os
import struct
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import Any, Self

import msgspec
import numpy as np
from xxhash import xxh3_64_intdigest

from ssdserve.errors import DetectError, ErrorCode, SetupError
from ssdserve.results import ResultBatch
from ssdserve.schema.rows import Classes, Place, row_dtype
from ssdserve.scripts.archive import journal_format_1
from ssdserve.scripts.archive.reading import ReadArchive

FORMAT = 2
_HEADER = struct.Struct("<QQ")

Entry = tuple[ResultBatch, ReadArchive | None]


class Journal:
    """One run at a time holds it, and removes it if it is empty."""

    def __init__(self, folder: Path) -> None:
        folder.mkdir(exist_ok=True)
        self.path = folder / "journal"
        self._file = self.path.open("ab", buffering=0)
        try:
            fcntl.flock(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            self._file.close()
            raise SetupError(f"another run is at work on {folder}") from None
        first = list(islice(self._records(), 2))
        self._has_entries = len(first) == 2
        self.job: dict[str, Any] | None = json.loads(first[0][0]) if self._has_entries else None
        if self.job and self.job["journal format"] == 1:
            self.job = journal_format_1.job_of(self.job, FORMAT)

    def start(self, job: dict[str, Any]) -> None:
        self._file.truncate(0)
        self._has_entries = False
        self._append(json.dumps(job).encode())

    def resume(self, model: tuple[str, str]) -> Iterator[Entry]:
        """What was added, as answered by this name and version. Afterwards more can be added."""
        records = self._records()
        _, end = next(records)
        for record, end in records:  # noqa: B007
            yield _entry_of(msgspec.msgpack.decode(record), model)
        self._file.truncate(end)

    def add(self, batch: ResultBatch, archive: ReadArchive | None) -> None:
        errors = [(index, error.code, error.message) for index, error in batch.errors.items()]
        entry = {
            # As JSON, because a file's name need not be the UTF-8 that MessagePack demands.
            "texts": json.dumps([batch.ids, errors, archive]),
            "sizes": batch.sizes.astype("<i4").tobytes(),
            "offsets": batch.offsets.astype("<i4").tobytes(),
            "rows": batch.rows.tobytes(),
            "keypoints": batch.keypoints.shape[1],
            "classes": batch.classes.pairs,
            "partial": list(batch.partial),
            "places": batch.places,
        }
        self._append(msgspec.msgpack.encode(entry))
        self._has_entries = True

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

    def _records(self) -> Iterator[tuple[bytes, int]]:
        """Each with where it ends."""
        with self.path.open("rb") as file:
            size = os.fstat(file.fileno()).st_size
            while len(header := file.read(_HEADER.size)) == _HEADER.size:
                length, checksum = _HEADER.unpack(header)
                if length > size or xxh3_64_intdigest(record := file.read(length)) != checksum:
                    return
                yield record, file.tell()


def _entry_of(entry: dict[str, Any], model: tuple[str, str]) -> Entry:
    if "batch" in entry:
        return journal_format_1.batch_of(entry, model), None
    ids, errors, archive = json.loads(entry["texts"])
    batch = ResultBatch(
        ids,
        np.frombuffer(entry["sizes"], "<i4").reshape(-1, 2),
        np.frombuffer(entry["offsets"], "<i4"),
        np.frombuffer(entry["rows"], row_dtype(entry["keypoints"])),
        Classes(map(tuple, entry["classes"])),
        [model] * len(ids),
        {index: DetectError(ErrorCode(code), message) for index, code, message in errors},
        set(entry["partial"]),
        [Place(region, tuple(zones)) for region, zones in entry["places"]],
    )
    return batch, archive and ReadArchive(*archive)

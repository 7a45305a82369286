"""JSON Lines: `Result.to_dict` of each photo, on a line of its own and in ASCII."""

import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import msgspec

from ssdserve.results import ResultBatch


def write(path: Path, batches: Iterable[ResultBatch], **_: object) -> None:
    with path.open("wb") as file:
        file.writelines(map(lines_of, batches))


def lines_of(batch: ResultBatch) -> bytes:
    return b"\n".join([*map(encoded, batch.to_dicts()), b""])


def encoded(value: Any) -> bytes:
    """As `json.dumps` spells it. msgspec takes a fifth of the time, but writes only UTF-8."""
    try:
        text = msgspec.json.format(msgspec.json.encode(value), indent=0)
    except UnicodeEncodeError:  # a file's name that is not text
        return json.dumps(value).encode()
    return text if text.isascii() else json.dumps(value).encode()

"""Saves pictures so that a later run knows its own, and replaces nothing else.

A picture's JPEG comment says how it was made, from what, and what its other bytes were.
"""

import os
import re
from itertools import count
from pathlib import Path
from typing import Literal

from xxhash import xxh3_64_hexdigest

Kind = Literal["drawn", "cropped", "redacted"]

_START = 20  # the start marker and the JFIF segment
_HEAD_BYTES = 128
_KIND = re.compile(rb"\xff\xfe..(drawn|cropped|redacted) by ssdserve", re.DOTALL)


def kind_of(path: str) -> str | None:
    """How we made the file, whether or not it was edited since. None if we did not."""
    try:
        with open(path, "rb", buffering=0) as file:  # noqa: PTH123
            match = _KIND.search(file.read(_HEAD_BYTES))
    except OSError:
        return None
    return match[1].decode() if match else None


def save(jpeg: bytes, kind: Kind, origin: str, wanted: Path) -> Path:
    """As `wanted`, or `NAME-2.jpg` and so on where that is anything but an unedited picture of the
    same kind and origin. `origin` is a digest of the photo and its name."""
    names = (f"{wanted.stem}{f'-{n}' if n > 1 else ''}.jpg" for n in count(1))
    wanted.parent.mkdir(parents=True, exist_ok=True)
    path = next(path for path in map(wanted.with_name, names) if _is_free(path, kind, origin))
    # A fixed name, so that the next run reuses what a killed one left.
    temporary = path.with_name(f".partial-{origin}")
    try:
        temporary.write_bytes(_signed(jpeg, kind, origin))
        temporary.replace(path)
    except BaseException:
        temporary.unlink(missing_ok=True)
        raise
    return path


def _signed(jpeg: bytes, kind: Kind, origin: str) -> bytes:
    comment = f"{kind} by ssdserve {origin} {xxh3_64_hexdigest(jpeg)}".encode()
    segment = b"\xff\xfe" + (len(comment) + 2).to_bytes(2) + comment
    return jpeg[:_START] + segment + jpeg[_START:]


def _is_free(path: Path, kind: Kind, origin: str) -> bool:
    if not os.path.lexists(path):
        return True
    if path.is_symlink() or not path.is_file() or kind_of(str(path)) != kind:
        return False
    data = path.read_bytes()
    end = _START + 2 + int.from_bytes(data[_START + 2 : _START + 4])
    return data == _signed(data[:_START] + data[end:], kind, origin)

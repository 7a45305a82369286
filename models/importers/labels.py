"""Label files as people have them, and how their rows meet a model's score columns."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from ssdserve.errors import SetupError
from ssdserve.models.manifest import ClassLabel

_BACKGROUNDS = {"background", "bg", "none of the above", "unlabeled", "unlabelled"}
_PLACEHOLDERS = {"", "n/a", "-"}
_NUMBERED = re.compile(r"(\d+)(?:\.0)?(?:\s*[:,;=]\s*|[.)]?\s+)(\S.*)")


@dataclass(frozen=True)
class LabelFile:
    origin: str  # for messages
    names: dict[int, str]  # by id, or by row from 0
    numbered: bool


def label_rows(names: Iterable[str], origin: str = "the labels") -> LabelFile:
    return LabelFile(origin, dict(enumerate(names)), numbered=False)


def read_labels(path: Path) -> LabelFile:
    try:
        return parse_labels(path.read_bytes(), str(path))
    except OSError as error:
        raise SetupError(f"cannot read the labels {path}: {error.strerror}") from error


def parse_labels(data: bytes, origin: str) -> LabelFile:
    return label_rows(
        [line.strip() for line in data.decode("utf-8-sig").strip().splitlines()], origin
    )


def fit_labels(
    labels: LabelFile, columns: int, background: bool | None
) -> tuple[ClassLabel | None, ...]:
    return tuple(None if n == "???" else ClassLabel(i, n) for i, n in labels.names.items())

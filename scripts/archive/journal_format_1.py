"""Reads the records that release 0.2.0 wrote in a journal. Later entries follow them in its file.

That release kept no stamps, so its archives are listed again. Its ids get today's spelling.
"""

import json
from contextlib import suppress
from itertools import accumulate, zip_longest
from typing import Any

import numpy as np

from ssdserve.errors import DetectError, ErrorCode
from ssdserve.results import ResultBatch
from ssdserve.schema.rows import Classes, Place, row_dtype
from ssdserve.scripts.sources.names import MEMBER, is_zip, split_member
from ssdserve.scripts.sources.urls import public_name, without_secrets


def job_of(job: dict[str, Any], format: int) -> dict[str, Any] | None:
    """None for a redaction, which must start again: its search missed small faces."""
    if "redacted" in job["folders for pictures"]:
        return None
    return job | {
        "journal format": format,
        "sources": sorted(set(map(public_name, job["sources"]))),
    }


def batch_of(entry: dict[str, Any], model: tuple[str, str]) -> ResultBatch:
    photos, found = entry["batch"], entry["batch"]["detections"]
    ids = list(map(_id_today, json.loads(entry["names"])[0]))
    points, numbers = found["keypoints"], dict[tuple[str, int], int]()
    rows = np.zeros(len(found["labels"]), row_dtype(len(points[0]) if points else 0))
    rows["box"] = np.frombuffer(found["boxes"], "<f4").reshape(-1, 4)
    rows["score"] = np.frombuffer(found["scores"], "<f4")
    pairs = zip(found["labels"], found["class_ids"], strict=True)
    rows["column"] = [numbers.setdefault(pair, len(numbers)) for pair in pairs]
    if points:
        rows["keypoints"] = points
    places = zip_longest(found["regions"], found["zones"])
    errors = photos["errors"].items()
    return ResultBatch(
        ids,
        np.array([photos["widths"], photos["heights"]], np.int32).T,
        np.array(list(accumulate(photos["counts"], initial=0))),
        rows,
        Classes(numbers),
        [model] * len(ids),
        {n: DetectError(ErrorCode(code), without_secrets(text)) for n, (code, text) in errors},
        {index for index, is_partial in enumerate(photos["partial"]) if is_partial},
        [Place(region, tuple(zones or ())) for region, zones in places],
    )


def _id_today(id: str) -> str:
    outer, member = split_member(id)
    if is_zip(outer):
        with suppress(UnicodeError):  # that release read UTF-8 without its flag as code page 437
            member = member.encode("cp437").decode()
    return public_name(outer) + (member and MEMBER + member)

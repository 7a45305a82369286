"""Prints and draws results as they come."""

import json
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from ssdserve.client.sync import Client
from ssdserve.errors import DetectError
from ssdserve.progress import with_progress
from ssdserve.results import Result
from ssdserve.scripts.output.terminal import (
    TABLE_HEADER,
    note,
    table_rows,
)

if TYPE_CHECKING:
    from ssdserve.scripts.output.drawing import Gallery


def report(
    client: Client,
    photos: list[str],
    model: str | None,
    options: dict[str, Any],
    draw: Path | None,
    as_json: bool = False,
) -> int:
    """Prints each result as it comes, and gives the number of photos that failed."""
    gallery = None
    if draw is not None:
        from ssdserve.scripts.output.drawing import Gallery  # loads Pillow and NumPy

        gallery = Gallery(draw, photos, client.list_models().limits)
    failures = 0
    results = client.detect_iter(photos, model, **options)
    # Rows that scroll up a terminal are progress enough, and would tear the bar.
    for index, result in enumerate(with_progress(results, len(photos), not sys.stdout.isatty())):
        if index == 0 and not as_json:
            click.echo(TABLE_HEADER)
        click.echo(json.dumps(result.to_dict()) if as_json else table_rows(result))
        if result.error is not None or (gallery and not _drew(gallery, result)):
            failures += 1
    return failures


def _drew(gallery: "Gallery", result: Result) -> bool:
    try:
        gallery.add(result)
    except (DetectError, OSError) as error:  # the file has changed, or its name is too long
        note(f"cannot draw {result.id}: {error}")
        return False
    return True

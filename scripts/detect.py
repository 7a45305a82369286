"""`ssdserve detect`"""

import json
import sys
from pathlib import Path
from typing import TYPE_CHECKING

import click

from ssdserve.client.sync import Client
from ssdserve.errors import DetectError
from ssdserve.options import OptionArguments
from ssdserve.results import Result
from ssdserve.scripts.option_flags import option_flags
from ssdserve.scripts.photo_files import find_photos
from ssdserve.scripts.target import Target, target_flags
from ssdserve.scripts.terminal import TABLE_HEADER, note, show_notices, table_rows, with_progress

if TYPE_CHECKING:
    from ssdserve.scripts.drawing import Gallery


@click.command()
@click.argument("names", nargs=-1, required=True, metavar="PHOTOS_OR_FOLDERS...")
@click.option("--json", "as_json", is_flag=True, help="Print JSON Lines instead of a table.")
@click.option(
    "--draw",
    type=click.Path(file_okay=False, path_type=Path),
    metavar="OUT",
    help="Save copies with the boxes drawn in this folder.",
)
@target_flags
@option_flags
def command(
    names: tuple[str, ...],
    as_json: bool,
    draw: Path | None,
    target: Target,
    options: OptionArguments,
) -> None:
    """Find objects in photos.

    Folders are searched to any depth. A bad file is reported and the rest go on; the exit status
    is then 1.
    """
    show_notices()
    photos = find_photos(names, skip=draw)
    with target.connect() as client:
        failures = report(client, photos, target.model_name, options, draw, as_json)
    if failures:
        note(f"{failures:,} of {len(photos):,} photos failed")
        sys.exit(1)


def report(
    client: Client,
    photos: list[str],
    model: str | None,
    options: OptionArguments,
    draw: Path | None,
    as_json: bool = False,
) -> int:
    """Prints each result as it comes, and gives the number of photos that failed."""
    gallery = None
    if draw is not None:
        from ssdserve.scripts.drawing import Gallery  # loads Pillow and NumPy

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

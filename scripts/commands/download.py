"""`ssdserve download`"""

import shlex
import shutil
from pathlib import Path

import click

from ssdserve.models import catalogue
from ssdserve.models.bundle.store import load_bundle, save_bundle
from ssdserve.models.catalogue.entries import SPEEDS
from ssdserve.models.catalogue.fetching import cache_folder, fetch, staged
from ssdserve.scripts.data import datasets
from ssdserve.scripts.output.terminal import note, show_notices

_DATASETS = {
    "photos": "the demo's four photos (public domain and CC0)",
    "coco": "COCO val2017 for `ssdserve evaluate`: 5,000 photos, 1.1 GB (CC BY 4.0 annotations)",
}


@click.command()
@click.argument(
    "names", nargs=-1, type=click.Choice([*catalogue.CATALOGUE, *_DATASETS]), metavar="[NAME]..."
)
@click.option("--first", type=click.IntRange(1), metavar="N", help="Only N photos of coco.")
@click.option(
    "--out",
    type=click.Path(file_okay=False, path_type=Path),
    help="Put each in a folder of its name in here, rather than in the cache.",
)
@click.option("--force", is_flag=True, help="With --out, replace a model that differs.")
def command(names: tuple[str, ...], first: int | None, out: Path | None, force: bool) -> None:
    """Fetch models and photos, or list them.

    Prints the folder of each. SSDSERVE_CACHE_DIR moves the cache.
    """
    show_notices()
    if first and "coco" not in names:
        raise click.UsageError("--first goes with coco")
    if not names:
        _list()
    for name in names:
        folder = (out or cache_folder()) / name
        if name == "coco":
            images, annotations = datasets.fetch_coco(folder, first)
            flags = ["--images", str(images), "--annotations", str(annotations)]
            note(f"Next: ssdserve evaluate {shlex.join(flags)}")
        elif name == "photos":
            for photo in (*datasets.PORTRAITS, *datasets.OBJECTS):
                with staged(folder / photo.name) as temporary:
                    shutil.copyfile(fetch(photo), temporary)
        elif out is None:
            folder = catalogue.install(name)
        else:
            save_bundle(load_bundle(catalogue.install(name)), folder, force)
        click.echo(folder)


def _list() -> None:
    row = "{} {:<29} {:<11} {:>7} {:>6}  {}".format
    click.echo(row(" ", "Models (* is in the cache)", "Accuracy", "GPU /s", "CPU ms", "Finds"))
    for name, entry in catalogue.CATALOGUE.items():
        mark = "*" if catalogue.is_installed(name) else " "
        default = "; the default" if name == catalogue.DEFAULT_MODEL else ""
        needs = f"; needs {entry.extra}" if entry.extra else ""
        about = f"{entry.summary}{default}{needs} ({entry.licence})"
        gpu_rate, cpu_ms = SPEEDS[name]
        click.echo(row(mark, name, entry.accuracy or "-", f"{gpu_rate:,}", cpu_ms, about))
    click.echo(
        "\n  mAP is COCO's, VOC is mAP at IoU 0.5, and WIDER is AP on WIDER FACE's medium set.\n"
        "  † The publisher's figure. Speeds are the network's alone: images a second on an H100,\n"
        "  and milliseconds an image on one AMD EPYC core.\n"
        "  Of these downloads, only DETR's and the two BlazeFace models' have been tried."
    )
    click.echo("\nPhotos")
    for name, summary in _DATASETS.items():
        click.echo(f"  {name:<29} {summary}")
    click.echo(f"\nThe cache is {cache_folder()}")

"""Fetches, imports and caches the models that can be asked for by name."""

import logging
from importlib.util import find_spec
from pathlib import Path

from ssdserve.errors import SetupError
from ssdserve.models.bundle.store import MANIFEST, save_bundle
from ssdserve.models.catalogue.entries import CATALOGUE, DEFAULT_MODEL
from ssdserve.models.catalogue.fetching import File, cache_folder, fetch

log = logging.getLogger(__name__)


def resolve_model(name_or_path: str | None) -> Path:
    """The folder meant by a path, a catalogue name or None, fetching and importing if need be."""
    name = name_or_path or DEFAULT_MODEL
    path = Path(name).expanduser()
    if name in CATALOGUE and not (path / MANIFEST).is_file():
        return install(name)
    if not path.exists():
        raise SetupError(
            f"{name} is neither a folder nor a model of the catalogue: {', '.join(CATALOGUE)}"
        )
    return path


def bundle_folder(name: str) -> Path:
    return cache_folder() / "models" / name


def is_installed(name: str) -> bool:
    return (bundle_folder(name) / MANIFEST).is_file()


def install(name: str) -> Path:
    if is_installed(name):
        return bundle_folder(name)
    from ssdserve.models.importers import ImportSettings, import_model  # slow to load

    entry = CATALOGUE[name]
    if entry.extra and not find_spec(entry.extra):  # said ahead of a long download
        raise SetupError(
            f"importing {name} needs {entry.extra}: pip install '.[{entry.extra}]' in ssdserve's "
            "folder. Serving it afterwards does not."
        )
    source, *_ = map(fetch, (entry.source, *entry.beside))
    labels = fetch(entry.labels) if isinstance(entry.labels, File) else entry.labels
    log.info("importing %s", name)
    graph = fetch(entry.graph) if entry.graph else None
    bundle = import_model(
        source, ImportSettings(name=name, graph=graph, labels=labels, **entry.settings)
    )
    try:
        save_bundle(bundle, bundle_folder(name))
    except SetupError:
        if not is_installed(name):  # else another process got there first
            raise
    return bundle_folder(name)

"""Fetches, imports and caches the models that can be asked for by name."""

import atexit
import logging
import os
import shutil
from pathlib import Path
from tempfile import mkdtemp

from msgspec.structs import replace

from ssdserve.errors import SetupError
from ssdserve.models.bundle.manifest import decode_manifest
from ssdserve.models.bundle.store import MANIFEST, encode_manifest, load_bundle, save_bundle
from ssdserve.models.catalogue.entries import CATALOGUE, DEFAULT_MODEL
from ssdserve.models.catalogue.fetching import File, cache_folder, fetch
from ssdserve.system.whole_file import staged

_RAISED_DEFAULTS = {"min_score": (0.3, 0.5), "max_detections": (10, 100)}  # from, to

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
        return _with_todays_defaults(bundle_folder(name))
    from ssdserve.models.importers import ImportSettings, import_model  # slow to load

    entry = CATALOGUE[name]
    source = fetch(entry.source)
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
    return _with_todays_defaults(bundle_folder(name))


def _with_todays_defaults(folder: Path) -> Path:
    """Raises the defaults of a copy that was cached in format 1, but not any that were edited."""
    try:
        manifest = decode_manifest((folder / MANIFEST).read_bytes())
    except (OSError, SetupError):
        return folder  # loading it says what is wrong
    changes = {
        name: today
        for name, (old, today) in _RAISED_DEFAULTS.items()
        if getattr(manifest.defaults, name) == old
    }
    if manifest.format_version > 1 or not changes:
        return folder
    defaults = replace(manifest.defaults, **changes)
    text = encode_manifest(replace(manifest, format_version=2, defaults=defaults))
    if not os.access(folder, os.W_OK):  # such as a cache in a container's image
        scratch = Path(mkdtemp(prefix="ssdserve-"))
        atexit.register(shutil.rmtree, scratch, ignore_errors=True)
        save_bundle(load_bundle(folder), scratch / folder.name)
        folder = scratch / folder.name
    with staged(folder / MANIFEST) as temporary:
        temporary.write_bytes(text)
    log.info("%s now defaults to %s", manifest.name, changes)
    return folder

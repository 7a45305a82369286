"""A bundle on disk: a folder of two or three files, none of which can hold code."""

import os
from pathlib import Path
from tempfile import TemporaryDirectory

import msgspec
import numpy as np

from ssdserve.errors import SetupError
from ssdserve.models.bundle import Bundle
from ssdserve.models.bundle.manifest import Manifest, decode_manifest
from ssdserve.system.whole_file import put_in_place

MANIFEST = "manifest.json"
ANCHORS = "anchors.npy"
NETWORK = "network.onnx"


def load_bundle(path: Path) -> Bundle:
    # Imported here, since it loads ONNX, which few processes need.
    from ssdserve.models.bundle.check import check_bundle, count_queries

    if not (path / MANIFEST).is_file():
        cause = f"it has no {MANIFEST}" if path.is_dir() else "it is not a folder"
        raise SetupError(f"{path} is not a model bundle: {cause}. `ssdserve import` makes one.")
    try:
        manifest = decode_manifest((path / MANIFEST).read_bytes())
        network = (path / NETWORK).read_bytes()
        if manifest.head.anchor_columns:
            anchors = _read_anchors(path / ANCHORS)
        else:
            anchors = np.zeros((count_queries(network), 0), np.float32)
        bundle = Bundle(manifest, anchors, network)
        check_bundle(bundle)
    except (OSError, SetupError) as error:
        raise SetupError(f"cannot load the bundle {path}: {error}") from error
    return bundle


def save_bundle(bundle: Bundle, path: Path, force: bool = False) -> None:
    """Writes the bundle whole or not at all. Only `force` replaces files that differ from it."""
    from ssdserve.models.bundle.check import check_bundle

    check_bundle(bundle)
    try:
        if not path.exists():
            path.parent.mkdir(parents=True, exist_ok=True)
            with TemporaryDirectory(prefix=".import-", dir=path.parent) as staging:
                _write(bundle, Path(staging) / "staged" / "bundle").rename(path)
        elif force or not _is_there(bundle, path):
            _replace(bundle, path)
    except OSError as error:
        raise SetupError(f"cannot write the bundle {path}: {error.strerror}") from error


def encode_manifest(manifest: Manifest) -> bytes:
    return msgspec.json.format(msgspec.json.encode(manifest)) + b"\n"


def _is_there(bundle: Bundle, path: Path) -> bool:
    """Whether the folder holds this very bundle. Anything else in its place is an error."""
    present = [name for name in (MANIFEST, ANCHORS, NETWORK) if os.path.lexists(path / name)]
    if not present:
        return False
    try:
        if load_bundle(path).version == bundle.version:
            return True
        obstacle = f"{path} already holds a different bundle"
    except SetupError:
        obstacle = f"{path / present[0]} is in the way"
    raise SetupError(
        f"{obstacle}. Choose another folder with --out, or replace it with --force. To keep "
        "both as versions of one model, give each a numbered folder, such as NAME/1 and NAME/2."
    )


def _replace(bundle: Bundle, path: Path) -> None:
    """File by file, since the folder may be a mount point or hold the user's other files."""
    with TemporaryDirectory(prefix=".import-", dir=path) as staging:
        staged = _write(bundle, Path(staging) / "bundle")
        # The manifest goes first and comes back last: a mix of old and new is never a bundle.
        (path / MANIFEST).unlink(missing_ok=True)
        for name in (NETWORK, ANCHORS, MANIFEST):
            if (staged / name).exists():
                put_in_place(staged / name, path / name)
            else:
                (path / name).unlink(missing_ok=True)


def _write(bundle: Bundle, folder: Path) -> Path:
    folder.mkdir(parents=True)
    (folder / NETWORK).write_bytes(bundle.network)
    if bundle.anchors.size:
        np.save(folder / ANCHORS, bundle.anchors)
    (folder / MANIFEST).write_bytes(encode_manifest(bundle.manifest))
    return folder


def _read_anchors(path: Path) -> np.ndarray:
    try:
        # Mapped, so that a header cannot claim more memory than the file has, nor hold a pickle.
        mapped = np.lib.format.open_memmap(path, mode="r")
        return np.array(mapped.astype(np.float32, casting="same_kind"), order="C")
    except (ValueError, TypeError) as error:
        raise SetupError(f"{ANCHORS} is not a NumPy array of numbers ({error})") from error

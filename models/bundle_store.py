"""A bundle on disk: a folder of three files, none of which can hold code."""

from pathlib import Path
from tempfile import TemporaryDirectory

import msgspec
import numpy as np

from ssdserve.errors import SetupError
from ssdserve.models.bundle import Bundle
from ssdserve.models.manifest import decode_manifest

MANIFEST = "manifest.json"
ANCHORS = "anchors.npy"
NETWORK = "network.onnx"


def load_bundle(path: Path) -> Bundle:
    from ssdserve.models.bundle_check import check_bundle  # loads ONNX, which few processes need

    if not (path / MANIFEST).is_file():
        cause = f"it has no {MANIFEST}" if path.is_dir() else "it is not a folder"
        raise SetupError(f"{path} is not a model bundle: {cause}. `ssdserve import` makes one.")
    try:
        manifest = decode_manifest((path / MANIFEST).read_bytes())
        bundle = Bundle(manifest, _read_anchors(path / ANCHORS), (path / NETWORK).read_bytes())
        check_bundle(bundle)
    except (OSError, SetupError) as error:
        raise SetupError(f"cannot load the bundle {path}: {error}") from error
    return bundle


def save_bundle(bundle: Bundle, path: Path) -> None:
    """Writes the bundle whole or not at all, over any bundle that is already there."""
    from ssdserve.models.bundle_check import check_bundle

    check_bundle(bundle)
    try:
        if path.exists():
            _replace(bundle, path)
        else:
            path.parent.mkdir(parents=True, exist_ok=True)
            with TemporaryDirectory(prefix=".import-", dir=path.parent) as staging:
                _write(bundle, Path(staging) / "staged" / "bundle").rename(path)
    except OSError as error:
        raise SetupError(f"cannot write the bundle {path}: {error.strerror}") from error


def _replace(bundle: Bundle, path: Path) -> None:
    """File by file, since the folder may be a mount point or hold the user's other files."""
    present = [name for name in (MANIFEST, ANCHORS, NETWORK) if (path / name).exists()]
    if present and not (
        MANIFEST in present and b"format_version" in (path / MANIFEST).read_bytes()
    ):
        raise SetupError(f"{path / present[0]} is in the way and is not part of a bundle")
    with TemporaryDirectory(prefix=".import-", dir=path) as staging:
        staged = _write(bundle, Path(staging) / "bundle")
        # The manifest goes first and comes back last: a mix of old and new is never a bundle.
        (path / MANIFEST).unlink(missing_ok=True)
        for name in (NETWORK, ANCHORS, MANIFEST):
            (staged / name).replace(path / name)


def _write(bundle: Bundle, folder: Path) -> Path:
    folder.mkdir(parents=True)
    (folder / NETWORK).write_bytes(bundle.network)
    np.save(folder / ANCHORS, bundle.anchors)
    text = msgspec.json.format(msgspec.json.encode(bundle.manifest))
    (folder / MANIFEST).write_bytes(text + b"\n")
    return folder


def _read_anchors(path: Path) -> np.ndarray:
    try:
        # Mapped, so that a header cannot claim more memory than the file has, nor hold a pickle.
        mapped = np.lib.format.open_memmap(path, mode="r")
        return np.array(mapped.astype(np.float32, casting="same_kind"), order="C")
    except (ValueError, TypeError) as error:
        raise SetupError(f"{ANCHORS} is not a NumPy array of numbers ({error})") from error

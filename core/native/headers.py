"""`python -m ssdserve.native.headers` rewrites the `.generated.h` beside each C file.

Structs and constants are defined once, in Python. A build cannot import those modules, because
their dependencies are not installed yet, so it compiles each C file with this copy of them.
"""

from importlib import import_module
from pathlib import Path

from ssdserve.native.compiler import generated_header
from ssdserve.native.library import Library

_CORE = Path(__file__).resolve().parent.parent
_FOLDERS = [_CORE.parent / name for name in ("core", "preprocess", "scripts", "server")]


def current_headers() -> dict[Path, str]:
    """What each generated header of a checkout should hold."""
    headers = {}
    for path in (path for folder in _FOLDERS for path in folder.rglob("*.c")):
        # The module of the same name loads it.
        name = ".".join(path.relative_to(_CORE.parent).with_suffix("").parts)
        import_module(f"ssdserve.{name.removeprefix('core.')}")
        headers[generated_header(path)] = Library.declared[path]
    return headers


def stored_headers() -> dict[Path, str]:
    paths = (path for folder in _FOLDERS for path in folder.rglob("*.generated.h"))
    return {path: path.read_text(encoding="utf-8") for path in paths}


if __name__ == "__main__":
    for stored in stored_headers():
        stored.unlink()
    for header, text in current_headers().items():
        header.write_text(text, encoding="utf-8")

"""Collects the light client's files: the Python of `core/`, `client/` and `proto/`."""

from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

_PACKAGE = "ssdserve_client/ssdserve"
_FOLDERS = {"core": _PACKAGE, "client": f"{_PACKAGE}/client", "proto": f"{_PACKAGE}/proto"}
_SUFFIXES = ".py", ".pyi", ".proto", ".typed"


class CollectFiles(BuildHookInterface):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        root = Path(self.root).parent
        files = {root / "LICENSE": "ssdserve_client/LICENSE"}
        for name in ("ssdserve.py", "ssdserve_client.pth"):
            files[root / "deploy/light-client" / name] = name
        for folder, target in _FOLDERS.items():
            for path in (root / folder).rglob("*"):
                place = path.relative_to(root / folder).as_posix()
                hidden = "/." in f"/{place}"  # such as a virtual environment
                if path.suffix in _SUFFIXES and place != "__main__.py" and not hidden:
                    files[path] = f"{target}/{place}"
        build_data["force_include"] |= {str(path): name for path, name in files.items()}

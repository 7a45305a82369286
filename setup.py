"""Compiles the C files beside their sources, before setuptools collects the package."""

import sys
from importlib import import_module
from importlib.util import module_from_spec, spec_from_file_location
from pathlib import Path

from setuptools import Distribution, setup
from setuptools.command.bdist_wheel import bdist_wheel

ROOT = Path(__file__).resolve().parent
FOLDERS = ("core", "preprocess", "server", "scripts")


def compile_libraries() -> None:
    """A C file is loaded, and so compiled, by the module of the same name."""
    folders = [str(ROOT / "core"), str(ROOT)]
    spec = spec_from_file_location(
        "ssdserve", ROOT / "core/__init__.py", submodule_search_locations=folders
    )
    assert spec is not None and spec.loader is not None
    sys.modules["ssdserve"] = package = module_from_spec(spec)
    spec.loader.exec_module(package)
    for path in (path for folder in FOLDERS for path in (ROOT / folder).rglob("*.c")):
        name = ".".join(path.relative_to(ROOT).with_suffix("").parts)
        import_module(f"ssdserve.{name.removeprefix('core.')}")


class Compiled(Distribution):
    def has_ext_modules(self) -> bool:
        return True


class AnyPython(bdist_wheel):
    def get_tag(self) -> tuple[str, str, str]:
        return "py3", "none", super().get_tag()[2]


compile_libraries()
setup(distclass=Compiled, cmdclass={"bdist_wheel": AnyPython})

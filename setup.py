"""The native build: each C file becomes a plain shared library, which ctypes loads."""

import runpy
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.bdist_wheel import bdist_wheel
from setuptools.command.build_ext import build_ext

FOLDERS = ("core", "preprocess", "scripts", "server")
compiler = runpy.run_path("core/native/compiler.py")


def extension(path: Path) -> Extension:
    name = ".".join(path.with_suffix("").parts).removeprefix("core.")
    return Extension(f"ssdserve.{name}", [path.as_posix()])


def source_of(path: Path) -> str:
    declarations = compiler["generated_header"](path).read_text(encoding="utf-8")
    return compiler["whole_source"](path, declarations)


class BuildLibraries(build_ext):
    """Needs neither Python's headers nor a compiler on the machine."""

    def get_ext_filename(self, fullname: str) -> str:
        *package, _ = fullname.split(".")
        # setuptools asks both with and without the package's name.
        found = next(e for e in self.extensions if f".{e.name}".endswith(f".{fullname}"))
        path = Path(found.sources[0])
        return str(Path(*package, compiler["library_name"](path, source_of(path))))

    def build_extension(self, ext: Extension) -> None:
        target = Path(self.get_ext_fullpath(ext.name))
        target.parent.mkdir(parents=True, exist_ok=True)
        compiler["compile_source"](source_of(Path(ext.sources[0])), target)


class AnyPython(bdist_wheel):
    def get_tag(self) -> tuple[str, str, str]:
        return "py3", "none", super().get_tag()[2]


setup(
    ext_modules=[extension(path) for name in FOLDERS for path in sorted(Path(name).rglob("*.c"))],
    cmdclass={"build_ext": BuildLibraries, "bdist_wheel": AnyPython},
)

"""Loads `.cu` files. CuPy compiles each with NVRTC on first use and caches it on disk."""

import re
from collections.abc import Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

from ssdserve.structs import CStruct

# CuPy objects. Importing CuPy takes a second and only the GPU worker needs it.
DeviceArray = Any
Stream = Any

NVRTC_OPTIONS = ("--std=c++17",)
_LOCAL_INCLUDE = re.compile(r'^#include "(.+)"$', re.MULTILINE)


class Program:
    """One `.cu` file, with the structs and constants that it shares with Python."""

    def __init__(
        self,
        path: Path,
        structs: Sequence[CStruct] = (),
        constants: Mapping[str, int | str] | None = None,
    ) -> None:
        self.path = path
        self.structs = structs
        self.constants = dict(constants or {})
        self._kernels: dict[str, Any] = {}
        self._shared_bytes: dict[str, int] = {}  # the most that each kernel has opted in to

    @cached_property
    def source(self) -> str:
        """The whole text. Our headers are pasted in, because CuPy's cache key ignores includes."""
        defines = [f"#define {name} {value}\n" for name, value in self.constants.items()]
        declarations = [struct.declaration() for struct in self.structs]
        return "".join([*defines, *declarations, _paste_includes(self.path, set())])

    @cached_property
    def _module(self) -> Any:
        import cupy

        return cupy.RawModule(code=self.source, options=NVRTC_OPTIONS)

    def kernel(self, name: str) -> Any:
        if name not in self._kernels:
            self._kernels[name] = self._module.get_function(name)
        return self._kernels[name]

    def launch(
        self,
        name: str,
        grid: int | tuple[int, ...],
        block: int | tuple[int, ...],
        *arguments: Any,
        stream: Stream,
        shared_bytes: int = 0,
    ) -> None:
        """A Python int is passed as 64 bits (an address or a `long long`); use NumPy scalars for
        `int` and `float` parameters."""
        kernel = self.kernel(name)
        if shared_bytes > self._shared_bytes.get(name, 0):
            # Never lowered: programs with the same source share one kernel.
            most = max(shared_bytes, kernel.max_dynamic_shared_size_bytes)
            kernel.max_dynamic_shared_size_bytes = self._shared_bytes[name] = most
        with stream:
            kernel(_dimensions(grid), _dimensions(block), arguments, shared_mem=shared_bytes)


def _dimensions(extent: int | tuple[int, ...]) -> tuple[int, ...]:
    return extent if isinstance(extent, tuple) else (extent,)


def _paste_includes(path: Path, seen: set[Path]) -> str:
    path = path.resolve()
    if path in seen:
        return ""
    seen.add(path)
    return _LOCAL_INCLUDE.sub(
        lambda match: _paste_includes(path.parent / match[1], seen),
        path.read_text(encoding="utf-8"),
    )

"""Loads `.c` files: the few loops that run once an image, and so cannot be left to Python.

`setup.py` compiles each as the package is built, and a checkout does so on first use. They need no
Python headers, so one build serves every Python, and a call releases the GIL unless it is brief.
"""

import ctypes
import hashlib
import os
import shlex
import subprocess
import sys
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from ssdserve.errors import SetupError
from ssdserve.gpu.kernels import source_of
from ssdserve.gpu.structs import CStruct
from ssdserve.system.whole_file import staged

# p: an address, as an int, bytes or a ctypes object. i: a 64-bit integer. o: a Python object.
_ARGUMENTS = {"p": ctypes.c_void_p, "i": ctypes.c_int64, "o": ctypes.py_object}
_FLAGS = "-std=c17", "-O2", "-Wall", "-shared", "-fPIC", "-s"
_PRELUDE = "#define _GNU_SOURCE\n#include <assert.h>\n"


class Library:
    """One `.c` file, with the structs and constants that it shares with Python."""

    def __init__(
        self,
        path: Path,
        structs: Sequence[CStruct] = (),
        constants: Mapping[str, int] | None = None,
    ) -> None:
        self.path = path
        names = "".join(f"typedef struct {each.name} {each.name};\n" for each in structs)
        self.source = _PRELUDE + names + source_of(path, structs, constants or {})

    def function(self, name: str, arguments: str, brief: bool = False) -> Callable[..., int]:
        """It returns a 64-bit integer. Getting the GIL back can take longer than a `brief` call."""
        prototype = ctypes.PYFUNCTYPE if brief else ctypes.CFUNCTYPE
        kinds: list[Any] = [_ARGUMENTS[letter] for letter in arguments]
        return prototype(ctypes.c_int64, *kinds)((name, self._loaded))

    @cached_property
    def _loaded(self) -> ctypes.CDLL:
        digest = hashlib.sha256(self.source.encode()).hexdigest()[:12]
        built = self.path.resolve().with_suffix(f".{digest}.so")
        if not built.exists():
            self.compile(built)
            for older in set(built.parent.glob(f"{self.path.stem}.*.so")) - {built}:
                older.unlink(missing_ok=True)
        return ctypes.CDLL(str(built))

    def compile(self, target: Path, *flags: str) -> None:
        """With zig's C compiler from PyPI, which a build has, or else with the machine's own."""
        if find_spec("ziglang") and "CC" not in os.environ:
            compiler = [sys.executable, "-m", "ziglang", "cc", "-mcpu=baseline"]
        else:
            compiler = shlex.split(os.environ.get("CC", "cc"))
        with staged(target) as temporary:
            (source := temporary.with_suffix(".c")).write_text(self.source, encoding="utf-8")
            try:
                subprocess.run([*compiler, *_FLAGS, *flags, "-o", temporary, source], check=True)
            except (OSError, subprocess.CalledProcessError) as error:
                cause = f"cannot compile {self.path}: {error}"
                raise SetupError(f"{cause}. Install ssdserve again with pip.") from error


def output(size: int) -> tuple[bytearray, Any]:
    """Zeroed bytes for a function to write, and the argument that points to them."""
    data = bytearray(size or 1)
    return data, _byref(_first_byte(data))


_byref, _first_byte = ctypes.byref, ctypes.c_char.from_buffer

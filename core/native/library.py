"""Loads `.c` files: the few loops that run once an image and are too slow in Python.

`setup.py` compiles them when the package is built, and a checkout compiles them on first use. They
need no Python headers, so one build serves every Python version.
"""

import ctypes
import subprocess
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar

from ssdserve.errors import SetupError
from ssdserve.gpu.structs import CStruct
from ssdserve.native.compiler import compile_source, library_name, whole_source
from ssdserve.system.whole_file import staged

_byref, _first_byte = ctypes.byref, ctypes.c_char.from_buffer


class _Buffer:
    @staticmethod
    def from_param(buffer: Any) -> Any:
        return _byref(_first_byte(buffer)) if len(buffer) else None


# p: an address, or bytes that are only read. b: a writable buffer, such as a bytearray or an array.
# i: a 64-bit integer. o: a Python object.
_ARGUMENTS = {"p": ctypes.c_void_p, "b": _Buffer, "i": ctypes.c_int64, "o": ctypes.py_object}
_PRELUDE = """\
// Written by `python -m ssdserve.native.headers` from the Python module of this name. Do not edit.
#define _GNU_SOURCE
#include <assert.h>
"""


class Library:
    """One `.c` file, with the structs and constants that it shares with Python."""

    declared: ClassVar[dict[Path, str]] = {}  # those structs and constants as C, for each file

    def __init__(
        self,
        path: Path,
        structs: Sequence[CStruct] = (),
        constants: Mapping[str, int] | None = None,
    ) -> None:
        self.path = path.resolve()
        lines = [f"#define {name} {value}\n" for name, value in (constants or {}).items()]
        for each in structs:
            lines += [f"typedef struct {each.name} {each.name};\n", each.declaration()]
        self.declared[self.path] = declarations = _PRELUDE + "".join(lines)
        self.source = whole_source(self.path, declarations)

    def function(self, name: str, arguments: str, brief: bool = False) -> Callable[..., int]:
        """The function returns a 64-bit integer. A call releases the GIL unless it is `brief`,
        since getting the GIL back can take longer than such a call."""
        prototype = ctypes.PYFUNCTYPE if brief else ctypes.CFUNCTYPE
        kinds: list[Any] = [_ARGUMENTS[letter] for letter in arguments]
        return prototype(ctypes.c_int64, *kinds)((name, self._loaded))

    @cached_property
    def _loaded(self) -> ctypes.CDLL:
        built = self.path.with_name(library_name(self.path, self.source))
        if not built.exists():
            self._compile(built)
            for older in set(built.parent.glob(f"{self.path.stem}.*.so")) - {built}:
                older.unlink(missing_ok=True)
        return ctypes.CDLL(str(built))

    def _compile(self, target: Path) -> None:
        with staged(target) as temporary:
            try:
                compile_source(self.source, temporary)
            except (OSError, subprocess.CalledProcessError) as error:
                cause = f"cannot compile {self.path}: {error}"
                raise SetupError(f"{cause}. Install ssdserve again with pip.") from error

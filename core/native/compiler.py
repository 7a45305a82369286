"""Compiles one C file into a shared library.

`setup.py` loads this module by its path, before any dependency is installed, so it may import only
the standard library.
"""

import hashlib
import os
import re
import shlex
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

_FLAGS = "-std=c17", "-O2", "-Wall", "-shared", "-fPIC", "-s"
_LOCAL_INCLUDE = re.compile(r'^#include "(.+)"$', re.MULTILINE)


def generated_header(path: Path) -> Path:
    """The checked-in copy of the structs and constants that a C file takes from Python."""
    return path.with_suffix(".generated.h")


def whole_source(path: Path, declarations: str) -> str:
    """The file with our own headers pasted in, so that one hash covers all that is compiled."""
    seen: set[Path] = set()

    def pasted(file: Path) -> str:
        if file in seen:
            return ""
        seen.add(file)
        text = file.read_text(encoding="utf-8")
        return _LOCAL_INCLUDE.sub(lambda match: pasted((file.parent / match[1]).resolve()), text)

    return declarations + pasted(path.resolve())


def library_name(path: Path, source: str) -> str:
    """The name holds the source's hash, so a library with outdated structs is never loaded."""
    return f"{path.stem}.{hashlib.sha256(source.encode()).hexdigest()[:12]}.so"


def compile_source(source: str, target: Path) -> None:
    """Uses zig's C compiler, which pip fetches for a build, or else the machine's own."""
    if find_spec("ziglang") and "CC" not in os.environ:
        compiler = [sys.executable, "-m", "ziglang", "cc", "-mcpu=baseline"]
    else:
        compiler = shlex.split(os.environ.get("CC", "cc"))
    (file := target.with_suffix(".c")).write_text(source, encoding="utf-8")
    try:
        subprocess.run([*compiler, *_FLAGS, "-o", target, file], check=True)
    finally:
        file.unlink()

"""Compiles the CUDA source on standard input to a cubin on standard output.

    python nvrtc.py LIBRARY OPTION...

It imports nothing of ours, so that it starts quickly.
"""

import ctypes
import sys
from pathlib import Path


class CompileError(Exception):
    """The message is the compiler's log."""


def compile_to(parts: list[str], library: str, source: bytes, options: list[str]) -> list[bytes]:
    """`parts` are NVRTC's names for its results: CUBIN, PTX or ProgramLog."""
    nvrtc, program = ctypes.CDLL(library), ctypes.c_void_p()
    # NVRTC finds the builtins that lie beside it only if they are already loaded.
    for builtins in Path(library).parent.glob("libnvrtc-builtins.so.*"):
        ctypes.CDLL(str(builtins))

    def result(part: str) -> bytes:
        size = ctypes.c_size_t()
        getattr(nvrtc, f"nvrtcGet{part}Size")(program, ctypes.byref(size))
        data = ctypes.create_string_buffer(size.value)
        getattr(nvrtc, f"nvrtcGet{part}")(program, data)
        return data.raw if part == "CUBIN" else data.value

    nvrtc.nvrtcCreateProgram(ctypes.byref(program), source, b"program.cu", 0, None, None)
    try:
        flags = (ctypes.c_char_p * len(options))(*map(str.encode, options))
        if status := nvrtc.nvrtcCompileProgram(program, len(options), flags):
            raise CompileError(result("ProgramLog").decode() or f"NVRTC error {status}")
        return [result(part) for part in parts]
    finally:
        nvrtc.nvrtcDestroyProgram(ctypes.byref(program))


if __name__ == "__main__":
    try:
        (cubin,) = compile_to(["CUBIN"], sys.argv[1], sys.stdin.buffer.read(), sys.argv[2:])
    except CompileError as error:
        sys.exit(str(error))
    sys.stdout.buffer.write(cubin)

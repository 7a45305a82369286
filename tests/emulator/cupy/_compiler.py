"""Turns CUDA source into a shared library, with g++."""

import ctypes
import hashlib
import os
import re
import subprocess
import tempfile
from functools import cache
from pathlib import Path

FOLDER = Path(__file__).resolve().parents[1]
CACHE = Path(tempfile.gettempdir()) / f"ssdserve-emulator-{os.getuid()}"
_FLAGS = ["-std=c++17", "-w", "-fPIC", "-shared", "-fno-exceptions", "-fno-strict-aliasing"]
_KERNEL_FLAGS = [
    *["-O1", "-march=native", "-ffp-contract=off", "-fno-math-errno", "-fwrapv", "-fpermissive"],
    *["-fvisibility=hidden", "-fno-gnu-unique", "-fno-threadsafe-statics"],
    # scheduler.cpp has the sanitizer's handlers, so its own library is left out.
    *["-fsanitize=alignment,shift-exponent,bounds", "-nodefaultlibs"],
]
_BRACKETED = r"\((?:[^()]|\((?:[^()]|\((?:[^()]|\([^()]*\))*\))*\))*\)"
_BOUNDS = rf"__launch_bounds__\s*({_BRACKETED})"
_KERNEL = re.compile(rf"(?:{_BOUNDS}\s*)?__global__\s+(?:void\s+|{_BOUNDS}\s*)+(\w+)\s*\(")
_ALIGNMENT = rf"(?:__attribute__|alignas)\s*{_BRACKETED}"
_DYNAMIC_SHARED = re.compile(r"extern\s+__shared__\s+([^;]+?)\b(\w+)\s*\[\s*\]([^;]*);")
_LINE_MARKER = re.compile(r'\n# \d+ ".*\n')


class CompileException(Exception):
    pass


@cache
def scheduler():
    source = FOLDER / "scheduler.cpp"
    path = _cached(
        source.read_text() + (FOLDER / "include/scheduler.h").read_text(),
        lambda output: _run(["-O2", "-Wl,-Bsymbolic", "-U_FORTIFY_SOURCE", source, "-o", output]),
    )
    library = ctypes.CDLL(path)
    library.launch.restype = ctypes.c_char_p
    return library


def load(code, options):
    twins = [path for path in sorted(FOLDER.glob("twins/*.h")) if path.stem in code]
    headers = "".join(path.read_text() for path in [*sorted(FOLDER.glob("include/*")), *twins])
    includes = "".join(f'#include "{path}"\n' for path in ["builtins.h", *twins])
    defines = [option for option in options if option.startswith("-D")]

    def build(output):
        # Messages give line numbers in this file.
        listing = CACHE / f"{hashlib.sha256(code.encode()).hexdigest()[:16]}.cu"
        listing.write_text(code)
        text = f'{includes}#line 1 "{listing}"\n{code}'
        flags = ["-E", "-nostdinc", f"-I{FOLDER / 'include'}", *defines, "-xc++", "-"]
        rewritten = _rewrite(_run(flags, text))
        libraries = ["-xnone", scheduler()._name, "-lm", "-lc", "-lgcc"]
        _run([*_KERNEL_FLAGS, "-xc++-cpp-output", "-", *libraries, "-o", output], rewritten)

    return ctypes.CDLL(_cached(f"{scheduler()._name}{headers}{defines}{code}", build))


def _rewrite(text):
    """Replaces the CUDA keywords that no macro can, and exports an entry for each kernel."""
    kernels = {
        name: before or after or "(1024)"
        for before, after, name in _KERNEL.findall(_LINE_MARKER.sub("\n", text))
    }
    text = re.sub(rf"{_BOUNDS}|\b__global__\b", "", text)
    text = _DYNAMIC_SHARED.sub(_dynamic_shared, text)
    text = re.sub(
        rf"(__shared__\s+)alignas\s*({_BRACKETED})", r"\1__attribute__((aligned\2))", text
    )
    text = re.sub(r"\b__shared__\b", "thread_local", text)
    export = 'extern "C" __attribute__((visibility("default"))) const'
    return text + "".join(
        f"{export} emulator::Kernel entry_{name} = emulator::Entry<{name}>::kernel;\n"
        f"{export} int bound_{name} = emulator::first{bounds};\n"
        for name, bounds in kernels.items()
    )


def _dynamic_shared(match):
    element, extents = (re.sub(_ALIGNMENT, "", part) for part in (match[1], match[3]))
    return f"static auto* const {match[2]} = ({element} (*){extents})emulator::dynamic_shared;"


def _cached(key, build):
    digest = hashlib.sha256((Path(__file__).read_text() + key).encode()).hexdigest()
    path = CACHE / f"{digest[:32]}.so"
    if not path.exists():
        CACHE.mkdir(mode=0o700, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=CACHE) as folder:
            build(Path(folder) / path.name)
            (Path(folder) / path.name).replace(path)
    return str(path)


def _run(flags, text=None):
    done = subprocess.run(["g++", *_FLAGS, *flags], input=text, capture_output=True, text=True)
    if done.returncode:
        raise CompileException(done.stderr[:6000])
    return done.stdout

"""Sets up `.venv` beside this file, then runs the demo or the tests. Needs only Python.

python3 run.py demo [PHOTOS...] [FLAGS]   the arguments of `ssdserve demo`
python3 run.py test [ARGUMENTS]           the arguments of pytest
"""

from __future__ import annotations

import ctypes
import hashlib
import os
import platform
import subprocess
import sys
from pathlib import Path
from typing import NoReturn

ROOT = Path(__file__).resolve().parent
VENV = ROOT / ".venv"
PROGRAMS = VENV / "bin"
PYTHON = PROGRAMS / "python"
STAMP = VENV / "ssdserve-installed"
PACKAGE_FOLDERS = ("core", "proto", "preprocess", "models", "server", "client", "video", "scripts")
OLDEST_PYTHON = (3, 11)


def main(arguments: list[str]) -> NoReturn:
    if not arguments or arguments[0] not in ("demo", "test"):
        print(__doc__)
        sys.exit(0 if arguments[:1] in (["-h"], ["--help"]) else 2)
    if sys.version_info < OLDEST_PYTHON:
        sys.exit(f"ssdserve needs Python 3.11 or later, and this is {platform.python_version()}.")
    if os.name != "posix":
        sys.exit("The server needs Linux or macOS. On Windows, run this under WSL2.")
    task, *rest = arguments
    extras = {"test"} if task == "test" else set()
    if has_suitable_gpu():
        extras.add("cuda")
    elif task == "test" and not rest:  # some tests need a card to themselves
        rest = ["--numprocesses", "auto", "--maxprocesses", "4", "--dist", "loadgroup"]
    install(extras)

    os.environ["PATH"] = f"{PROGRAMS}{os.pathsep}{os.environ.get('PATH', os.defpath)}"
    if task == "test":
        os.chdir(ROOT)
    program = ["pytest"] if task == "test" else ["ssdserve", "demo"]
    command = [str(PYTHON), "-P", "-m", *program, *rest]
    os.execv(PYTHON, command)  # so that signals go straight to it


def has_suitable_gpu() -> bool:
    """Whether there is a card, with a driver for CUDA 13."""
    if sys.platform != "linux":
        return False
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return False
    version = ctypes.c_int()
    driver.cuDriverGetVersion(ctypes.byref(version))
    return version.value >= 13000 and driver.cuInit(0) == 0


def install(extras: set[str]) -> None:
    """Does nothing if `.venv` already has these extras for these sources."""
    installed = set(STAMP.read_text().split()) if STAMP.exists() and PYTHON.exists() else set()
    if {fingerprint(), *extras} <= installed:
        return
    target = f".[{','.join(sorted(extras))}]" if extras else "."
    print(f"Installing {target} into {VENV}. The first time takes some minutes.", flush=True)
    STAMP.unlink(missing_ok=True)
    has_pip = PYTHON.exists() and any(PROGRAMS.glob("pip*"))
    if not has_pip and subprocess.call([sys.executable, "-m", "venv", str(VENV)]):
        sys.exit(f"Cannot make {VENV}. On Debian and Ubuntu: sudo apt install python3-venv")
    # Strict, so that mypy and editors can follow the mapping of folders to packages.
    pip = [str(PYTHON), "-m", "pip", "install", "--disable-pip-version-check"]
    pip += ["--editable", target, "--config-settings", "editable_mode=strict"]
    if "test" in extras:
        pip += ["--constraint", "constraints.txt"]
    if subprocess.call(pip, cwd=ROOT):
        sys.exit("Installing failed, and pip says why above. Running this again resumes.")
    STAMP.write_text("\n".join([fingerprint(), *extras]))


def fingerprint() -> str:
    """A strict editable install links each file, so it is out of date when one comes or goes."""
    files = [path for folder in PACKAGE_FOLDERS for path in (ROOT / folder).rglob("*")]
    names = sorted(str(path) for path in files if _is_source(path))
    compiled = [path.read_bytes() for path in sorted(files) if path.suffix in (".c", ".h")]
    links = sorted(path.name for path in ROOT.glob("build/__editable__*"))
    settings = [(ROOT / name).read_bytes() for name in ("pyproject.toml", "constraints.txt")]
    return hashlib.sha256(repr((names, links, settings, compiled)).encode()).hexdigest()


def _is_source(path: Path) -> bool:
    return "__pycache__" not in path.parts and path.suffix != ".so"


if __name__ == "__main__":
    try:
        main(sys.argv[1:])
    except KeyboardInterrupt:
        sys.exit(130)

"""`run.py`, the wheel, and what they declare."""

import ast
import ctypes
import json
import os
import re
import shutil
import subprocess
import sys
import tomllib
import zipfile
from importlib import metadata
from types import SimpleNamespace

import click
import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

import run as bootstrap
from ssdserve.native.headers import current_headers, stored_headers
from ssdserve.scripts.main import main
from tests.support.material import ROOT

PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
SOURCES = [
    path
    for folder in bootstrap.PACKAGE_FOLDERS
    for path in (ROOT / folder).rglob("*")
    if path.is_file() and "__pycache__" not in path.parts and path.suffix not in (".so", ".toml")
]


def test_a_wheel_built_from_dockers_context_is_whole_and_works(tmp_path, tiny_model, photo):
    pytest.importorskip("setuptools", "77")
    context, site = tmp_path / "context", tmp_path / "site"
    context.mkdir()
    for name in re.findall(r"^!(.*)", (ROOT / ".dockerignore").read_text(), re.M):
        (shutil.copytree if (ROOT / name).is_dir() else shutil.copy)(ROOT / name, context / name)
    build = "import setuptools.build_meta as b; b.build_wheel('.')"
    subprocess.run([sys.executable, "-Pc", build], cwd=context, check=True, capture_output=True)
    with zipfile.ZipFile(next(context.glob("*.whl"))) as wheel:
        wheel.extractall(site)
        packed = {name for name in wheel.namelist() if ".dist-info/" not in name}
    compiled = {name for name in packed if name.endswith(".so")}
    assert {name.split(".")[0] + ".c" for name in compiled} == {n for n in packed if n[-2:] == ".c"}
    packed -= compiled
    relative = (path.relative_to(ROOT).as_posix() for path in SOURCES)
    assert packed == {f"ssdserve/{name.removeprefix('core/')}" for name in relative}

    def python(*arguments):
        env = os.environ | {"PYTHONPATH": str(site), "CC": "false"}  # it must compile nothing
        return subprocess.check_output([sys.executable, *arguments], cwd=tmp_path, env=env)

    assert str(site) in python("-c", "import ssdserve.client as c; print(c.__file__)").decode()
    flags = ("--json", "--model", tiny_model, "--use-gpu", "no")
    assert json.loads(python("-m", "ssdserve", "detect", photo("a.jpg"), *flags))["detections"]


def test_the_generated_headers_are_current():
    assert stored_headers() == current_headers() != {}, "run python -m ssdserve.native.headers"


def test_the_build_imports_only_setuptools():
    program = """
import runpy, sys, setuptools.command.bdist_wheel, setuptools.command.build_ext

setuptools.setup, before = lambda **given: print(len(given["ext_modules"])), set(sys.modules)
runpy.run_path("setup.py")
print(*{name.partition(".")[0] for name in set(sys.modules) - before} - sys.stdlib_module_names)
"""
    said = subprocess.check_output([sys.executable, "-Pc", program], cwd=ROOT, text=True)
    assert said.split() == [str(sum(path.suffix == ".c" for path in SOURCES))]


def test_every_import_is_declared():
    lists = (PROJECT["dependencies"], *PROJECT["optional-dependencies"].values())
    declared = {canonicalize_name(Requirement(line).name) for lines in lists for line in lines}
    homes, imported = metadata.packages_distributions(), set()
    for path in (path for path in SOURCES if path.suffix == ".py"):
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, ast.Import | ast.ImportFrom):
                names = [node.module] if hasattr(node, "module") else [a.name for a in node.names]
                imported |= {name.partition(".")[0] for name in names}
    declared.add("ultralytics")  # only benchmarks use it, and under the AGPL it is in no extra
    # An extra that is not installed cannot say which modules are its own.
    undeclared = [
        name
        for name in imported - {"ssdserve", *sys.stdlib_module_names}
        if name in homes and not declared & set(map(canonicalize_name, homes[name]))
    ]
    assert "numpy" in imported
    assert undeclared == []


def test_the_pins_satisfy_the_requirements():
    lines = (ROOT / "constraints.txt").read_text().splitlines()
    pins = dict(line.split("==") for line in lines if not line.startswith("#"))
    extras = PROJECT["optional-dependencies"]
    own, *tools = map(Requirement, extras["test"])
    included = [line for name in own.extras for line in extras[name]]
    wanted = [*tools, *map(Requirement, PROJECT["dependencies"] + included)]
    assert {"cloud", "parquet"} <= own.extras  # or the README's test command would skip them
    linux = {"sys_platform": "linux", "platform_machine": "x86_64", "python_version": "3.11"}
    for requirement in wanted:
        if requirement.marker is None or requirement.marker.evaluate(linux):
            assert pins[canonicalize_name(requirement.name)] in requirement.specifier


def test_onnx_runtime_is_told_to_report_nothing():
    env = {name: value for name, value in os.environ.items() if name != "ORT_DISABLE_TELEMETRY"}
    code = "import os, ssdserve; print(os.environ['ORT_DISABLE_TELEMETRY'], end='')"
    assert subprocess.check_output([sys.executable, "-c", code], env=env) == b"1"


def test_every_command_has_help(run):
    names = re.findall(r"^  (\w+)  ", run("--help").stdout.partition("Commands:")[2], re.M)
    assert {"demo", "serve", "detect", "import", "evaluate", "bench"} <= set(names)
    for name in names:
        assert f" {name} [OPTIONS]" in run(name, "--help").stdout


def test_no_command_ignores_one_of_two_values_of_a_flag(run):
    refused = set()
    for name in main.list_commands(None):
        for flag in main.get_command(None, name).params:
            if isinstance(flag, click.Option) and not (flag.multiple or flag.is_flag):
                first, second = (["a"] * flag.nargs, ["b"] * flag.nargs)
                said = run(name, flag.opts[0], *first, flag.opts[-1], *second, status=2).stderr
                assert f"{flag.opts[0]} takes one value" in said
                refused.add((name, flag.opts[0]))
    assert {(name, "--model") for name in ("detect", "evaluate", "loadtest", "video")} <= refused
    assert "one value" in run("detect", "--model=a", "x.jpg", "--model", "b", status=2).stderr
    assert "--images is needed" in (
        run("evaluate", "--annotations", __file__, "--model", "a", "--model", "a", status=2).stderr
    )


@pytest.mark.parametrize(
    ("version", "status", "suits"), [(13000, 0, True), (12080, 0, False), (13000, 100, False)]
)
def test_the_cuda_extra_needs_a_new_driver_and_a_card(monkeypatch, version, status, suits):
    def get_version(reference):
        reference._obj.value = version

    driver = SimpleNamespace(cuDriverGetVersion=get_version, cuInit=lambda _: status)
    monkeypatch.setattr(ctypes, "CDLL", lambda _: driver)
    monkeypatch.setattr(bootstrap, "sys", SimpleNamespace(platform="linux"))
    assert bootstrap.has_suitable_gpu() is suits


@pytest.mark.skipif(os.name != "posix", reason="its stand-in for Python is a shell script")
def test_run_py_installs_only_when_something_changed(tmp_path):
    for name in ("run.py", "pyproject.toml", "constraints.txt"):
        shutil.copy(ROOT / name, tmp_path)
    python = tmp_path / ".venv/bin/python"
    python.parent.mkdir(parents=True)
    python.with_name("pip").touch()
    python.write_text('#!/bin/sh\necho "python $*"; [ ! -e broken ]')
    python.chmod(0o755)

    def calls(*arguments):
        command = [sys.executable, "run.py", *arguments]
        said = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True).stdout
        return re.findall(r"^python (?:-P )?-m (pip|.*)", said, re.M)

    assert calls("demo", "a.jpg") == ["pip", "ssdserve demo a.jpg"]
    assert calls("test", "-q") == ["pip", "pytest -q"]
    assert calls("demo") + calls("test", "-x") == ["ssdserve demo", "pytest -x"]
    (tmp_path / "core").mkdir()
    (tmp_path / "core/new.py").touch()
    (tmp_path / "broken").touch()
    assert calls("test") == calls("test") == ["pip"]

"""The wheel of client/pyproject.toml, with nothing beside it but what it declares."""

import json
import subprocess
import sys
import tomllib
import zipfile
from importlib import metadata

import pytest
from packaging.requirements import Requirement

import ssdserve
from tests.support import image_files as files
from tests.support.material import ROOT

DEPENDENCIES = tomllib.loads((ROOT / "client/pyproject.toml").read_text())["project"][
    "dependencies"
]
PROGRAM = """
import asyncio, json, sys
import ssdserve
from ssdserve import *
from ssdserve.proto import detector_pb2_grpc

async def later():
    async with AsyncClient(sys.argv[1]) as client:
        return await client.detect("a.jpg", min_score=0.1)

with Client(sys.argv[1]) as client:
    results = [*client.detect("a.jpg", min_score=0.1), *client.stream(["a.jpg"], min_score=0.1)]
print(json.dumps([result.boxes.tolist() for result in results + asyncio.run(later())]))
"""


def files_of_dependencies():
    for line in DEPENDENCIES:
        yield from (
            file for file in metadata.files(Requirement(line).name) if ".." not in file.parts
        )


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    pytest.importorskip("hatchling")
    folder = tmp_path_factory.mktemp("wheel")
    build = [sys.executable, "-Pm", "hatchling", "build", "-t", "wheel", "-d", folder]
    subprocess.run(build, cwd=ROOT / "client", check=True, capture_output=True)
    return folder / f"ssdserve_client-{ssdserve.__version__}-py3-none-any.whl"


@pytest.fixture
def site(wheel, tmp_path):
    with zipfile.ZipFile(wheel) as archive:
        archive.extractall(site := tmp_path / "site")
    return site


def python(site, *arguments):
    for file in {file.parts[0]: file for file in files_of_dependencies()}.values():
        if not (link := site / file.parts[0]).exists() and file.parts[0] != "__pycache__":
            link.symlink_to(file.dist.locate_file(file.parts[0]))
    command, env = [sys.executable, "-SPc", *arguments], {"PYTHONPATH": str(site)}
    return subprocess.run(command, cwd=site.parent, env=env, capture_output=True, text=True)


def test_it_calls_a_server(site, tiny_server):
    (site.parent / "a.jpg").write_bytes(data := files.saved(files.picture()))
    done = python(site, PROGRAM, tiny_server)
    assert done.returncode == 0, done.stderr
    with ssdserve.Client(tiny_server) as client:
        expected = client.detect(data, min_score=0.1)[0].boxes.tolist()
    assert expected and json.loads(done.stdout) == [expected] * 3
    for name in ("Detector", "detect_video"):
        assert "needs the full package" in python(site, f"from ssdserve import {name}").stderr


def test_it_is_light_and_asks_for_the_full_packages_versions(site):
    paths = [*site.rglob("*"), *(file.locate() for file in files_of_dependencies())]
    assert sum(path.stat().st_size for path in paths if path.is_file()) < 120e6
    full = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    assert set(DEPENDENCIES) <= set(full)


def test_it_has_every_module_of_core_client_and_proto_and_nothing_compiled(site):
    package = site / "ssdserve_client/ssdserve"
    packed = {path.relative_to(package).as_posix() for path in package.rglob("*")}
    sources = (path for name in ("core", "client", "proto") for path in (ROOT / name).rglob("*.py"))
    modules = {path.relative_to(ROOT).as_posix().removeprefix("core/") for path in sources}
    assert modules - packed == {"__main__.py"}
    assert [name for name in packed if name.endswith((".so", ".c", ".toml"))] == []


FINDER = """
import importlib.util, sys
class Finder:
    def find_spec(name, path=None, target=None):
        if name == "ssdserve":
            return importlib.util.spec_from_file_location(name, "elsewhere/ssdserve/__init__.py")
sys.meta_path.append(Finder)
"""


@pytest.mark.parametrize(
    ("folder", "prelude"),
    [
        ("site", ""),
        ("elsewhere", "import sys; sys.path.append('elsewhere')"),
        ("elsewhere", FINDER),
    ],
    ids=["installed", "editable by a later path", "editable by a finder"],
)
def test_it_never_hides_the_full_package(site, folder, prelude):
    (package := site.parent / folder / "ssdserve").mkdir(parents=True)
    (package / "__init__.py").touch()
    (package / "scripts.py").write_text("print('full')")
    program = f"import site; site.addsitedir({str(site)!r})\n{prelude}\nimport ssdserve.scripts"
    assert python(site, program).stdout == "full\n"

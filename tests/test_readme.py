"""The README's snippets run as printed, and the manual's links lead somewhere."""

import json
import os
import re
import shlex
import shutil
import subprocess
import sys

import pytest

from ssdserve.models.bundle.store import load_bundle
from ssdserve.scripts.local_server import local_server
from tests.support.image_files import picture
from tests.support.material import ROOT, shared

README = (ROOT / "README.md").read_text("utf-8")
SHELL = "".join(re.findall(r"```sh\n(.*?)```", README, re.S)).splitlines()


def words_of(start):
    (line,) = (line for line in SHELL if line.startswith(start))
    return shlex.split(line)


def output_of(words, folder):
    program = [sys.executable, "-m", "ssdserve"] if words[0] == "ssdserve" else words[:1]
    return subprocess.check_output([*program, *words[1:]], cwd=folder, text=True)


@pytest.fixture(scope="module")
def run(tiny_model, tmp_path_factory):
    """Runs a snippet against the README's server, which gets free ports and a tiny model."""
    folder = tmp_path_factory.mktemp("readme")
    (folder / "photos").mkdir()
    picture(320, 240).save(folder / "photos/a.jpg")
    flags = ["0" if word.isdigit() else word for word in words_of("ssdserve serve")[2:]]
    with local_server(*flags, env=os.environ | {"SSDSERVE_MODEL": str(tiny_model)}) as server:

        def run(words):
            words = [word.replace("localhost:50051", server.address) for word in words]
            return output_of(
                [w.replace("localhost:8080", server.http_address) for w in words], folder
            )

        run.folder = folder
        yield run


def test_every_shell_line_has_a_test():
    """The first two are `test_install.py`'s, and CI itself runs the second."""
    assert [" ".join(line.split()[:2]) for line in SHELL] == [
        *["python3 run.py"] * 2,
        *("ssdserve serve", "ssdserve detect", "curl -F", "ssdserve import"),
    ]


def test_detect(run):
    assert "a.jpg" in run(words_of("ssdserve detect"))
    assert len(list((run.folder / "boxes").rglob("*.jpg"))) == 1


@pytest.mark.skipif(not shutil.which("curl"), reason="needs curl")
def test_curl(run):
    (result,) = json.loads(run(words_of("curl")))["results"]
    assert result["detections"]


def test_python(run):
    (code,) = re.findall(r"```python\n(.*?)```", README, re.S)
    assert re.match(r"(cat|dog|bird) 0\.\d+ Box\(", run([sys.executable, "-c", code]))


def test_import(tmp_path):
    shutil.copytree(shared("models/ssd_mobilenet_v1_coco"), tmp_path, dirs_exist_ok=True)
    output_of(words_of("ssdserve import"), tmp_path)
    assert len(load_bundle(tmp_path / "my-model").anchors) == 1917


def test_links_lead_to_files_and_headings():
    broken = []
    for page in [ROOT / "README.md", *(ROOT / "docs").glob("*.md")]:
        for name, heading in re.findall(
            r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")
        ):
            target = page.parent / name if name else page
            if not target.exists() or (heading and heading not in headings_of(target)):
                broken.append(f"{page.name}: {name}#{heading}")
    assert broken == []


def headings_of(page):
    titles = re.findall(r"^#+ (.*)", page.read_text("utf-8"), re.M)
    return {re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in titles}

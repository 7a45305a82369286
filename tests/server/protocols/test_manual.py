"""Runs the examples of docs/protocols.md and docs/triton.md."""

import os
import re
import subprocess
import sys

import pytest

from tests.server.protocols import scene
from tests.support.material import ROOT

MANUAL = "".join((ROOT / f"docs/{page}.md").read_text() for page in ("protocols", "triton"))
BLOCKS = re.findall(r"```(sh|python)\n(.*?)```", MANUAL, re.S)
EXAMPLES = [(language, code) for language, code in BLOCKS if "a.jpg" in code]


@pytest.mark.parametrize(("language", "code"), EXAMPLES, ids=range(len(EXAMPLES)))
def test_an_example_finds_something(two_models, tmp_path, language, code):
    (tmp_path / "a.jpg").write_bytes(scene.picture())
    (tmp_path / "b.jpg").write_bytes(scene.picture(1))
    for written, here in {
        "localhost:(8080|8000)": two_models.http_address,
        "localhost:(50051|8001)": two_models.address,
        "ssd_mobilenet_v1_coco|detector": "tiny",
        "person,car": "cat,dog",
        "python -c": f"{sys.executable} -c",
        "-b 8": "-b 8 --request-count 3",
    }.items():
        code = re.sub(written, here, code)
    if language == "python":
        pytest.importorskip(re.search(r"tritonclient\.\w+", code)[0])
        command = [sys.executable, "-c", code]
    else:
        scene.program(re.search("grpcurl|curl|perf_analyzer", code)[0])
        command = ["sh", "-ec", code]
    environment = os.environ | {"no_proxy": "*"}
    output = subprocess.check_output(command, cwd=tmp_path, env=environment, text=True)
    assert re.search("Throughput: [1-9]" if "perf_analyzer" in code else "dog", output)

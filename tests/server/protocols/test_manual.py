"""Runs the examples of docs/protocols.md."""

import os
import re
import subprocess
import sys

import pytest

from tests.server.protocols import scene
from tests.support.material import ROOT

BLOCKS = re.findall(r"```(sh|python)\n(.*?)```", (ROOT / "docs/protocols.md").read_text(), re.S)
EXAMPLES = [(language, code) for language, code in BLOCKS if "a.jpg" in code]


@pytest.mark.parametrize(("language", "code"), EXAMPLES, ids=range(len(EXAMPLES)))
def test_an_example_finds_something(two_models, tmp_path, language, code):
    (tmp_path / "a.jpg").write_bytes(scene.picture())
    for written, here in {
        "localhost:8080": two_models.http_address,
        "localhost:50051": two_models.address,
        "ssd_mobilenet_v1_coco": "tiny",
        "person,car": "cat,dog",
    }.items():
        code = code.replace(written, here)
    if language == "python":
        pytest.importorskip("tritonclient.grpc")
        command = [sys.executable, "-c", code]
    else:
        scene.program(code.split()[0])
        command = ["sh", "-ec", code]
    environment = os.environ | {"no_proxy": "*"}
    assert "dog" in subprocess.check_output(command, cwd=tmp_path, env=environment, text=True)

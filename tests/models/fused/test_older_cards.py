"""The code of older cards, on this one: their PTX, which the driver compiles, and their sizes.

It shows that their instructions and tiles give the right boxes, and says nothing of their speed.
"""

import hashlib
import subprocess
import sys
from contextlib import contextmanager

import numpy as np
import pytest

from ssdserve.gpu import compiler, nvrtc
from ssdserve.models.bundle.store import load_bundle
from ssdserve.models.engines.choice import run_from_host
from ssdserve.models.engines.fused import engine
from ssdserve.models.engines.fused.kernel import launcher
from ssdserve.models.engines.fused.kernel.launcher import Card
from ssdserve.models.engines.sample import ScoredBoxes, differences
from ssdserve.scripts.accuracy.import_check import network_input, read_pictures
from tests.models.fused.checks import error, in_int8, noise
from tests.models.fused.test_int8 import mixed
from tests.models.importers.harness import imported
from tests.support.material import photos, shared

pytestmark = pytest.mark.gpu

CARDS = {
    "T4": Card(40, 65536, 75, 1.59, 320),
    "A100": Card(108, 166912, 80, 1.41, 2039),
    "L4": Card(58, 101376, 89, 2.04, 300),
}
# The driver compiles PTX from the file that would have held a cubin.
_TO_PTX = (
    "import runpy, sys; nvrtc = runpy.run_path(sys.argv[1]); sys.stdout.buffer.write("
    "nvrtc['compile_to'](['PTX'], sys.argv[2], sys.stdin.buffer.read(), sys.argv[3:])[0])"
)


@contextmanager
def posing_as(card, folder):
    def ptx_path(source, _capability):
        options = compiler.options_for(source, card.capability)
        options = [each.replace("=sm_", "=compute_") for each in options]
        command = [sys.executable, "-c", _TO_PTX, nvrtc.__file__, compiler.toolkit()[0], *options]
        ptx = subprocess.run(command, input=source.encode(), capture_output=True, check=True).stdout
        assert f".target sm_{card.capability}".encode() in ptx
        paths.append(path := folder / f"{hashlib.sha256(source.encode()).hexdigest()}.ptx")
        path.write_bytes(ptx)
        return str(path)

    if engine.current_card().capability <= card.capability:
        pytest.skip("needs a newer card")
    paths = []
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(engine, "current_card", lambda: card)
        patch.setattr(compiler, "cubin_path", ptx_path)
        patch.setattr(launcher, "_program", launcher._program.__wrapped__)  # none from the cache
        yield
    assert paths


def on_both(bundle, images, name, stream, folder):
    """The outputs of that card's code, and of this card's own."""

    def run():
        return run_from_host(engine.FusedRunner(bundle, stream, len(images)), images, stream)

    with posing_as(CARDS[name], folder):
        older = run()
    return older, run()


@pytest.fixture(scope="module")
def default_model(tmp_path_factory):
    source, out = shared("models/ssd_mobilenet_v1_coco"), tmp_path_factory.mktemp("ssd") / "ssd"
    imported(source / "detect.tflite", out, "--labels", source / "labelmap.txt", "--no-check")
    return load_bundle(out)


@pytest.mark.parametrize("precision", ["fp16", "int8"])
@pytest.mark.parametrize("name", CARDS)
def test_the_default_model_finds_the_same_boxes(name, precision, default_model, stream, tmp_path):
    spec = default_model.manifest.input
    images = np.stack([network_input(spec, each) for each in read_pictures(photos(12))])
    bundle = in_int8(default_model, images)[0] if precision == "int8" else default_model
    older, own = (
        [ScoredBoxes.of(bundle, *each) for each in zip(*raw, strict=True)]
        for raw in on_both(bundle, images, name, stream, tmp_path)
    )
    boxes = 0
    for found, expected in zip(older, own, strict=True):
        changes, moves = differences(bundle, found, expected)
        detected = expected.scores.max(axis=1) > 0.3
        boxes += detected.sum()
        # In int8, one last bit in the first layer can round a value the other way.
        assert changes.max() < (0.06 if precision == "int8" else 0.01)
        assert moves[detected].max(initial=0) < (0.06 if precision == "int8" else 0.01)
    assert boxes > 100


@pytest.mark.parametrize("precision", ["fp16", "int8"])
@pytest.mark.parametrize("name", CARDS)
def test_windows_and_zero_points_give_the_same_values(name, precision, stream, tmp_path):
    bundle = in_int8(mixed())[0] if precision == "int8" else mixed()
    assert error(*on_both(bundle, noise(bundle, 3), name, stream, tmp_path)) < 0.005

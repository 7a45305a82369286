"""A damaged file gives an error or a bundle: never a crash, a hang or a huge allocation."""

import subprocess
import sys
from pathlib import Path

import pytest

HERE = Path(__file__).parent
TRIALS = 30


def assert_survives(*files):
    command = sys.executable, "-P", HERE / "fuzz.py", str(TRIALS), "0", *files
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert int(done.stdout) > TRIALS / 4


@pytest.mark.skipif(sys.platform != "linux", reason="the cap on memory is Linux's")
class TestDamage:
    @pytest.mark.parametrize(
        "files",
        [
            "caffe_mobile.caffemodel caffe_mobile.prototxt",
            "mxnet_training-0000.params mxnet_training-symbol.json",
            "openvino_caffe.xml",
            "model_maker.tflite",
        ],
    )
    def test_recorded_files(self, files):
        paths = [HERE / "recorded" / name for name in files.split()]
        assert_survives(*paths, *HERE.glob(f"recorded/{paths[0].stem}.bin"))

    def test_tflite_with_its_operator(self, tmp_path):
        from tests.models.importers.tiny_tflite import tiny_tflite

        (tmp_path / "m").write_bytes(tiny_tflite())
        assert_survives(tmp_path / "m")

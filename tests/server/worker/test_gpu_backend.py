"""What only the GPU's back end does."""

import pytest

from tests.server.boxes import EVERY_BOX, assert_same, rows
from tests.server.rig import GPU, JPEG, running, tagged
from tests.support import image_files as files

pytestmark = pytest.mark.kernels


def test_it_serves_where_cuda_will_not_pin_shared_memory(
    gpu, tmp_path, tiny_model, kernel_environment
):
    env = kernel_environment | {"FAULTS_NO_PINNING": "1"}
    with running(tmp_path, "--model", tiny_model, *GPU, env=env) as rig:
        (result,) = rig.client.detect(JPEG, **EVERY_BOX)
        assert rig.metric("restarts_total") == 0
    assert_same(rows(result.detections), rows(gpu.client.detect(JPEG, **EVERY_BOX)[0].detections))
    assert "will not pin" in rig.log_text()


def test_progressive_files_take_the_kernels_in_batches_of_their_own(gpu):
    progressive = tagged("progressive", files.saved(files.picture(), quality=90, progressive=True))
    with gpu.held():
        call = gpu.send(*[progressive, tagged("baseline")] * 3)
        gpu.wait_for("queued_images", 7)
    first, *others = call.result().results
    assert first.detections.detections
    assert all(result.detections == first.detections for result in others)  # the same pixels
    assert sorted(tags for _, tags in gpu.batches()[1:]) == [["baseline"] * 3, ["progressive"] * 3]

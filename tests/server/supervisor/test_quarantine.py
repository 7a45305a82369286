"""A file that crashes Pillow, and with it a front end."""

from ssdserve import Client
from tests.server.protocols.scene import tagged_png
from tests.server.rig import CPU, JPEG, refusal, running


def test_it_is_refused_after_three_deaths_and_a_bystander_is_not(tmp_path, tiny_model):
    killer, bystander = tagged_png("fatal"), tagged_png("stall")
    with (
        running(tmp_path, "--model", tiny_model, *CPU) as rig,
        Client(rig.address, retry_seconds=240) as patient,
    ):
        workers, expected = rig.workers(), patient.detect([JPEG, bystander])
        rig.wait_for("requests_total", 1, code="ok")
        with rig.flag("hold"):
            in_pillow = rig.send(bystander)
            rig.wait_for("queued_images", 1)
            assert refusal(rig.send(killer))[0] == refusal(in_pillow)[0] == "UNAVAILABLE"
        *others, refused = patient.detect([JPEG, bystander, killer])
        assert (refused.error.code, refused.error.retryable) == ("quarantined", False)
        assert others == expected and all(result.detections for result in others)
        rig.wait_for("image_errors_total", 1, code="quarantined")
        assert (rig.metric("restarts_total", process="frontend"), rig.workers()) == (3, workers)

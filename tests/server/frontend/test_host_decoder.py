"""A file that crashes Pillow, in a server."""

from tests.server.protocols.scene import tagged_png
from tests.server.rig import JPEG


def test_it_fails_alone_and_ends_no_process_of_the_server(cpu):
    processes = cpu.frontends(), cpu.workers()
    cpu.wait_for("queued_images", 0)
    with cpu.flag("hold"):
        bystander = cpu.send(tagged_png("stall"))
        cpu.wait_for("queued_images", 1)
        good, bad = cpu.send(JPEG, tagged_png("fatal")).result().results
    assert (bad.error.code, "crashed" in bad.error.message) == ("corrupt_image", True)
    (after,) = cpu.send(tagged_png("after")).result().results
    assert good.detections.detections and after.detections.detections
    assert bystander.result().results == [after]
    assert (cpu.frontends(), cpu.workers()) == processes

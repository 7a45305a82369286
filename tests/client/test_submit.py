import asyncio
import threading

import pytest

from ssdserve import AsyncClient, Client, DetectError, Detector, ErrorCode, Image, ResultBatch
from tests.client.scripted_server import echo, refuse
from tests.server.rig import wait_until
from tests.support.image_files import picture, saved


@pytest.mark.parametrize("count", [0, 1, 7, 300])
def test_one_future_holds_all_the_images_in_order(start, count):
    server, images = start(max_request_images=4), [bytes(n + 1) for n in range(count)]

    async def awaited():
        async with AsyncClient(server.address) as client:
            return await client.submit(images)

    with Client(server.address) as client:
        for batch in client.submit(images).result(), asyncio.run(awaited()):
            assert isinstance(batch, ResultBatch)
            assert batch.sizes[:, 0].tolist() == list(range(1, count + 1))
            assert list(batch.ids) == list(map(str, range(count)))


def test_submit_does_not_wait_and_a_cancelled_future_ends_its_call(start):
    server, ended = start(), threading.Event()

    def wait_for_the_end(request, context):
        if context.add_callback(ended.set):
            ended.wait(60)
        ended.set()
        return echo(request)

    server.handler = wait_for_the_end
    with Client(server.address) as client:
        future = client.submit([b"x"])
        wait_until(lambda: server.requests)
        assert future.cancel()
        assert ended.wait(30)


def test_a_refused_request_is_the_futures_error(start):
    server = start(max_request_images=1)
    server.handler = lambda _, context: refuse(context, "NOT_FOUND", "unknown_model")
    with Client(server.address) as client:
        for images in [b"x"], [b"x"] * 3:
            with pytest.raises(DetectError) as caught:
                client.submit(images, "other").result()
            assert caught.value.code == ErrorCode.UNKNOWN_MODEL


def test_a_detector_and_a_client_give_the_same_columns(tiny_model, tiny_server):
    images = [saved(picture(seed=1)), Image(b"no image", "bad"), picture(40, 30, 2)]
    with Detector(tiny_model, use_gpu="no") as detector, Client(tiny_server) as client:
        here, there = (each.submit(images, min_score=0.1).result() for each in (detector, client))
        assert list(here) == list(there) == detector.detect(images, min_score=0.1)
    assert list(here.errors) == [1] and here.counts[1] == 0 and len(here.boxes)
    assert here.boxes.tolist() == there.boxes.tolist() and here.labels == there.labels

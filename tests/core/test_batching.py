import random
from concurrent.futures import Future

import pytest

from ssdserve import DetectError
from ssdserve.calls.batching import Batching, cut, in_order
from ssdserve.calls.sources import content_of, size_of
from ssdserve.system.threads import DaemonThreads


@pytest.mark.parametrize("seed", range(30))
def test_batches_keep_the_order_and_the_bounds(seed):
    chance = random.Random(seed)
    bounds = Batching(chance.randint(1, 80), chance.randint(1, 300), 2, max_image_bytes=90)
    files = [chance.randbytes(chance.randint(0, 100)) for _ in range(chance.randint(0, 400))]

    def read(source, lasting):
        return content_of(source, bounds.max_image_bytes, lasting)

    batches = list(cut(files, read, True, bounds, ramp=bool(seed % 2)))
    assert [id for batch in batches for id in batch.ids] == list(map(str, range(len(files))))
    contents = [content for batch in batches for content in batch.contents]
    for file, content in zip(files, contents, strict=True):
        assert isinstance(content, DetectError) if len(file) > 90 else content == file
    for batch in batches:
        sizes = list(filter(None, map(size_of, batch.contents)))
        assert 0 < len(batch) <= bounds.most_images
        assert sum(sizes) <= bounds.most_bytes or len(sizes) == 1


def test_only_so_many_are_ahead_and_leaving_cancels_them():
    futures = []

    def start(item):
        futures.append(Future())
        return futures[-1]

    started = in_order(range(100), start, ahead=3)
    for expected in range(4):
        item, future = next(started)
        assert (item, len(futures)) == (expected, expected + 3)
        future.set_result(None)
    started.close()
    assert [future.cancelled() for future in futures] == [False] * 4 + [True] * 2


def test_work_that_is_put_off_lets_other_work_pass():
    threads = DaemonThreads(1, "test")
    later = threads.submit(lambda: "later", after=600)
    assert threads.submit(lambda: "now").result(60) == "now"
    assert isinstance(threads.submit(lambda: 1 / 0).exception(60), ZeroDivisionError)
    assert later.cancel()

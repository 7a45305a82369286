import random
import tracemalloc

import pytest

from ssdserve.client.messages import joined


@pytest.mark.parametrize("seed", range(6))
def test_parts_of_any_kind_are_joined_with_one_copy(seed):
    rng = random.Random(seed)
    sizes = [1 << 20, *rng.choices([0, 1, 65_536, 700_001], k=seed * 2)]
    parts = [rng.choice([bytes, memoryview])(rng.randbytes(size)) for size in sizes]
    parts.append(memoryview(bytearray(seed)))
    tracemalloc.start()
    whole = joined(parts)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert type(whole) is bytes and whole == b"".join(parts)
    assert peak < 1.2 * len(whole)

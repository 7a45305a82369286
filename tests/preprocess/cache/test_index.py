"""The cache's bookkeeping."""

import random
from itertools import pairwise

import pytest

from ssdserve.preprocess.cache.index import CacheIndex, CacheSettings

KB = 1024


def store(index, number, size):
    if entry := index.admit(number + 1, 0, size, size, b""):
        index.release(entry, valid=True)


def held(index, numbers):
    entries = {number: index.find(number + 1, 0) for number in numbers}
    for entry in filter(None, entries.values()):
        index.release(entry, valid=True)
    return [number for number, entry in entries.items() if entry]


@pytest.mark.parametrize(
    ("policy", "left"), [("lru", [0, 3]), ("threshold", [0, 1, 2]), ("largest", [0, 3])]
)
def test_what_a_full_cache_keeps(policy, left):
    index = CacheIndex(CacheSettings(4 * KB, policy=policy))
    for number, size in enumerate((2 * KB, KB, KB)):
        store(index, number, size)
    assert held(index, [0]) == [0]
    store(index, 3, 2 * KB)
    assert held(index, range(4)) == left


@pytest.mark.parametrize(("policy", "left"), [("lru", [1]), ("largest", [0])])
def test_only_lru_gives_up_a_large_image_for_a_small_one(policy, left):
    index = CacheIndex(CacheSettings(4 * KB, policy=policy))
    store(index, 0, 4 * KB)
    store(index, 1, KB)
    assert held(index, range(2)) == left


def test_an_image_too_small_or_too_large_is_not_kept_and_evicts_nothing():
    index = CacheIndex(CacheSettings(4 * KB, min_pixels=KB))
    for number, size in enumerate((KB, KB - 1, 4 * KB + 1)):
        store(index, number, size)
    assert held(index, range(3)) == [0]


def test_a_candidate_of_another_file_goes_once_nobody_uses_it():
    index = CacheIndex(CacheSettings(4 * KB))
    store(index, 1, KB)
    assert index.find(2, 1) is None
    first, second = index.find(2, 0), index.find(2, 0)
    index.release(first, valid=False)
    assert (held(index, [1]), index.used_bytes) == ([], KB)
    index.release(second, valid=True)
    assert index.used_bytes == 0


def test_pixels_are_not_served_before_the_decoder_vouches_for_them():
    index = CacheIndex(CacheSettings(4 * KB))
    entry = index.admit(2, 0, KB, KB, b"")
    assert held(index, [1]) == []
    index.release(entry, valid=False)
    assert (held(index, [1]), index.used_bytes) == ([], 0)


@pytest.mark.parametrize("policy", ["lru", "threshold", "largest"])
def test_no_room_is_given_out_under_an_image_in_flight(policy):
    chooser = random.Random(0)
    index = CacheIndex(CacheSettings(16 * KB, policy=policy))
    in_flight, hits = [], 0
    for _ in range(3000):
        number = chooser.randrange(30)
        size = 200 * (number + 1)
        hit = index.find(number + 1, 0)
        hits += hit is not None
        if entry := hit or index.admit(number + 1, 0, size, size, b""):
            in_flight.append(entry)
        spans = sorted((each.offset, each.offset + each.size) for each in set(in_flight))
        assert all(end <= start for (_, end), (start, _) in pairwise([*spans, (16 * KB, 0)]))
        if in_flight and (len(in_flight) > 6 or chooser.random() < 0.3):
            index.release(in_flight.pop(0), valid=True)
    assert hits > 100

import ctypes
import random

import numpy as np
import pytest

from ssdserve.native import copying
from ssdserve.native.spans import SPAN, spans_of

UNTOUCHED = 0xEE


def scattered(seed):
    """Files of all sizes, where they go, and what the target must then hold."""
    chance, files, offsets, expected = random.Random(seed), [], [], bytearray()
    for _ in range(chance.choice([0, 1, 2, 40])):
        expected += bytes([UNTOUCHED]) * chance.choice([0, 0, 1, 63, 200_000])
        files.append(chance.randbytes(chance.choice([0, 1, 63, 64, 65, 5000, 131_072, 300_001])))
        offsets.append(len(expected))
        expected += files[-1]
    return files, np.array([*offsets, len(expected)]), bytes(expected)


@pytest.fixture(autouse=True)
def many_helpers(monkeypatch):
    monkeypatch.setattr(copying, "_MOST_HELPERS", 5)


@pytest.mark.parametrize("seed", range(24))
def test_each_span_reaches_its_place_and_nothing_else_is_written(seed):
    files, offsets, expected = scattered(seed)
    target = np.full(seed + len(expected) + 64, UNTOUCHED, np.uint8)
    copying.copy_spans(spans_of(files), offsets, target.ctypes.data + seed, 1000)
    margin = bytes([UNTOUCHED])
    assert target.tobytes() == margin * seed + expected + margin * 64


@pytest.mark.parametrize("seed", range(12))
def test_the_bytes_that_were_waited_for_are_there(seed):
    files, offsets, expected = scattered(seed)
    target, spans = np.full(len(expected) + 1, UNTOUCHED, np.uint8), spans_of(files)
    with copying.copying(spans, offsets, target.ctypes.data) as wait_for_bytes:
        for end in offsets[: len(offsets) // 2].tolist():
            wait_for_bytes(end)
            assert target[:end].tobytes() == expected[:end]
    assert target[:-1].tobytes() == expected


def test_spans_point_at_buffers_of_any_kind():
    buffers = [
        b"bytes",
        bytearray(b"more"),
        memoryview(b"a view")[2:],
        np.arange(3, dtype="u1"),
        b"",
    ]
    found = [ctypes.string_at(*span) for span in SPAN.flat.iter_unpack(spans_of(buffers))]
    assert found == list(map(bytes, buffers))
    with pytest.raises(BufferError):
        spans_of([memoryview(b"strided")[::2]])

from itertools import count, repeat

import pytest

from ssdserve.scripts.bench.suites import video


def test_each_case_is_measured_beside_decoding_alone(rows_of, monkeypatch):
    monkeypatch.setattr(video, "_SCENE_FRAMES", 4)
    monkeypatch.setattr(video, "_SETTLING_SECONDS", 0)
    rows = rows_of("video")
    assert len(rows) == len(video.CASES)
    assert all("decoding alone" in row.peer_name for row in rows.values())


def test_a_decoder_of_the_peer_that_fails_gives_its_error():
    turns = count()

    def decoder(_):
        if next(turns) == 1:
            raise OSError("no decoder is free")
        yield from repeat(1)

    with pytest.raises(OSError, match="no decoder is free"):
        video.decoding_alone(decoder, None, 3, 0.01)

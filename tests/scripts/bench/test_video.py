from ssdserve.scripts.bench.suites import video


def test_each_case_is_measured_beside_decoding_alone(rows_of, monkeypatch):
    monkeypatch.setattr(video, "_SCENE_FRAMES", 4)
    monkeypatch.setattr(video, "_SETTLING_SECONDS", 0)
    rows = rows_of("video")
    assert len(rows) == len(video.CASES)
    assert all("decoding alone" in row.peer_name for row in rows.values())

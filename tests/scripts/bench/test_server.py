from dataclasses import replace

import pytest

from ssdserve.scripts.bench import through_grpc


@pytest.fixture
def setup(setup, monkeypatch):
    """With no warm-up every step counts a request, however slow the machine is."""
    monkeypatch.setattr(through_grpc, "_WARMUP", 0)
    return replace(setup, seconds=0.3)


def test_the_transports_suite(rows_of):
    rows = rows_of("transports")
    protocols = {case.split(",")[0] for case in rows}
    assert protocols == {"Open Inference over gRPC", "HTTP", "gRPC streams over TLS"}


def test_the_formats_suite(rows_of):
    pytest.importorskip("cv2")
    rows = rows_of("formats")
    assert len(rows) == 4 and all(row.peer for row in rows.values())


def test_the_cost_suite(rows_of):
    assert rows_of("cost")["One image at a time, median"].ratio > 0


def test_the_overload_suite(rows_of):
    (row,) = rows_of("overload").values()
    assert row.peer_name == "the peak"


def test_the_serving_suite(rows_of, monkeypatch):
    monkeypatch.setattr(through_grpc, "_CONCURRENCIES", (2,))
    monkeypatch.setattr(through_grpc, "MAX_P99_MS", 1e9)
    rows = rows_of("serving")
    assert {"Through gRPC, standard workload", "Through gRPC, camera workload"} < rows.keys()

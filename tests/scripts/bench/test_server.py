from dataclasses import replace

import pytest


@pytest.fixture
def setup(setup):
    """Long enough that a busy machine answers some requests."""
    return replace(setup, seconds=1)


def test_the_transports_suite(rows_of):
    rows = rows_of("transports")
    protocols = {case.split(",")[0] for case in rows}
    assert protocols == {"Open Inference over gRPC", "HTTP", "gRPC streams over TLS"}
    assert all(row.ratio for row in rows.values())


def test_the_formats_suite(rows_of):
    pytest.importorskip("cv2")
    rows = rows_of("formats")
    assert len(rows) == 4 and all(row.peer for row in rows.values())


def test_the_cost_suite(rows_of):
    assert rows_of("cost")["One image at a time, median"].ratio > 0


def test_the_overload_suite(rows_of):
    (row,) = rows_of("overload").values()
    assert row.peer > 0

import pytest


def test_the_archive_suite(rows_of):
    pytest.importorskip("pyarrow")
    assert {case: row.peer_name for case, row in rows_of("archive").items()} == {
        "detect --server, folder to JSON": "Client.detect",
        "detect, folder to JSON": "Detector",
        "detect, tar shards to Parquet": "Detector",
    }

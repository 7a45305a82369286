from dataclasses import replace

import pytest

from ssdserve.models.bundle.store import save_bundle
from tests.models.fused.graphs import small_v2


def test_the_models_suite(rows_of, setup, monkeypatch):
    monkeypatch.setenv("CUPY_CACHE_DIR", "put back after the test")
    rows = rows_of("models")
    assert rows[f"{setup.model.name}, first start"].ours > 0
    assert rows[f"{setup.model.name}, Detector"].ratio > 0


@pytest.mark.gpu
def test_the_network_suite(rows_of, setup, tmp_path):
    save_bundle(small_v2(), tmp_path / "small")
    rows = rows_of("network", replace(setup, networks=(tmp_path / "small",), use_gpu="yes"))
    assert len(rows) == 2
    assert all(row.ratio and row.note.startswith("fused") for row in rows.values())

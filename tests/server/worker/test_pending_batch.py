"""A batch that CUDA has given up on counts as done, so that finishing it raises the error."""

from types import SimpleNamespace

import pytest


@pytest.mark.kernels
@pytest.mark.parametrize(("status", "done"), [(0, True), (600, False), (700, True), (710, True)])
def test_only_not_ready_means_wait(status, done, monkeypatch):
    from ssdserve.server.worker import gpu as gpu_backend

    monkeypatch.setattr(gpu_backend, "runtime", SimpleNamespace(eventQuery=lambda event: status))
    assert gpu_backend._reached(SimpleNamespace(ptr=1)) == done

import pytest


@pytest.fixture
def stream():
    return pytest.importorskip("cupy").cuda.Stream(non_blocking=True)

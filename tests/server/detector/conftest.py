import pytest

from ssdserve import Detector


@pytest.fixture(scope="module", params=["no", pytest.param("yes", marks=pytest.mark.gpu)])
def detector(request, tiny_model):
    with Detector(tiny_model, use_gpu=request.param, engine="fused") as opened:
        assert (opened.list_models().device == "cpu") == (request.param == "no")
        yield opened

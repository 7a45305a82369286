from dataclasses import replace

import msgspec
import pytest

from ssdserve.models.bundle.store import save_bundle
from ssdserve.schema.model_spec import ResizeSpec
from tests.server.rig import CPU, GPU, running
from tests.support.tiny_model import tiny_bundle


@pytest.fixture(scope="session")
def shared_flags(tmp_path_factory):
    """Two models: `tiny`, and `boxed`, which has the same network behind a letterbox."""
    folder = tmp_path_factory.mktemp("models")
    save_bundle(tiny_bundle(), folder / "tiny")
    boxed, change = tiny_bundle("boxed"), msgspec.structs.replace
    spec = change(boxed.manifest.input, resize=ResizeSpec(fit="letterbox"))
    save_bundle(replace(boxed, manifest=change(boxed.manifest, input=spec)), folder / "boxed")
    return "--model", folder, "--default-model", "tiny", "--frontends", 2


@pytest.fixture(scope="session")
def cpu(tmp_path_factory, shared_flags):
    """Shared, so a test must leave it serving."""
    with running(tmp_path_factory.mktemp("cpu"), *shared_flags, *CPU) as rig:
        yield rig


@pytest.fixture(scope="session")
def gpu(tmp_path_factory, shared_flags, kernel_environment):
    folder = tmp_path_factory.mktemp("gpu")
    with running(folder, *shared_flags, *GPU, env=kernel_environment) as rig:
        yield rig


@pytest.fixture(params=["cpu", pytest.param("gpu", marks=pytest.mark.kernels)])
def server(request):
    return request.getfixturevalue(request.param)

"""Process counts and memory budgets under a cgroup's limits."""

import pytest
from click.testing import CliRunner

from ssdserve.limits import MIB
from ssdserve.scripts.commands import serve
from ssdserve.server.supervisor.sizing import Sizing
from ssdserve.system.cgroups import memory_limit
from tests.server.supervisor.test_lifecycle import cgroups

GIB = 1024 * MIB


@pytest.fixture
def settings_of(monkeypatch, tiny_model):
    def run(*flags):
        monkeypatch.setattr(serve, "serve", (started := []).append)
        CliRunner().invoke(serve.command, ["--model", str(tiny_model), *flags])
        return started[0]

    return run


@pytest.mark.parametrize(
    ("files", "limit"),
    [
        ({}, None),
        ({"sys/fs/cgroup/memory.max": "max\n"}, None),
        ({"sys/fs/cgroup/memory/memory.limit_in_bytes": "9223372036854771712\n"}, None),
        ({"sys/fs/cgroup/memory/memory.limit_in_bytes": "1000\n"}, 1000),
        (
            {
                "proc/self/cgroup": "0::/pods/one\n",
                "sys/fs/cgroup/pods/memory.max": "1000\n",
                "sys/fs/cgroup/pods/one/memory.max": "2000\n",
            },
            1000,
        ),
    ],
)
def test_the_memory_limit_is_read_from_cgroups(tmp_path, files, limit):
    assert memory_limit(cgroups(tmp_path, files)) == limit


@pytest.mark.parametrize(("cores", "gib"), [(8, 8), (8, 16), (24, 8), (24, 64), (4, 4)])
def test_all_budgets_together_fit_the_limit(settings_of, cores, gib):
    sizing = Sizing(settings_of("--use-gpu", "yes"), cores, gib * GIB)
    pipeline = sizing.budgeted().pipeline
    each = 4 * pipeline.limits.max_queued_bytes + pipeline.arriving_bytes + pipeline.decoding_bytes
    assert gib * GIB / 3 < sizing.frontends(on_gpu=True) * each <= (gib - 2) * GIB


def test_no_limit_and_the_users_own_numbers_are_left_alone(settings_of):
    assert Sizing(settings := settings_of(), 8, None).budgeted() == settings
    sizing = Sizing(settings_of("--frontends", "9", "--max-queued-bytes", str(256 * MIB)), 8, GIB)
    assert sizing.frontends(on_gpu=True) == 9
    assert sizing.budgeted().pipeline.limits.max_queued_bytes == 256 * MIB

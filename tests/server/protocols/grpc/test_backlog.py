"""Overload of a front end itself, where calls wait inside gRPC and its own queue stays short."""

from collections import Counter
from contextlib import contextmanager
from types import SimpleNamespace

from ssdserve import DetectError
from ssdserve.limits import Limits
from ssdserve.server.protocols.grpc import backlog as grpc_backlog
from tests.server.protocols.grpc.uploader import Uploader, framed
from tests.server.rig import request, tagged, wait_until

# Slow to take in, and then refused, so that the worker and its queue play no part.
HEAVY = tagged("heavy", b"\xff\xd8\xff\xc0\x00\x0b\x08\xff\xff\xff\xff\x01\x01\x11\x00")
PROBES = "/grpc.health.v1.Health/Check", "/inference.GRPCInferenceService/ServerLive"


@contextmanager
def piling_up(rig):
    """A connection whose front end takes no call until the block is left, and its outcomes."""
    rig.wait_for("queued_images", 0)
    (blocked := rig.folder / "blocked").unlink(missing_ok=True)
    with Uploader(rig.address) as uploader:
        with rig.flag("hold"):
            uploader.burst(framed(request(tagged("block")).SerializeToString()), 1)
            wait_until(blocked.exists)
            yield uploader, (calls := [])
            uploader.wait_until_received()
        wait_until(lambda: all(map(uploader.outcome, calls)))


def heavy(images):
    return framed(request(*[HEAVY] * images).SerializeToString())


def test_calls_that_pile_up_before_the_front_end_are_refused(cpu):
    with piling_up(cpu) as (uploader, calls):
        calls += uploader.burst(heavy(16), 400)
    outcomes = Counter(map(uploader.outcome, calls))
    assert outcomes.keys() == {"ok", "overloaded"}
    assert 32 < outcomes["ok"] < 300
    assert cpu.client.detect(HEAVY)[0].error.code == "too_large"


def test_a_busy_front_end_with_a_short_line_refuses_nothing(cpu):
    calls = [cpu.send(*[HEAVY] * 16) for _ in range(8)]
    for _ in range(100):
        assert len(calls.pop(0).result().results) == 16
        calls.append(cpu.send(*[HEAVY] * 16))
    assert not any(call.exception() for call in calls)


def test_a_burst_that_fits_the_queue_is_answered_whole(cpu):
    cpu.wait_for("queued_images", 0)
    message = framed(request(HEAVY).SerializeToString())
    with Uploader(cpu.address) as uploader:
        assert uploader.finish(uploader.begin(), message) == "ok"
        calls = uploader.burst(message, 500)
        wait_until(lambda: all(map(uploader.outcome, calls)))
        assert set(map(uploader.outcome, calls)) == {"ok"}


def test_a_flood_meets_a_line_of_bounded_length_and_probes_do_not_wait_in_it(cpu):
    with piling_up(cpu) as (uploader, calls):
        flood = uploader.burst(heavy(32), 1000)
        probes = [uploader.burst(framed(b""), 1, path)[0] for path in PROBES]
        calls += flood + probes
    assert set(map(uploader.outcome, probes)) == {"ok"}
    in_line = [call for call in uploader.ended if uploader.outcome(call) != "ended by gRPC"]
    assert max(map(in_line.index, probes)) < 100
    outcomes = Counter(map(uploader.outcome, flood))
    assert outcomes.keys() == {"ok", "overloaded", "ended by gRPC"}
    assert outcomes["ended by gRPC"] <= 1000 - 640
    assert outcomes["ok"] < 200


def test_refusals_take_turns_with_work(monkeypatch):
    """On a clock of our own, with a marker that stays in the line."""
    now = [0.0]
    monkeypatch.setattr(grpc_backlog, "time", SimpleNamespace(monotonic=lambda: now[0]))
    backlog, spent = grpc_backlog.Backlog(Limits()), Counter()
    backlog._marker = object()
    for _ in range(20_000):
        try:
            backlog.check()
        except DetectError:
            kind, seconds = "refusing", 0.0003
        else:
            kind, seconds = "working", 0.002
            backlog.took(16, 2_000_000)
        spent[kind] += seconds
        now[0] += seconds
    assert 0.85 < spent["working"] / spent.total() < 0.95

"""Overload of a front end itself, where calls wait inside gRPC and its own queue stays short."""

from collections import Counter

from tests.server.rig import PATIENCE, refusal, tagged

# Slow to take in, and then refused, so that the worker and its queue play no part.
HEAVY = tagged("heavy", b"\xff\xd8\xff\xc0\x00\x0b\x08\xff\xff\xff\xff\x01\x01\x11\x00")


def test_calls_that_pile_up_before_the_front_end_are_refused(cpu):
    calls = [cpu.send(*[HEAVY] * 16) for _ in range(400)]
    assert cpu.health() == "SERVING"
    outcomes = Counter(refusal(call)[:2] if call.exception(PATIENCE) else "ok" for call in calls)
    assert outcomes.keys() == {"ok", ("UNAVAILABLE", "overloaded")}
    assert 32 < outcomes["ok"] < 300
    assert cpu.send(HEAVY).result().results[0].error.code == "too_large"


def test_a_busy_front_end_with_a_short_line_refuses_nothing(cpu):
    calls = [cpu.send(*[HEAVY] * 16) for _ in range(8)]
    for _ in range(100):
        assert len(calls.pop(0).result().results) == 16
        calls.append(cpu.send(*[HEAVY] * 16))
    assert not any(call.exception() for call in calls)

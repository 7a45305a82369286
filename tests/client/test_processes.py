"""Forks, event loops and threads, each in a program of its own."""

import os
import subprocess
import sys
import threading

import pytest

from tests.client.scripted_server import echo

START = """
import asyncio, gc, itertools, os, signal, sys, threading, time
from ssdserve import AsyncClient, Client

address, many = sys.argv[1], [b"x"] * 100

def in_child(work):
    if not (child := os.fork()):
        signal.alarm(20)
        try:
            print(len(work()), flush=True)
        except Exception as error:
            print("fork" in str(error) and "refused", flush=True)
        os._exit(0)
    assert (status := os.waitpid(child, 0)[1]) == 0, status

async def detect():
    async with AsyncClient(address) as client:
        return await client.detect(many)
"""

forks = pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")


@pytest.fixture
def run(start):
    server, ended = start(), threading.Event()
    server.handler = lambda request, _: (
        request.images[0].encoded == b"slow" and ended.wait(60),
        echo(request),
    )[1]

    def run(program):
        command = [sys.executable, "-c", START + program, server.address]
        done = subprocess.run(command, capture_output=True, text=True, timeout=60)
        assert done.returncode == 0 and "Traceback" not in done.stderr, done.stderr
        return done.stdout.split()

    yield run
    ended.set()


@forks
def test_an_idle_client_works_on_both_sides_of_a_fork(run):
    program = """
client = Client(address)
for use in (client.detect, lambda frames: list(client.stream(frames))):
    use(many)
    in_child(lambda: use(many))
    print(len(use(many)))
in_child(lambda: asyncio.run(detect()))
asyncio.run(detect())
in_child(lambda: asyncio.run(detect()))
"""
    assert run(program) == ["100"] * 6


@forks
def test_a_fork_of_a_busy_client_is_named(run):
    """With one connection. With calls on several, grpcio's own threads may crash the child."""
    program = """
answered = threading.Event()

def frames():
    yield b"x"
    answered.wait()
    yield from itertools.repeat(b"slow")

client = Client(address, connections=1)
for results in client.stream(frames()), client.detect_iter(many[:32] + [b"slow"]):
    next(results)
    answered.set()
    time.sleep(0.4)
    in_child(lambda: list(results))
    in_child(lambda: client.detect(many))
    in_child(lambda: Client(address).detect(many))
    results.close()
client = AsyncClient(address, connections=1)
asyncio.run(client.detect(many))
in_child(lambda: asyncio.run(detect()))
"""
    assert run(program) == ["refused"] * 7


def test_an_async_client_serves_one_loop_after_another_and_two_at_once(run):
    program = """
client, counts = AsyncClient(address), []
use = lambda: counts.append(len(asyncio.run(client.detect(many))))
use(), use()
threads = [threading.Thread(target=use) for _ in range(2)]
[thread.start() for thread in threads], [thread.join() for thread in threads]
asyncio.run(client.close())
print(*counts)
"""
    assert run(program) == ["100"] * 4


def test_a_thread_may_outlive_the_main_one(run):
    program = """
def late():
    threading.main_thread().join()
    print(len(Client(address).detect(many)), len(list(Client(address).stream(many))))
    print(len(asyncio.run(AsyncClient(address).detect(iter(many)))))

threading.Thread(target=late).start()
"""
    assert run(program) == ["100"] * 3

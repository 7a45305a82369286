"""Forks, event loops and threads, each in a program of its own."""

import os
import subprocess
import sys
import threading
from importlib.util import find_spec

import pytest

from tests.client.scripted_server import echo

START = """
import asyncio, os, signal, subprocess, sys, threading, time
from ssdserve import AsyncClient, Client
from ssdserve.client import pool

address, many = sys.argv[1], [b"x"] * 100

def in_child(work):
    if not (child := os.fork()):
        signal.alarm(60)
        try:
            print(len(work()), flush=True)
        except Exception as error:
            print("fork" in str(error) and "refused", flush=True)
        os._exit(0)
    assert (status := os.waitpid(child, 0)[1]) == 0, status

def until_held(count):
    with Client(address) as client:
        while client.detect(b"count")[0].width < count:
            time.sleep(0.01)

async def detect():
    async with AsyncClient(address) as client:
        return await client.detect(many)
"""

forks = pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")


@pytest.fixture
def server(start):
    """It holds each "slow" request from a "hold" to the next "free"; "count" tells how many."""
    server, free, held = start(), threading.Event(), []

    def handle(request, context):
        match request.images[0].encoded:
            case b"hold":
                held.clear()
                free.clear()
            case b"free":
                free.set()
            case b"slow":
                held.append(request)
                free.wait(60)
            case b"count":
                request.images[0].encoded = bytes(len(held))
        return echo(request)

    server.handler = handle
    yield server
    free.set()


@pytest.fixture
def run(server):
    def run(program):
        command = [sys.executable, "-c", START + program, server.address]
        done = subprocess.run(command, capture_output=True, text=True, timeout=60)
        assert done.returncode == 0 and "Traceback" not in done.stderr, done.stderr
        return done.stdout.split()

    return run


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
def test_busy_clients_work_on_both_sides_of_many_forks(run):
    program = """
client, other = Client(address, retry_seconds=0), AsyncClient(address, retry_seconds=0)
images, stop = [bytes(size) for size in range(1, 101)], threading.Event()
uses = (
    lambda: client.detect(images[:5]) + client.detect(images[5:]),
    lambda: list(client.stream(images)),
    lambda: asyncio.run(other.detect(images)),
)

def keep_using(use):
    while not stop.is_set():
        assert [result.width for result in use()] == list(range(1, 101))

threads = [threading.Thread(target=keep_using, args=[use], daemon=True) for use in uses]
[thread.start() for thread in threads]
for use in uses * 5:
    in_child(use)
stop.set(), [thread.join() for thread in threads]
"""
    assert run(program) == ["100"] * 15


@forks
def test_a_fork_cancels_slow_calls_and_the_parent_sends_them_again(run):
    program = """
pool.FORK_SECONDS = 0.2
client, other = Client(address, retry_seconds=0), AsyncClient(address, retry_seconds=0)
slow = [b"slow"] * 128
uses = (
    lambda: client.detect(slow[:1]),
    lambda: client.detect(slow),
    lambda: list(client.stream(slow[:4])),
    lambda: asyncio.run(other.detect(slow)),
)
for use, requests in zip(uses, (1, 4, 4, 4)):
    client.detect(b"hold")
    thread = threading.Thread(target=lambda: print(sum(r.width == 4 for r in use()), flush=True))
    thread.start()
    until_held(requests)
    in_child(lambda: client.detect(many))
    client.detect(b"free")
    thread.join()
"""
    assert run(program) == ["100", "1", "100", "128", "100", "4", "100", "128"]


@forks
def test_an_event_loop_may_fork_while_it_awaits_calls(run):
    program = """
async def main():
    client = AsyncClient(address, retry_seconds=0)
    await client.detect(b"hold")
    answer = asyncio.create_task(client.detect([b"slow"] * 128))
    await asyncio.to_thread(until_held, 4)
    in_child(lambda: Client(address).detect(many))
    await client.detect(b"free")
    print(sum(result.width == 4 for result in await answer))

asyncio.run(main())
"""
    assert run(program) == ["100", "128"]


@forks
def test_a_stream_goes_on_in_the_parent_alone_and_no_frame_is_sent_twice(run, server):
    program = """
pool.FORK_SECONDS = 60
results = Client(address).stream(many)
next(results)
in_child(lambda: list(results))
print(sum(result.width for result in results))
"""
    assert run(program) == ["refused", "99"]
    assert sum(len(request.images) for request in server.requests) == 100


@forks
@pytest.mark.skipif(not find_spec("torch"), reason="needs torch")
def test_a_data_loader_s_workers_share_a_busy_client(run):
    program = """
from torch.utils.data import DataLoader

client = Client(address, retry_seconds=0)
thread = threading.Thread(target=client.detect, args=[b"slow"])
thread.start()
until_held(1)
width = lambda image: client.detect(image)[0].width
forked = {"num_workers": 2, "multiprocessing_context": "fork"}
print(*DataLoader([b"a", b"bb", b"ccc"], batch_size=None, collate_fn=width, **forked))
client.detect(b"free")
thread.join()
"""
    assert run(program) == ["1", "2", "3"]


def test_a_subprocess_leaves_calls_alone(run, server):
    program = """
client = Client(address)
thread = threading.Thread(target=client.detect, args=[b"slow"])
thread.start()
until_held(1)
subprocess.run([sys.executable, "-c", "print('ran')"], check=True)
client.detect(b"free")
thread.join()
"""
    assert run(program) == ["ran"]
    assert [request.images[0].encoded for request in server.requests].count(b"slow") == 1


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

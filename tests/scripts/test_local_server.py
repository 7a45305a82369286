import os
import signal
import subprocess
import sys
import time

import psutil
import pytest

COMMAND = """
import sys
from ssdserve.scripts.local_server import local_server
with local_server("--model", sys.argv[1], "--use-gpu", "no", "--workers", "1"):
    print(flush=True)
    input()
"""


def is_alive(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


@pytest.mark.parametrize(
    ("send", "number"), [(os.kill, signal.SIGKILL), (os.killpg, signal.SIGHUP)], ids=["kill", "hup"]
)
def test_it_outlives_neither_a_killed_command_nor_a_closed_terminal(tiny_model, send, number):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    command = [sys.executable, "-Pc", COMMAND, tiny_model]
    with subprocess.Popen(command, start_new_session=True, **pipes) as process:
        assert process.stdout.readline() == b"\n"
        server = psutil.Process(process.pid).children(recursive=True)
        send(process.pid, number)
    deadline = time.monotonic() + 30
    while (left := list(filter(is_alive, server))) and time.monotonic() < deadline:
        time.sleep(0.1)
    for each in left:
        each.kill()
    assert (len(server) >= 3, left) == (True, [])

"""A server in a subprocess, for commands that need one of their own."""

import os
import re
import runpy
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from itertools import pairwise
from typing import IO

from ssdserve.errors import SetupError

_ANNOUNCEMENT = re.compile(r"(http|metrics|ready) on (\S+)(?: \((.*)\))?")
_REPEATING = "--model", "--allow-host"
_STOP_SECONDS = 40
_ORPHAN_SECONDS = 3  # nobody waits for its answers


@dataclass(frozen=True)
class LocalServer:
    process: subprocess.Popen[str]
    address: str
    device: str
    http_address: str | None
    metrics_address: str | None

    @property
    def pid(self) -> int:
        return self.process.pid


@contextmanager
def local_server(
    *flags: str, env: Mapping[str, str] | None = None, log: IO[bytes] | None = None
) -> Iterator[LocalServer]:
    """`ssdserve serve` on a free loopback port, warm on entry and stopped on exit, or when this
    process dies in any way. A later flag overrides an earlier one."""
    ours = ["--host", "127.0.0.1", "--port", "0", "--log-level", "warning", "--log-format", "text"]
    command = [sys.executable, "-P", "-m", __name__, str(os.getpid()), "serve"]
    command += _overriding([*ours, *map(str, flags)])
    with subprocess.Popen(
        command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=log, env=env, text=True
    ) as process:
        try:
            yield _wait_until_ready(process)
        finally:
            process.terminate()
            with suppress(subprocess.TimeoutExpired):
                process.wait(_STOP_SECONDS)
            process.kill()


def _overriding(words: list[str]) -> list[str]:
    """The command refuses two values for a flag that takes one, so this keeps only the last."""
    starts = [place for place, word in enumerate(words) if word.startswith("--")]
    flags = {
        (words[start].partition("=")[0], start if words[start] in _REPEATING else 0): words[
            start:end
        ]
        for start, end in pairwise([*starts, len(words)])
    }
    return [word for flag in flags.values() for word in flag]


def _wait_until_ready(process: subprocess.Popen[str]) -> LocalServer:
    addresses: dict[str, str] = {}
    for line in process.stdout or ():
        if match := _ANNOUNCEMENT.match(line):
            addresses[match[1]] = match[2]
            if match[1] == "ready":
                http, metrics = addresses.get("http"), addresses.get("metrics")
                return LocalServer(process, match[2], match[3], http, metrics)
    raise SetupError(f"the server did not start (exit status {process.wait()}); its log says why")


def _stop_after(parent: int) -> None:
    """Polls, because Linux's parent-death signal would follow the thread that started us."""
    while os.getppid() == parent:
        time.sleep(0.2)
    os.kill(os.getpid(), signal.SIGTERM)
    time.sleep(_ORPHAN_SECONDS)
    os._exit(1)


if __name__ == "__main__":
    # The thread inherits the mask, and so takes no signal that the server has put off.
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
    threading.Thread(target=_stop_after, args=(int(sys.argv.pop(1)),), daemon=True).start()
    signal.pthread_sigmask(signal.SIG_SETMASK, mask)
    runpy.run_module("ssdserve", run_name="__main__")

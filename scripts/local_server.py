"""A server in a subprocess, for commands that need one of their own."""

import re
import subprocess
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import IO

from ssdserve.errors import SetupError

_ANNOUNCEMENT = re.compile(r"(http|metrics|ready) on (\S+)(?: \((.*)\))?")
_STOP_SECONDS = 40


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
    """`ssdserve serve` on a free loopback port, warm on entry and stopped on exit."""
    ours = ["--host", "127.0.0.1", "--port", "0", "--log-level", "warning", "--log-format", "text"]
    command = [sys.executable, "-P", "-m", "ssdserve", "serve", *ours, *map(str, flags)]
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


def _wait_until_ready(process: subprocess.Popen[str]) -> LocalServer:
    addresses: dict[str, str] = {}
    for line in process.stdout or ():
        if match := _ANNOUNCEMENT.match(line):
            addresses[match[1]] = match[2]
            if match[1] == "ready":
                http, metrics = addresses.get("http"), addresses.get("metrics")
                return LocalServer(process, match[2], match[3], http, metrics)
    raise SetupError(f"the server did not start (exit status {process.wait()}); its log says why")

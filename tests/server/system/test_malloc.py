"""What one thread frees, another reuses."""

import platform
import subprocess
import sys

import pytest

THREADS_IN_TURN = """
import threading, psutil
from ssdserve.server.system.malloc import keep_freed_memory

def work(done):
    buffers = [b"x" * (1 << 20) for _ in range(32)]
    del buffers
    done.set()
    threading.Event().wait()  # a living thread keeps its arena

keep_freed_memory()
before = psutil.Process().memory_info().rss
for _ in range(6):
    threading.Thread(target=work, args=(done := threading.Event(),), daemon=True).start()
    done.wait()
print((psutil.Process().memory_info().rss - before) >> 20)
"""


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="only glibc is tuned")
def test_threads_share_their_freed_memory():
    assert int(subprocess.check_output([sys.executable, "-c", THREADS_IN_TURN])) < 2 * 32

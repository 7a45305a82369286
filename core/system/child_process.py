"""Starting a process whose life only its parent decides."""

import ctypes
import os
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager

# A terminal or a service manager signals the whole group; the parent sets the order.
_GROUP_SIGNALS = signal.SIGINT, signal.SIGTERM, signal.SIGHUP
_PR_SET_PDEATHSIG = 1


@contextmanager
def group_signals_held() -> Iterator[None]:
    """Around a child's start. It inherits the mask, so none reaches it while it loads."""
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, _GROUP_SIGNALS)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


def follow_parent(parent: int) -> None:
    """In the child: ignore the group's signals, and on Linux die with the thread that started us.
    Elsewhere a child ends when it next reads from its parent."""
    for number in _GROUP_SIGNALS:
        signal.signal(number, signal.SIG_IGN)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, _GROUP_SIGNALS)
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    if os.getppid() != parent:
        os._exit(1)

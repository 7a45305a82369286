"""Shared memory with no name."""

import os

from ssdserve.server.ipc.shared_memory import map_shared, nameless_file


def test_it_needs_no_memfd_create_in_python_and_no_child_inherits_it(monkeypatch):
    monkeypatch.delattr(os, "memfd_create", raising=False)
    with os.fdopen(nameless_file(5), "rb") as file:
        map_shared(file.fileno()).memory[1] = 7
        assert (file.read(), os.get_inheritable(file.fileno())) == (b"\0\7\0\0\0", False)

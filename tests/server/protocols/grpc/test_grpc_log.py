"""A call that ends just as it is answered is no fault of the server's."""

import logging

import grpc
import pytest

import ssdserve.server.protocols.grpc.workarounds  # noqa: F401


@pytest.mark.parametrize(
    ("error", "logged"), [(grpc.aio.InternalError("execute_batch"), False), (KeyError(), True)]
)
def test_only_other_errors_of_a_handler_are_logged(error, logged, caplog):
    logging.getLogger("grpc._cython.cygrpc").error("raised by servicer method", exc_info=error)
    assert bool(caplog.records) == logged

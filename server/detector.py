"""Detection in this process, with no server."""

import os
import weakref
from typing import get_args

from ssdserve.calls.methods import Caller
from ssdserve.errors import SetupError
from ssdserve.gpu.device import UseGpu
from ssdserve.limits import Limits
from ssdserve.models.catalogue import resolve_model
from ssdserve.schema.model_spec import Engine
from ssdserve.server.in_process.pipeline import LocalPipeline
from ssdserve.server.in_process.transport import LocalTransport
from ssdserve.server.settings import PipelineSettings

NETWORK_RUNS = 4  # the worker shares the GIL with the caller, so it gets larger batches
# Callers' threads wait for their own calls, which bounds the queue: nothing need be refused.
_LIMITS = Limits(
    max_request_bytes=1 << 50,
    max_queued_images=1 << 30,
    max_queued_bytes=1 << 50,
    max_reply_bytes=1 << 50,
)
_GPU_USERS: set[int] = set()  # process ids, which a forked child inherits


class Detector(Caller):
    """The same pipeline and results as a server, and the same methods as a `Client`. Threads may
    share one, and share its batches."""

    def __init__(
        self,
        model: str | os.PathLike[str] | None = None,
        *,
        use_gpu: UseGpu = "optional",
        engine: Engine = "auto",
    ) -> None:
        """`model` is a bundle, a folder of bundles or a catalogue name."""
        if engine not in get_args(Engine):
            raise SetupError(f"engine is {engine!r}; choose from {', '.join(get_args(Engine))}")
        if use_gpu != "no" and _GPU_USERS - {os.getpid()}:
            raise SetupError(
                "this process was forked after a Detector had opened the GPU, and CUDA cannot be "
                "used after that. Fork first, or use multiprocessing's 'spawn' method"
            )
        path = resolve_model(None if model is None else os.fspath(model))
        settings = PipelineSettings(_LIMITS, engine, network_runs=NETWORK_RUNS)
        pipeline = LocalPipeline([path], None, use_gpu, settings)
        self.gpu = pipeline.device.index  # CUDA's number for its card; None on the CPU
        if self.gpu is not None:
            _GPU_USERS.add(os.getpid())
        super().__init__(transport := LocalTransport(pipeline))
        # One that is dropped unclosed, as when a notebook's cell runs again, frees its GPU memory.
        weakref.finalize(self, transport.stop).atexit = False

from cupy.cuda import driver, memory, nvrtc, runtime
from cupy.cuda.device import Device
from cupy.cuda.memory import (
    Memory,
    MemoryPointer,
    MemoryPool,
    UnownedMemory,
    alloc,
    alloc_pinned_memory,
)
from cupy.cuda.stream import (
    Event,
    ExternalStream,
    Graph,
    Stream,
    get_current_stream,
    get_elapsed_time,
)

__all__ = [
    "Device",
    "Event",
    "ExternalStream",
    "Graph",
    "Memory",
    "MemoryPointer",
    "MemoryPool",
    "Stream",
    "UnownedMemory",
    "alloc",
    "alloc_pinned_memory",
    "driver",
    "get_current_stream",
    "get_elapsed_time",
    "memory",
    "nvrtc",
    "runtime",
]

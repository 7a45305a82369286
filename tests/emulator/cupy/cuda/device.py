"""One small card of compute capability 8.0."""

from cupy.cuda import runtime


class Device:
    compute_capability = "80"
    pci_bus_id = "0000:00:00.0"

    def __init__(self, device=None):
        self.id = int(device or 0)

    def __enter__(self):
        return self.use()

    def __exit__(self, *_):
        pass

    @property
    def attributes(self):
        properties = runtime.getDeviceProperties(self.id)
        return {
            "MultiProcessorCount": properties["multiProcessorCount"],
            "MaxSharedMemoryPerBlock": properties["sharedMemPerBlock"],
            "MaxSharedMemoryPerBlockOptin": properties["sharedMemPerBlockOptin"],
            "MaxSharedMemoryPerMultiprocessor": properties["sharedMemPerMultiprocessor"],
            "MaxThreadsPerBlock": 1024,
            "MaxThreadsPerMultiProcessor": 2048,
            "WarpSize": 32,
        }

    @property
    def mem_info(self):
        return runtime.memGetInfo()

    def use(self):
        runtime.setDevice(self.id)
        return self

    def synchronize(self):
        runtime.deviceSynchronize()

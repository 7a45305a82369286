"""Spares a caller's process the page faults of copying megabytes for each request."""


def raise_trim_threshold() -> None:
    """glibc returns freed memory to the kernel once there is twice as much of it as the largest
    block that it has freed, up to 32 MiB (see M_MMAP_THRESHOLD in `man mallopt`). A request and
    gRPC's copy of it are just that much, so each would fault in all its pages again. Freeing one
    large block, which is never touched, ends that and overrides no setting of the caller's."""
    bytes(31 << 20)

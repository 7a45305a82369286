"""A set of millions of ids, in about 20 bytes each."""

from collections import defaultdict

from xxhash import xxh3_128_digest


class IdSet:
    """Keeps 128-bit digests end to end, in buckets by their first two bytes."""

    def __init__(self) -> None:
        self._buckets: defaultdict[bytes, bytearray] = defaultdict(bytearray)

    def add(self, id: str) -> bool:
        """Whether it is new."""
        digest = xxh3_128_digest(id.encode(errors="surrogatepass"))
        if digest in (bucket := self._buckets[digest[:2]]):
            return False
        bucket += digest
        return True

    def __contains__(self, id: str) -> bool:
        digest = xxh3_128_digest(id.encode(errors="surrogatepass"))
        return digest in self._buckets.get(digest[:2], b"")

"""One run of `detect`: photos are read and detected in, and their pictures are saved."""

import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from pathlib import Path

from ssdserve.scripts.archive.detecting import Group, Request
from ssdserve.scripts.archive.listing import Listing, no_photo
from ssdserve.scripts.archive.reading import Reader
from ssdserve.scripts.output.signed_pictures import Kind
from ssdserve.scripts.output.terminal import note
from ssdserve.system.progress import with_progress


class Run:
    def __init__(self, sources: Sequence[str], folders: Mapping[Kind, Path]) -> None:
        """Starts to list, and raises if there is nothing to read. `folders` are for pictures."""
        self.sources = sources
        self.folders = folders
        self.listing = Listing(sources, list(folders.values()))
        self.photos = self.failures = 0

    def reader(self, request: Request, is_wanted: Callable[[str], bool] = lambda _: True) -> Reader:
        limits = request.detector.list_models().limits
        return Reader(self.listing.left_out, limits.max_image_bytes, bool(self.folders), is_wanted)

    def groups(
        self, request: Request, reader: Reader, progress: bool = True, retry: bool = False
    ) -> Iterator[Group]:
        """A group's pictures have been saved by the time it is given."""
        listing, pictures = self.listing, None
        if self.folders:
            from ssdserve.scripts.archive.pictures import Pictures  # loads Pillow

            pictures = Pictures(self.folders, self.sources, request.detector.list_models().limits)

        def total() -> int | None:
            return reader.expected(listing.photos, listing.archives) if listing.complete else None

        groups = request.groups(reader.photos(listing))
        with closing(reader), _short_turns():
            for photos, results in with_progress(groups, total, progress, size=lambda g: len(g[0])):
                if retry:
                    request.try_again(photos, results)
                self.photos += len(results)
                self.failures += sum(result.error is not None for result in results)
                self.failures += pictures.add(photos, results) if pictures else 0
                yield photos, results
        if not self.photos:
            raise no_photo(self.sources, listing.left_out)
        if left_out := str(listing.left_out):
            note(left_out)


@contextmanager
def _short_turns() -> Iterator[None]:
    """While this thread writes results, the one that feeds the GPU would wait 5 ms for its turn."""
    before = sys.getswitchinterval()
    sys.setswitchinterval(0.0001)
    try:
        yield
    finally:
        sys.setswitchinterval(before)

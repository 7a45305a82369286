"""One run of `detect`: photos are read and detected in, and their pictures are saved."""

import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from ssdserve.errors import SetupError
from ssdserve.results import ResultBatch
from ssdserve.scripts.archive import redaction
from ssdserve.scripts.archive.detecting import Query, each_done
from ssdserve.scripts.archive.listing import Listing, no_photo
from ssdserve.scripts.archive.reading import PhotoGroup, PhotoReader, ReadArchive
from ssdserve.scripts.output.json_lines import lines_of
from ssdserve.scripts.output.signed_pictures import Kind
from ssdserve.scripts.output.terminal import TABLE_HEADER, note, table_rows
from ssdserve.system.progress import with_progress

if TYPE_CHECKING:
    from ssdserve.scripts.archive.pictures import Made


class Run:
    def __init__(self, sources: Sequence[str], folders: Mapping[Kind, Path]) -> None:
        """Starts to list, and raises if there is nothing to read. `folders` are for pictures."""
        redaction.check_folders(folders)
        self.sources = sources
        self.folders = folders
        self.listing = Listing(sources, list(folders.values()))
        self.photos = self.failures = 0

    def print(self, query: Query, as_json: bool = False) -> None:
        if sys.stdout is None and not self.folders:
            raise SetupError("standard output is closed, so the results have nowhere to go")
        header = "" if as_json else f"{TABLE_HEADER}\n"
        # Rows that scroll up a terminal are progress enough, and would tear the bar.
        for _, batch in self.results(query, progress=not (sys.stdout and sys.stdout.isatty())):
            if len(batch):
                text = lines_of(batch).decode() if as_json else "".join(map(table_rows, batch))
                print(end=header + text, flush=True)
                header = ""

    def results(
        self,
        query: Query,
        progress: bool = True,
        is_wanted: Callable[[str], bool] = lambda _: True,
        finished: Mapping[str, ReadArchive] = {},
    ) -> Iterator[tuple[PhotoGroup, ResultBatch]]:
        """In order. A group's pictures have been saved by the time it is given."""
        listing, pictures, limits = self.listing, None, query.server.limits
        size, ahead = query.group_photos, query.groups_ahead
        if self.folders:
            from ssdserve.scripts.archive.pictures import Pictures  # loads Pillow

            pictures = Pictures(self.folders, self.sources, limits)
            size, ahead = pictures.group_photos, pictures.groups_ahead
        reader = PhotoReader(listing.left_out, limits.max_image_bytes, size, is_wanted, finished)
        detect = redaction.search if "redacted" in self.folders else Query.results

        def work(group: PhotoGroup) -> tuple[ResultBatch, list["Made"]]:
            batch = detect(query, group.ids, contents := group.read())
            return batch, pictures.make(contents, batch) if pictures else []

        def total() -> int | None:
            return reader.expected(listing.photos, listing.archives) if listing.complete else None

        done = each_done(reader.groups(listing), work, ahead, query.bytes_ahead)
        for group, (batch, made) in with_progress(
            done, total, progress, size=lambda d: len(d[0].ids)
        ):
            self.photos += len(batch)
            self.failures += len(batch.errors) + (pictures.save(made) if pictures else 0)
            yield group, batch
        if not self.photos:
            raise no_photo(self.sources, listing.left_out)
        if left_out := str(listing.left_out):
            note(left_out)

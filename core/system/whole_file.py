"""Writing a file whole or not at all."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

from ssdserve.errors import SetupError


@contextmanager
def staged(path: Path) -> Iterator[Path]:
    """A place to write, which becomes `path` only if the block ends well.

    It has neither the name nor the suffix of `path`, so what a kill leaves does not look whole.
    """
    if path.is_char_device() or path.is_fifo():  # such as /dev/stdout: there is nothing to lose
        yield path
        return
    target = path.resolve()  # a link stays a link
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        staging = TemporaryDirectory(prefix=".partial-", dir=target.parent)
    except OSError as error:
        raise SetupError(f"cannot write in {path.parent}: {error.strerror}") from error
    with staging as folder:
        yield (written := Path(folder, "output.partial"))
        put_in_place(written, target)


def put_in_place(written: Path, target: Path) -> None:
    """Renames a finished file once it is on the disk. A private file stays private."""
    if written.is_file():
        with written.open("r+b") as file:
            os.fsync(file.fileno())
        if target.is_file():
            shutil.copymode(target, written)
    written.replace(target)

"""Writing a file whole or not at all."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

from ssdserve.errors import SetupError


@contextmanager
def staged(path: Path) -> Iterator[Path]:
    """A place to write, which becomes `path` only if the block ends well."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        staging = TemporaryDirectory(prefix=".partial-", dir=path.parent)
    except OSError as error:
        raise SetupError(f"cannot write in {path.parent}: {error.strerror}") from error
    with staging as folder:
        yield Path(folder) / path.name
        (Path(folder) / path.name).replace(path)

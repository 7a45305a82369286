"""Buckets and web servers, through fsspec. Only commands use this: a server never opens a URL.

A failure that may pass is a retryable DetectError, a missing file is `unreadable_file`, and a
missing extra or credential is a SetupError.
"""

import logging
import random
import re
import time
from collections.abc import Callable, Iterator
from functools import cache
from pathlib import Path
from typing import Any, TypeVar

from ssdserve.errors import DetectError, ErrorCode, SetupError
from ssdserve.scripts.data.names import is_http, without_password
from ssdserve.scripts.output.terminal import plain

T = TypeVar("T")
_Page = tuple[list[str], str | None]  # keys, and the token that asks for the next page

THREADS = 32
PAUSES = (0.2, 1.0, 3.0)  # seconds before each further attempt
_SILENCE_SECONDS = 30
_AS_STORED = {"Accept-Encoding": "identity"}  # so that offsets count the file's own bytes
_GOOGLE = "set GOOGLE_APPLICATION_CREDENTIALS, or run `gcloud auth application-default login`"
_CREDENTIALS = {
    "s3": "set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or AWS_PROFILE; "
    "for a public bucket, FSSPEC_S3_ANON=true",
    "gs": _GOOGLE,
    "gcs": _GOOGLE,
}


def video_error() -> DetectError:
    return DetectError(ErrorCode.NOT_AN_IMAGE, "this is a video; use `ssdserve video`")


def file_system(url: str) -> Any:
    return _file_system(_scheme(url))


def read(url: str, start: int, end: int) -> bytes:
    """Fewer bytes where the file ends sooner."""
    if is_http(url):
        return _attempt(url, _read_http, url, start, end, bool(start))
    return _attempt(url, _read_object, url, start, end)


def size_if_seekable(url: str) -> int | None:
    """None for a web server that will send only the whole file."""
    if is_http(url) and len(_attempt(url, _read_http, url, 0, 1, True)) != 1:
        return None
    size: int | None = _attempt(url, file_system(url).size, url)
    return size


def download(url: str, path: Path) -> None:
    _attempt(url, file_system(url).get_file, url, str(path))


def below(folder: str) -> Iterator[str]:
    """The paths of its files, relative to it. `folder` ends in a slash."""
    system, scheme = file_system(folder), _scheme(folder)
    bucket, _, prefix = folder.partition("://")[2].partition("/")
    try:
        if scheme not in ("s3", "gs", "gcs"):
            top = f"{system._strip_protocol(folder).rstrip('/')}/"
            paths = _attempt(folder, system.find, folder)
            yield from (p[len(top) :] for p in paths if p.startswith(top) and p[-1] != "/")
            return
        # A page at a time, because `find` would hold a kilobyte for each of millions of keys.
        list_page, token = _s3_page if scheme == "s3" else _google_page, None
        while True:
            keys, token = _attempt(folder, list_page, system, bucket, prefix, token)
            yield from (key[len(prefix) :] for key in keys if key[-1] != "/")
            if not token:
                return
    except DetectError as error:
        raise SetupError(error.message) from error


def matching(pattern: str) -> Iterator[str]:
    """`*` stands for any part of one name, and `**` for any folders."""
    from fsspec.utils import glob_translate

    folder = pattern[: pattern.rindex("/", 0, pattern.index("*")) + 1]
    wanted = re.compile(glob_translate(pattern.removeprefix(folder)))
    found = None
    for found in filter(wanted.match, below(folder)):
        yield folder + found
    if found is None:
        raise SetupError(f"nothing matches {without_password(pattern)}")


def _s3_page(system: Any, bucket: str, prefix: str, token: str | None) -> _Page:
    more = {"ContinuationToken": token} if token else {}
    page = system.call_s3("list_objects_v2", Bucket=bucket, Prefix=prefix, **more)
    return [entry["Key"] for entry in page.get("Contents", ())], page.get("NextContinuationToken")


def _google_page(system: Any, bucket: str, prefix: str, token: str | None) -> _Page:
    page = system.call("GET", "b/{}/o", bucket, prefix=prefix, pageToken=token, json_out=True)
    return [entry["name"] for entry in page.get("items", ())], page.get("nextPageToken")


def _scheme(url: str) -> str:
    return url.partition("://")[0].lower()


@cache
def _file_system(scheme: str) -> Any:
    try:
        import fsspec

        settings: dict[str, Any] = {}
        if scheme in ("http", "https"):
            from aiohttp import ClientTimeout

            patience = ClientTimeout(sock_connect=_SILENCE_SECONDS, sock_read=_SILENCE_SECONDS)
            session = {"timeout": patience, "trust_env": True, "headers": _AS_STORED}
            settings = {"client_kwargs": session}
        elif scheme == "s3":
            own = fsspec.config.conf.get("s3", {}).get("config_kwargs", {})
            settings = {"config_kwargs": {"max_pool_connections": THREADS, **own}}
        logging.getLogger("gcsfs").setLevel(logging.CRITICAL)  # it logs each error that it raises
        return fsspec.filesystem(scheme, **settings)
    except ImportError as error:
        advice = "pip install 'ssdserve[cloud]'"
        raise SetupError(f"{scheme}:// needs the extra `cloud`: {advice} ({error})") from error
    except Exception as error:  # each of fsspec's back ends has errors of its own
        raise SetupError(f"cannot read {scheme}:// URLs: {error}") from error


def _read_object(url: str, start: int, end: int) -> bytes:
    system = file_system(url)
    try:
        return system.cat_file(url, start=start, end=end)
    except OSError as error:
        if "range" in str(error).lower() and system.size(url) == 0:  # no range fits an empty one
            return b""
        raise


def _read_http(url: str, start: int, end: int, ranged: bool) -> bytes:
    """As a stream, because a reply need have no end. Empty if a range was not honoured."""
    headers = {"Range": f"bytes={start}-{end - 1}"} if ranged else {}
    # Any size spares fsspec a request to find it out.
    with file_system(url).open(url, block_size=0, size=end, headers=headers) as file:
        if file.r.content_type == "multipart/x-mixed-replace":
            raise video_error()
        if ranged and file.r.status != 206:
            return b""
        parts, left = [], end - start
        while left and (part := file.read(left)):
            parts.append(part)
            left -= len(part)
        return b"".join(parts)


def _attempt(url: str, function: Callable[..., T], *arguments: Any) -> T:
    pauses = iter(PAUSES)
    while True:
        try:
            return function(*arguments)
        except (DetectError, SetupError):
            raise
        except Exception as cause:  # each of fsspec's back ends has errors of its own
            error, passing = _diagnosis(url, cause)
            if not passing or (pause := next(pauses, None)) is None:
                raise error from None
        time.sleep(pause * random.uniform(0.5, 1))


def _diagnosis(url: str, cause: BaseException) -> tuple[Exception, bool]:
    """The error to raise, and whether another attempt at once could succeed."""
    if is_http(url) and isinstance(cause, FileNotFoundError):
        cause = cause.__cause__ or cause  # fsspec's `size` calls every failure that
    status = getattr(cause, "status", None) or getattr(cause, "code", None)
    kind = type(cause).__name__
    text = f"HTTP status {status}" if is_http(url) and status else str(cause) or kind
    fact = plain(f"cannot read {url}: {text}".replace(url, without_password(url)))
    advice = _CREDENTIALS.get(_scheme(url), "check the credentials")
    if "Credential" in kind or "Profile" in kind or "Token" in kind:
        return SetupError(f"{fact}; {advice}"), False
    if isinstance(cause, FileNotFoundError):
        missing = plain(f"cannot read {without_password(url)}: it does not exist")
        return DetectError(ErrorCode.UNREADABLE_FILE, missing), False
    if is_http(url):
        refused = status in range(400, 500) and status not in (408, 429)
        if refused or isinstance(cause, ValueError):
            return DetectError(ErrorCode.UNREADABLE_FILE, fact), False
    # Never recorded as the photo's own fault: the credentials may just have expired.
    elif isinstance(cause, PermissionError) or status in (401, 403) or "Forbidden" in text:
        return DetectError(ErrorCode.UNAVAILABLE, f"{fact}; {advice}"), False
    return DetectError(ErrorCode.UNAVAILABLE, fact), True

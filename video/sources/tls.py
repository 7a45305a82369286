"""Which certificates a camera may show, and fetching HLS over HTTPS with them checked."""

import os
import socket
import ssl
from contextlib import suppress
from io import BytesIO
from urllib.parse import urlsplit

import certifi
import requests

from ssdserve.errors import DetectError, ErrorCode
from ssdserve.video.cameras import Camera, url_of

_PORTS = {"https": 443, "rtsps": 322}


def authorities_of(camera: Camera) -> str | None:
    """A PEM file, or None if the camera is not to be verified. PyAV's wheels look for the system's
    authorities where only Red Hat keeps them."""
    if camera.verify is False:
        return None
    return os.fspath(camera.ca or ssl.get_default_verify_paths().cafile or certifi.where())


def tls_options(camera: Camera) -> dict[str, str]:
    """For FFmpeg, whose default differs from one version to the next."""
    file = authorities_of(camera)
    return {"tls_verify": "1", "ca_file": file} if file else {"tls_verify": "0"}


def check_certificate(camera: Camera, timeout: float) -> None:
    """Raises if the camera's certificate is refused, which FFmpeg reports as any I/O error."""
    if (file := authorities_of(camera)) is None:
        return
    context = ssl.create_default_context(cafile=file)
    context.verify_flags &= ~ssl.VERIFY_X509_STRICT  # no stricter than FFmpeg
    with suppress(OSError, ValueError):
        url = urlsplit(url_of(camera))
        with socket.create_connection(
            (url.hostname, url.port or _PORTS[url.scheme]), timeout
        ) as tcp:
            try:
                context.wrap_socket(tcp, server_hostname=url.hostname).close()
            except ssl.SSLCertVerificationError as error:
                raise _refusal(error) from None


def _refusal(error: ssl.SSLCertVerificationError) -> DetectError:
    return DetectError(
        ErrorCode.UNAUTHENTICATED,
        f"its TLS certificate was refused ({error.verify_message.rstrip('.')}); to trust a private "
        "one, name its PEM file with --camera-ca, or as the camera's `ca`",
    )


class HlsFetcher:
    """Fetches playlists and segments for FFmpeg, as `av.open`'s `io_open`.

    FFmpeg gives its TLS options to the first playlist alone. So version 8 verifies no segment, and
    version 9 trusts none. This can go once `ffio_copy_url_options` copies `ca_file`.
    """

    def __init__(self, camera: Camera, timeout: float) -> None:
        self._session, self._timeout = requests.Session(), timeout
        self._verify = authorities_of(camera) or False
        self._failed = False

    def final_url(self, url: str) -> str:
        """After redirects, since the addresses in a playlist count from there."""
        return self._get(url, {}).url

    def __call__(self, url: str, _flags: int, options: dict[str, str]) -> BytesIO:
        """FFmpeg goes on asking after a failure, and PyAV would print each error but the last."""
        if self._failed:
            return BytesIO()
        self._failed = True
        data = self._fetch(url, options)
        self._failed = False
        return BytesIO(data)

    def close(self) -> None:
        self._session.close()

    def _fetch(self, url: str, options: dict[str, str]) -> bytes:
        if url.startswith("crypto"):
            raise DetectError(ErrorCode.UNSUPPORTED_IMAGE, "its HLS segments are encrypted")
        if "end_offset" not in options:
            return self._get(url, {}).content
        first, end = int(options["offset"]), int(options["end_offset"])
        response = self._get(url, {"Range": f"bytes={first}-{end - 1}"})
        whole = response.status_code != requests.codes.partial_content
        return response.content[first:end] if whole else response.content

    def _get(self, url: str, headers: dict[str, str]) -> requests.Response:
        """Its errors leave out the URL, which may hold a password."""
        try:
            response = self._session.get(
                url, headers=headers, verify=self._verify, timeout=self._timeout
            )
        except requests.RequestException as error:
            cause: BaseException = error
            while cause.__context__ is not None:
                cause = cause.__context__
            if isinstance(cause, ssl.SSLCertVerificationError):
                raise _refusal(cause) from None
            message = getattr(cause, "strerror", None) or type(error).__name__
            raise DetectError(ErrorCode.UNAVAILABLE, message) from None
        if not response.ok:
            code = (
                ErrorCode.UNAVAILABLE if response.status_code >= 500 else ErrorCode.UNREADABLE_FILE
            )
            raise DetectError(code, f"Server returned {response.status_code} {response.reason}")
        return response

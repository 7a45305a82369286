"""Tokens and certificates, read whole at the start and at each reload.

Front ends get the content, not the paths, so one that restarts never meets a half-written file.
"""

import codecs
import os
import re
import ssl
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

from ssdserve.errors import SetupError

_VARIABLE = "SSDSERVE_TOKEN"
# A space is refused: a phrase must not pass for short tokens that anyone can guess.
_ONE_WORD = re.compile("[!-~]+")
_ONE_TOKEN = "must be one token, in ASCII with no spaces"
# The structure of INI, YAML, JSON, XML and other languages' comments, which anyone can guess.
_MARKUP = re.compile(
    r"""(//|/\*|--|::|\*\*|==|[;\[<{("'`]).*  # a comment, heading or quotation begins
    | .*[:,\[{(]                             # a key or a list goes on
    | [A-Za-z_]{1,15}=                       # a variable with no value; base64 keys are longer
    | [^A-Za-z0-9]+                          # a rule or a bracket""",
    re.VERBOSE,
)


@dataclass(frozen=True)
class Certificates:
    """As PEM."""

    chain: bytes
    key: bytes = field(repr=False)
    client_ca: bytes | None = None

    def context(self) -> ssl.SSLContext:
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        with _as_file(self.chain) as chain, _as_file(self.key) as key:
            context.load_cert_chain(chain, key, password="")  # never prompt
        if self.client_ca is not None:
            with _as_file(self.client_ca) as authorities:
                context.load_verify_locations(authorities)
            context.verify_mode = ssl.CERT_REQUIRED
        return context


@dataclass(frozen=True)
class Credentials:
    tokens: tuple[str, ...] = field(default=(), repr=False)
    certificates: Certificates | None = None
    closed: bool = False  # to every caller, since the file of client authorities is unusable


def read_authorities(file: Path) -> bytes:
    authorities = _read(file)
    try:
        with _as_file(authorities) as path:
            ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER).load_verify_locations(path)
    except ssl.SSLError as error:
        raise SetupError(f"{file} holds no PEM certificate of an authority: {error}") from error
    return authorities


def read_certificates(chain: Path, key: Path) -> Certificates:
    certificates = Certificates(_read(chain), _read(key))
    try:
        certificates.context()
    except ssl.SSLError as error:
        raise SetupError(f"the TLS files are not a PEM certificate and its key: {error}") from error
    return certificates


def read_tokens(file: Path) -> tuple[tuple[str, ...], list[str]]:
    """The file's tokens and its faults. A bad line costs only itself, and is never quoted."""
    try:
        lines = _read(file).splitlines()
    except SetupError as error:
        return (), [str(error)]
    tokens, faults = [], []
    for number, line in enumerate((line.strip().decode(errors="replace") for line in lines), 1):
        if not line or line.startswith("#"):
            continue
        if not _ONE_WORD.fullmatch(line):
            faults.append(f"line {number} of {file} {_ONE_TOKEN}")
        elif _MARKUP.fullmatch(line):
            cause = "looks like a heading, a comment or punctuation, not a token"
            faults.append(f"line {number} of {file} {cause}. Start a comment with #")
        else:
            tokens.append(line)
    return tuple(tokens), faults if tokens or faults else [f"{file} holds no token"]


def environment_tokens() -> tuple[str, ...]:
    if (text := os.environ.get(_VARIABLE)) is None:
        return ()
    if not text.strip():  # as a secret that failed to load leaves it
        raise SetupError(f"{_VARIABLE} is empty: give it a token, or unset it")
    tokens = tuple(filter(None, map(str.strip, text.splitlines())))
    if not all(map(_ONE_WORD.fullmatch, tokens)):
        raise SetupError(f"{_VARIABLE} {_ONE_TOKEN}")
    return tokens


def _read(path: Path) -> bytes:
    try:
        return path.read_bytes().removeprefix(codecs.BOM_UTF8)  # gRPC takes no PEM with one
    except OSError as error:
        raise SetupError(f"cannot read {path}: {error.strerror}") from error


@contextmanager
def _as_file(content: bytes) -> Iterator[str]:
    """`ssl` takes only paths. On Linux this one leads to memory, and no folder need be writable."""
    in_memory = hasattr(os, "memfd_create")
    with (
        os.fdopen(os.memfd_create("pem"), "w+b") if in_memory else tempfile.TemporaryFile() as file
    ):
        file.write(content)
        file.seek(0)
        yield f"/dev/fd/{file.fileno()}"

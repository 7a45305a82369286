"""Who may call."""

import hashlib
import hmac
import os
import re
from collections.abc import Iterable

from ssdserve.errors import DetectError, ErrorCode, SetupError


class Tokens:
    """With no tokens, anyone may call."""

    def __init__(self, tokens: Iterable[str]) -> None:
        self._digests = [_digest(token) for token in tokens]

    def __bool__(self) -> bool:
        return bool(self._digests)

    def check(self, token: str) -> None:
        # Digests have one length, and every one is compared: the time tells nothing.
        given = _digest(token)
        if self._digests and not sum(hmac.compare_digest(given, known) for known in self._digests):
            cause = "is wrong" if token else "is missing: send `authorization: Bearer TOKEN`"
            raise DetectError(ErrorCode.UNAUTHENTICATED, f"the token {cause}")


def bearer_token(authorization: str) -> str:
    scheme, _, token = authorization.partition(" ")
    return token.strip() if scheme.lower() == "bearer" else ""


def _digest(token: str) -> bytes:
    return hashlib.sha256(token.encode(errors="surrogateescape")).digest()


def parse_tokens(text: str, source: object) -> list[str]:
    """A space is refused: a comment or a phrase must not pass for a token that anyone can guess."""
    tokens = [line.strip() for line in text.split("\n") if line.strip()]
    if not all(re.fullmatch("[!-~]+", token) for token in tokens):
        raise SetupError(f"{source} must hold one token a line, in ASCII with no spaces")
    return tokens


def environment_tokens() -> list[str]:
    return parse_tokens(os.environ.get("SSDSERVE_TOKEN", ""), "SSDSERVE_TOKEN")

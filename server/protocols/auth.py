"""Who may call."""

import hashlib
import hmac
from collections.abc import Iterable

from ssdserve.errors import DetectError, ErrorCode


class Tokens:
    """The flags say whether a token is `required`. If one is and there is none, nobody may call."""

    def __init__(self, tokens: Iterable[str], *, required: bool) -> None:
        self._digests = [_digest(token) for token in tokens]
        self._required = required
        self._closed = False
        self.version = 0  # tells a stream that its token has to be checked again

    def __bool__(self) -> bool:
        return self._required or self._closed

    def replace(self, tokens: Iterable[str], closed: bool) -> None:
        self._digests = [_digest(token) for token in tokens]
        self._closed = closed
        self.version += 1

    def check(self, token: str) -> None:
        if self._closed:
            raise DetectError(ErrorCode.UNAUTHENTICATED, "the server's --tls-client-ca is unusable")
        # Digests have one length, and every one is compared: the time tells nothing.
        given = _digest(token)
        if self._required and not sum(hmac.compare_digest(given, known) for known in self._digests):
            cause = "is wrong" if token else "is missing: send `authorization: Bearer TOKEN`"
            raise DetectError(ErrorCode.UNAUTHENTICATED, f"the token {cause}")


def bearer_token(authorization: str) -> str:
    scheme, _, token = authorization.partition(" ")
    return token.strip() if scheme.lower() == "bearer" else ""


def _digest(token: str) -> bytes:
    return hashlib.sha256(token.encode(errors="surrogateescape")).digest()

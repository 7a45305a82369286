"""A URL without its secrets, for ids and messages."""

import hashlib
import os
import re

from ssdserve.scripts.sources.names import CAMERAS, is_http, is_photo, is_url

_PASSWORD = re.compile(r"(?<=://)[^/?#]*@")
# Each kind of signed URL: its signature's parameter, and all the parameters that signing adds.
_SIGNINGS = {
    "x-amz-signature": r"x-amz-.*",
    "x-goog-signature": r"x-goog-.*",
    "x-oss-signature": r"x-oss-(?!process).*",
    "signature": r"signature|expires|policy|key-?(pair-id|name)|\w+access(key)?id|.*security-token",
    "sig": r"sig|s[eiprstv]|s[ip][pr]|s(s|rt|dd|es|[au]+oid|cid)|sk([oti]+d|[tesv])",  # Azure
}
_SECRET_NAME = re.compile(
    r"(.*[^a-z])?(sig|sign|auth|authorization|pass|pwd|jwt|hmac|hdnts|hdnea|session)"
    r"|.*(signature|token|key|secret|password|credentials?)_*"
)
_SECRET_IF_LONG = {"s", "h", "hm", "oh", "md5", "hash", "code"}


def public_name(name: str) -> str:
    """Any source's name as ids and messages give it.

    A password goes, and so does a signature with its expiry, so that a URL that is signed again
    keeps its id. Another secret may be all that tells two photos apart, so it leaves a digest.
    """
    if name.startswith(CAMERAS):  # which take passwords anywhere in a URL
        return f"{name.partition(':')[0]}://..."
    if not is_url(name):
        return name
    name = _PASSWORD.sub("", name, 1)
    address, _, query = name.partition("?")
    if not (query and is_http(name)):
        return name
    fields = [(field.partition("=")[0].lower(), field) for field in query.split("&")]
    added = "|".join(_SIGNINGS[key] for key, _ in fields if key in _SIGNINGS)
    kept = [_masked(key, text) for key, text in fields if not (added and re.fullmatch(added, key))]
    return f"{address}?{'&'.join(kept)}" if kept else address


def without_secrets(message: str) -> str:
    """With the public name of each URL in it."""
    return re.sub(r"https?://[^\s'\"]*[^\s'\":,;]", lambda url: public_name(url[0]), message)


def _masked(key: str, field: str) -> str:
    name, _, value = field.partition("=")
    secret = _SECRET_NAME.fullmatch(key) or (key in _SECRET_IF_LONG and len(value) >= 16)
    if not (secret and value) or value.startswith("~~") or is_photo(value):
        return field
    return f"{name}=~~{hashlib.sha256(os.fsencode(value)).hexdigest()[:16]}"

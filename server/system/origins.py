"""Keeps web pages from using a server that asks for no token.

A page of any site can make its visitor's browser post to localhost, which then carries the site's
`Origin`. The site can also point its own name at 127.0.0.1, and then that name is the `Host`.
"""

import ipaddress
from collections.abc import Collection
from functools import lru_cache
from urllib.parse import urlsplit

from ssdserve.errors import quoted


def foreign_caller(
    host: str | None, origin: str | None, listening_on: str, allowed: Collection[str]
) -> str | None:
    """Why a request with these headers is refused, or None. Beyond loopback a server cannot know
    its own names, so any `Host` passes."""
    if host and is_loopback(listening_on):
        name = name_in(host)
        if not (is_loopback(name) or name in allowed):
            return _refusal("Host", host)
    if origin is None or name_in(origin) in allowed:
        return None
    same = host and origin.lower().partition("://")[2] == host.lower()
    return None if same else _refusal("Origin", origin)


@lru_cache(maxsize=64)
def name_in(address: str) -> str:
    """Of a URL, or of a name and a port. Empty if there is none."""
    try:
        return (urlsplit(address if "//" in address else "//" + address).hostname or "").rstrip(".")
    except ValueError:
        return ""


@lru_cache(maxsize=64)
def is_loopback(name: str) -> bool:
    try:
        address = ipaddress.ip_address(name)
    except ValueError:
        return name == "localhost" or name.endswith(".localhost")
    return (getattr(address, "ipv4_mapped", None) or address).is_loopback


def _refusal(header: str, value: str) -> str:
    return (
        f"the {header} {quoted(value)} is not this server's. If it is a proxy of yours, "
        "start the server with --allow-host NAME, or with a token"
    )

"""The tokens and certificates that front ends are given, at the start and at each reload."""

from dataclasses import replace

from ssdserve.errors import SetupError
from ssdserve.server.settings import Access
from ssdserve.server.system.credentials import (
    Credentials,
    read_authorities,
    read_certificates,
    read_tokens,
)


def first_credentials(access: Access) -> Credentials:
    credentials, faults = reread_credentials(access, Credentials(access.tokens))
    if faults:
        raise SetupError("\n".join(faults))
    return credentials


def reread_credentials(access: Access, old: Credentials) -> tuple[Credentials, list[str]]:
    """Who may call follows from what the files hold now, whichever of them is at fault. Only the
    server's own certificate stays in use if its replacement is unusable."""
    listed, faults = read_tokens(access.token_file) if access.token_file else ((), [])
    certificates, closed = old.certificates, False
    authorities = certificates.client_ca if certificates else None
    try:
        if access.certificate and access.key:
            certificates = read_certificates(access.certificate, access.key)
    except SetupError as error:
        faults.append(str(error))
    try:
        if access.client_ca:
            authorities = read_authorities(access.client_ca)
    except SetupError as error:
        faults.append(str(error))
        closed = True  # gRPC cannot be told to trust no authority
    if certificates:
        certificates = replace(certificates, client_ca=authorities)
    return Credentials(access.tokens + listed, certificates, closed), faults

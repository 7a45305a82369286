"""The tokens and certificates that front ends are given, at the start and at each reload."""

from dataclasses import replace

from ssdserve.errors import SetupError
from ssdserve.server.settings import Access
from ssdserve.server.system.credentials import Credentials, read_certificates, read_tokens


def first_credentials(access: Access) -> Credentials:
    credentials, faults = reread_credentials(access, Credentials(access.tokens))
    if faults:
        raise SetupError("\n".join(faults))
    return credentials


def reread_credentials(access: Access, credentials: Credentials) -> tuple[Credentials, list[str]]:
    """What cannot be read stays as it was. A file left with no token still revokes those it had."""
    faults = []
    if access.token_file:
        try:
            listed = read_tokens(access.token_file)
            credentials = replace(credentials, tokens=access.tokens + listed)
            if not listed:
                faults.append(f"{access.token_file} holds no token")
        except SetupError as error:
            faults.append(str(error))
    if access.certificate and access.key:
        try:
            certificates = read_certificates(access.certificate, access.key, access.client_ca)
            credentials = replace(credentials, certificates=certificates)
        except SetupError as error:
            faults.append(str(error))
    return credentials, faults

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
    """Only the tokens that the file holds now are kept. Unreadable certificates stay in use."""
    faults: list[str] = []
    if access.token_file:
        listed, faults = read_tokens(access.token_file)
        credentials = replace(credentials, tokens=access.tokens + listed)
    if access.certificate and access.key:
        try:
            certificates = read_certificates(access.certificate, access.key, access.client_ca)
            credentials = replace(credentials, certificates=certificates)
        except SetupError as error:
            faults.append(str(error))
    return credentials, faults

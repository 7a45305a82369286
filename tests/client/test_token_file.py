import pytest

from ssdserve import SetupError
from ssdserve.scripts.flags.connection import _token


def test_the_servers_own_file_gives_its_first_token(tmp_path):
    path = tmp_path / "tokens"
    path.write_bytes(b"\xef\xbb\xbf#old-key\r\n\r\n  # too\r\n new-key \r\nother\r\n")
    assert _token(path) == "new-key"
    path.write_text("#old-key\n")
    with pytest.raises(SetupError, match="no token"):
        _token(path)


@pytest.mark.parametrize(
    "token", ["-Zx_9", "/Q+a9w==", "+abc", "_x", "p@ss!w:rd", "a.b.c", "AbcdEfghIjklMnopQrstUvw="]
)
def test_what_generators_make_is_a_token(tmp_path, token):
    (tmp_path / "tokens").write_text(token)
    assert _token(tmp_path / "tokens") == token

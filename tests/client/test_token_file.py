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

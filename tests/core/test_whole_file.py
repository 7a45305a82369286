import pytest

from ssdserve.system.whole_file import staged


def test_a_failure_leaves_the_old_file_and_nothing_else(tmp_path):
    (path := tmp_path / "a").write_text("old")
    with pytest.raises(OSError), staged(path) as temporary:
        temporary.write_text("half")
        raise OSError
    assert (path.read_text(), list(tmp_path.iterdir())) == ("old", [path])


def test_a_file_that_is_being_written_cannot_be_found_by_its_name_or_suffix(tmp_path):
    with staged(path := tmp_path / "a.jpg") as temporary:
        temporary.write_text("half")
        assert not list(tmp_path.rglob("*.jpg"))
    assert list(tmp_path.rglob("*")) == [path]


def test_a_link_stays_a_link_and_a_private_file_private(tmp_path):
    (path := tmp_path / "a").touch(0o600)
    (link := tmp_path / "link").symlink_to(path)
    with staged(link) as temporary:
        temporary.write_text("new")
    assert (link.is_symlink(), path.read_text(), path.stat().st_mode & 0o777) == (
        True,
        "new",
        0o600,
    )

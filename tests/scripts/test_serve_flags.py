"""`ssdserve serve` up to the point where it would start its processes."""

import logging
import re

import pytest
from click.testing import CliRunner

from ssdserve.scripts.commands import serve
from ssdserve.scripts.main import main
from ssdserve.server.serve import warn_if_open
from tests.support.material import ROOT

MANUAL = ROOT / "docs" / "operations.md"


@pytest.fixture
def settings_of(monkeypatch, tiny_model):
    """The settings that flags and variables come to, or else the message."""

    def run(*flags, **env):
        started = []
        monkeypatch.setattr(serve, "serve", started.append)
        env = {"SSDSERVE_MODEL": str(tiny_model), "SSDSERVE_TOKEN": None} | env
        done = CliRunner().invoke(
            main, ["serve", *map(str, flags)], env=env, catch_exceptions=False
        )
        return started[0] if started else done.output

    return run


def another_value(option, file):
    if choices := getattr(option.type, "choices", None):
        return next(choice for choice in choices if choice != option.default)
    return {"boolean": "no", "file": file, "path": file.parent}.get(option.type.name, "65")


@pytest.mark.parametrize("option", serve.command.params, ids=lambda option: option.opts[0])
def test_every_flag_has_a_variable_that_does_the_same_and_is_in_the_manual(option, tmp_path):
    (flag,) = option.opts
    variable = "SSDSERVE_" + flag[2:].upper().replace("-", "_")
    (tmp_path / "file").touch()
    value = str(another_value(option, tmp_path / "file"))
    value = "33" if str(option.default) == value else value

    def parsed(arguments, env):
        with CliRunner().isolation(env=env):
            return serve.command.make_context("serve", arguments).params

    assert (
        parsed([], {variable: value}) == parsed([flag, value], {}) != parsed([], {variable: None})
    )
    assert re.search(f"`{flag}[` ]", MANUAL.read_text())


def test_a_flag_beats_its_variable(settings_of):
    assert settings_of("--port", 1, SSDSERVE_PORT="2").port == 1


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--gpus", "0", "--use-gpu", "no"], "contradict"),
        (["--gpus", "first"], "0,1"),
        (["--hang-timeout", "nan"], "--hang-timeout"),
        (["--drain-timeout", "nan"], "--drain-timeout"),
        (["--tls-cert", __file__], "both"),
        (["--tls-client-ca", __file__], "both"),
        (["--tls-cert", __file__, "--tls-key", __file__], "PEM"),
    ],
)
def test_flags_that_make_no_sense_are_refused(settings_of, flags, words):
    assert words in settings_of(*flags)


@pytest.mark.parametrize(
    "content",
    [b"", b" \n", b"# the cameras\nsecret\n", "secret".encode("utf-16"), b"secret\xc3\xa9"],
)
def test_a_token_file_that_could_be_misread_is_refused_unquoted(settings_of, tmp_path, content):
    (tmp_path / "file").write_bytes(content)
    message = settings_of("--token-file", tmp_path / "file")
    assert "token" in message
    assert "secret" not in message


def test_a_token_with_a_space_is_not_two_short_ones(settings_of):
    assert "token" in settings_of(SSDSERVE_TOKEN="a long phrase")


@pytest.mark.parametrize(
    ("host", "token", "warned"),
    [("0.0.0.0", None, True), ("::", None, True), ("0.0.0.0", "t", False), ("::1", None, False)],
)
def test_listening_beyond_loopback_unguarded_is_warned_of(settings_of, caplog, host, token, warned):
    with caplog.at_level(logging.WARNING):
        warn_if_open(settings_of("--host", host, SSDSERVE_TOKEN=token))
    assert ("no TLS and no token" in caplog.text) == warned

"""`ssdserve serve` up to the point where it would start its processes."""

import re

import pytest
from click.testing import CliRunner

from ssdserve.scripts.commands import serve
from ssdserve.scripts.main import main
from ssdserve.server.serve import refuse_if_open
from ssdserve.server.supervisor.access import first_credentials
from tests.server.protocols.scene import self_signed
from tests.support.material import ROOT

MANUAL = ROOT / "docs" / "operations.md"


@pytest.fixture
def settings_of(monkeypatch, tiny_model):
    """The settings that flags and variables come to, or else the message."""

    def run(*flags, **env):
        started = []

        def start(settings):
            first_credentials(settings.access)
            refuse_if_open(settings)
            started.append(settings)

        monkeypatch.setattr(serve, "serve", start)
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

    words = [flag, value]
    if option.is_flag:
        words, value = [flag], "yes"
    assert parsed([], {variable: value}) == parsed(words, {}) != parsed([], {variable: None})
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
        (["--allow-host", "*"], "whole name"),
        (["--tls-cert", __file__], "both"),
        (["--tls-client-ca", __file__], "both"),
        (["--tls-cert", __file__, "--tls-key", __file__], "PEM"),
    ],
)
def test_flags_that_make_no_sense_are_refused(settings_of, flags, words):
    assert words in settings_of(*flags)


@pytest.mark.parametrize(
    "content",
    [
        b"",
        b" \n",
        b"#secret\n",
        b"secret # the cameras\n",
        "secret".encode("utf-16"),
        b"secret\xc3\xa9",
        *(b"secret\n" + line for line in b"[tokens] //secret ;secret --secret /*secret*/".split()),
        *(b"secret\n" + line for line in b'tokens: TOKENS= "secret", <keys> { } ... ==='.split()),
    ],
)
def test_a_token_file_that_could_be_misread_is_refused_unquoted(settings_of, tmp_path, content):
    (tmp_path / "file").write_bytes(content)
    message = settings_of("--token-file", tmp_path / "file")
    assert "token" in message
    assert "secret" not in message


@pytest.mark.parametrize("token", ["a long phrase", "", " \n"])
def test_a_phrase_or_nothing_is_no_token(settings_of, token):
    assert "Error: SSDSERVE_TOKEN " in settings_of("--allow-anonymous", SSDSERVE_TOKEN=token)


@pytest.mark.parametrize("host", ["0.0.0.0", "::", "192.0.2.1", "0"])
def test_listening_beyond_loopback_needs_a_guard_or_leave(settings_of, tmp_path, host):
    cert, key = self_signed(tmp_path)
    tls = "--host", host, "--tls-cert", cert, "--tls-key", key
    for flags in (("--host", host), tls):
        assert "--allow-anonymous" in settings_of(*flags)
    assert settings_of("--host", host, "--allow-anonymous").host == host
    assert settings_of("--host", host, SSDSERVE_TOKEN="t").host == host
    assert settings_of(*tls, "--tls-client-ca", cert).host == host


@pytest.mark.parametrize("host", ["::1", "127.0.0.2", "localhost"])
def test_loopback_needs_none(settings_of, host):
    assert settings_of("--host", host).host == host

"""The manual's pages on the API and the commands agree with the code."""

import re
from dataclasses import fields, is_dataclass

import pytest

import ssdserve
from ssdserve import DetectError, ErrorCode
from ssdserve.errors import grpc_status
from ssdserve.scripts.main import main
from tests.scripts.commands.test_install import PROJECT
from tests.support.material import ROOT

API, COMMANDS, INSTALL = (
    (ROOT / f"docs/{name}.md").read_text("utf-8") for name in ("api", "commands", "install")
)


def test_every_public_name_is_documented():
    names = set(ssdserve.__all__)
    for kind in (getattr(ssdserve, name) for name in ssdserve.__all__):
        if is_dataclass(kind):
            names |= {field.name for field in fields(kind)}
        if kind not in (ErrorCode, ssdserve.Options, ssdserve.Security):
            names |= set(vars(kind))
    words = set(re.findall(r"\w+", API + (ROOT / "docs/cameras.md").read_text("utf-8")))
    assert {name for name in names if name[0] != "_"} - words == set()


@pytest.mark.parametrize("code", ErrorCode)
def test_every_error_code_is_documented(code):
    status, retryable = re.search(rf"\| `{code}` \|.*\| ?(\w*) \| (\w+) \|", API).groups()
    assert status in ("", grpc_status(code))
    assert (retryable == "yes") == DetectError(code, "").retryable


@pytest.mark.parametrize("name", main.list_commands(None))
def test_every_flag_is_documented_where_its_command_links_to(name):
    page, section = re.search(rf"\[`{name}`\]\(([\w.]*)#?([\w-]*)\)", COMMANDS).groups()
    sections = {part.partition("\n")[0]: part for part in COMMANDS.split("\n## ")}
    text = (ROOT / "docs" / page).read_text("utf-8") if page else sections[section]
    flags = {flag for item in main.get_command(None, name).params for flag in item.opts}
    words = set(re.findall(r"--[\w-]+", text + sections["Shared flags"]))
    assert {flag for flag in flags if flag.startswith("--")} - words == set()


def test_every_extra_is_documented():
    assert [
        extra for extra in PROJECT["optional-dependencies"] if f"`{extra}`" not in INSTALL
    ] == []

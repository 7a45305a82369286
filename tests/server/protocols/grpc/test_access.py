"""TLS, mutual TLS and tokens, in server, client and harness."""

import asyncio
import json
import os
import shutil
import subprocess
import sys

import pytest

from ssdserve import AsyncClient, Client, DetectError, Security
from tests.server.rig import CPU, JPEG, PATIENCE, refusal, request, running

TOKENS = "first-0a1b2c3d", "second-4e5f6a7b", "from-the-environment-8c9d"


@pytest.fixture(scope="module")
def pem(tmp_path_factory):
    """{name: (certificate, key)}. `ca` signed `server` and `client`; nobody signed `stranger`."""
    if not shutil.which("openssl"):
        pytest.skip("needs openssl")
    folder, pairs = tmp_path_factory.mktemp("pem"), {}
    make = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 2"
    for name in ("ca", "stranger", "server", "client"):
        cert, key = pairs[name] = folder / f"{name}.crt", folder / f"{name}.key"
        command = [*make.split(), "-subj", f"/CN={name}", "-out", cert, "-keyout", key]
        if name in ("server", "client"):
            command += ["-CA", pairs["ca"][0], "-CAkey", pairs["ca"][1]]
            command += ["-addext", "subjectAltName=IP:127.0.0.1"]
        subprocess.run(command, check=True, capture_output=True)
    return pairs


def tls_flags(pem):
    return "--tls-cert", pem["server"][0], "--tls-key", pem["server"][1]


@pytest.fixture(scope="module")
def guarded(tmp_path_factory, tiny_model, pem):
    """TLS and tokens. The rig's own channel has no token."""
    folder = tmp_path_factory.mktemp("guarded")
    (folder / "tokens").write_bytes(f"\ufeff{TOKENS[0]}\r\n\r\n {TOKENS[1]}\n".encode())
    flags = "--model", tiny_model, *CPU, *tls_flags(pem), "--token-file", folder / "tokens"
    env = os.environ | {"SSDSERVE_TOKEN": TOKENS[2]}
    with running(folder, *flags, env=env, security=Security(ca=pem["ca"][0])) as rig:
        yield rig


def outcome(rig, security):
    with Client(rig.address, security, retry_seconds=0) as client:
        try:
            return bool(client.detect(JPEG)[0].detections)
        except DetectError as error:
            return error.code


def test_each_token_is_accepted_and_nothing_like_it(guarded, pem):
    def with_token(token):
        return outcome(guarded, Security(ca=pem["ca"][0], token=token))

    assert [with_token(token) for token in TOKENS] == [True] * 3
    wrong = None, TOKENS[0][:-1], TOKENS[0] + "x", TOKENS[0].upper()
    assert {with_token(token) for token in wrong} == {"unauthenticated"}


@pytest.mark.parametrize("header", [None, "", "Bearer", "Bearer ", TOKENS[0], f"Basic {TOKENS[0]}"])
def test_every_method_needs_the_token(guarded, header):
    more = {"metadata": [] if header is None else [("authorization", header)], "timeout": PATIENCE}
    listing = guarded.channel.unary_unary("/ssdserve.v1.Detector/ListModels")
    for call in (
        guarded.stub.Detect.future(request(JPEG), **more),
        guarded.stub.DetectStream(iter([request(JPEG)]), **more),
        listing.future(b"", **more),
    ):
        assert refusal(call)[:2] == ("UNAUTHENTICATED", "unauthenticated")


def test_health_needs_no_token(guarded):
    assert guarded.health() == "SERVING"


def test_tls_is_required_and_verified(guarded, pem):
    for security in (Security(token=TOKENS[0]), Security(ca=pem["stranger"][0], token=TOKENS[0])):
        assert outcome(guarded, security) == "unavailable"


def test_the_asyncio_client(guarded, pem):
    async def call():
        async with AsyncClient(guarded.address, Security(ca=pem["ca"][0], token=TOKENS[1])) as aio:
            return await aio.detect(JPEG)

    assert asyncio.run(call())[0].detections


def test_no_token_is_ever_shown(guarded, pem):
    wrong = "mistyped-1f2e3d"
    for token in (TOKENS[0], wrong):
        outcome(guarded, Security(ca=pem["ca"][0], token=token))
    commands = [word for child in guarded.frontends() for word in child.cmdline()]
    shown = guarded.log_text() + str(guarded.samples()) + str(commands)
    assert "the token is wrong" in shown
    assert not [token for token in (*TOKENS, wrong) if token in shown]


def test_mutual_tls_in_client_and_harness(tmp_path, tiny_model, pem):
    ca = pem["ca"][0]
    flags = "--model", tiny_model, *CPU, *tls_flags(pem), "--tls-client-ca", ca
    env = os.environ | {"SSDSERVE_TOKEN": TOKENS[0]}
    with running(tmp_path, *flags, env=env) as rig:
        pairs = pem["client"], pem["stranger"], (None, None)
        outcomes = [outcome(rig, Security(True, ca, *pair, TOKENS[0])) for pair in pairs]
        assert outcomes == [True, "unavailable", "unavailable"]

        (private,) = {c.laddr for c in rig.frontends()[0].net_connections("unix") if c.laddr}
        local = Client(f"unix-abstract:{private[1:]}", Security(token=TOKENS[0]))
        with local, pytest.raises(DetectError, match="certificate is required"):
            local.detect(JPEG)

        (tmp_path / "a.jpg").write_bytes(JPEG)
        command = [sys.executable, "-m", "ssdserve", "loadtest", tmp_path / "a.jpg"]
        command += ["--server", rig.address, "--ca", ca, "--json", tmp_path / "out.json"]
        command += ["--cert", pem["client"][0], "--key", pem["client"][1], "--processes", "1"]
        command += ["--seconds", "1", "--warmup", "0", "--concurrency", "1", "--connections", "1"]
        subprocess.run(command, env=env, check=True, timeout=PATIENCE)
    (step,) = json.loads((tmp_path / "out.json").read_text())["steps"]
    assert (step["errors"], step["requests"] > 0) == ({}, True)

"""SIGHUP rereads tokens and certificates."""

import queue
import random
import shutil
import signal
from contextlib import suppress

import grpc
import pytest
import requests

from ssdserve import Client, DetectError, Security
from ssdserve.proto.detector_pb2_grpc import DetectorStub
from ssdserve.scripts.local_server import local_server
from tests.server.protocols.scene import metric, self_signed
from tests.server.rig import CPU, JPEG, PATIENCE, children, is_gone, refusal, request, wait_until


class Guarded:
    def __init__(self, server, folder):
        self.server, self.folder = server, folder
        self.cert, self.tokens = folder / "cert", folder / "tokens"

    def reload(self):
        """Whether it succeeded."""

        def counts():
            return [
                metric(self.server, "ssdserve_reloads_total", outcome=o) for o in ("ok", "failed")
            ]

        before = counts()
        self.server.process.send_signal(signal.SIGHUP)
        wait_until(lambda: counts() != before)
        return counts()[0] > before[0]

    def is_ready(self, ca=None):
        url = f"https://{self.server.http_address}/health/ready"
        with suppress(requests.ConnectionError):
            return requests.get(url, verify=str(ca or self.cert)).ok
        return False

    def lets_in(self, token, ca=None):
        """By new connections, on which gRPC and HTTP must agree."""
        ca, headers = ca or self.cert, {"Authorization": f"Bearer {token}"} if token else {}
        try:
            url = f"https://{self.server.http_address}/v1/models"
            by_http = requests.get(url, headers=headers, verify=str(ca)).ok
        except requests.exceptions.SSLError:
            by_http = False
        with Client(self.server.address, Security(ca=ca, token=token), retry_seconds=0) as client:
            try:
                by_grpc = bool(client.list_models())
            except DetectError:
                by_grpc = False
        assert by_http == by_grpc
        return by_grpc


@pytest.fixture(scope="module")
def guarded(tmp_path_factory, tiny_model):
    folder = tmp_path_factory.mktemp("credentials")
    cert, key = self_signed(folder)
    (folder / "tokens").write_text("# the cameras\n#old-key\n  # and a phrase\nfirst\nsecond\n")
    flags = "--model", tiny_model, *CPU, "--frontends", 1, "--http-port", 0, "--metrics-port", 0
    flags += "--tls-cert", cert, "--tls-key", key, "--token-file", folder / "tokens"
    with local_server(*flags) as server:
        yield Guarded(server, folder)


def test_comments_are_no_tokens_and_a_reload_revokes_and_grants(guarded):
    def admitted():
        tokens = None, "#old-key", "old-key", "first", "#first", "second", "third"
        return [token for token in tokens if guarded.lets_in(token)]

    assert admitted() == ["first", "second"]
    guarded.tokens.write_text("#first\nsecond\nthird\n")
    assert guarded.reload() and admitted() == ["second", "third"]
    guarded.tokens.write_text("not a token\nthird\n")
    assert not guarded.reload() and admitted() == ["third"]
    guarded.tokens.unlink()
    assert not guarded.reload() and admitted() == []
    guarded.tokens.write_text("# all revoked\n")
    assert not guarded.reload() and admitted() == []


@pytest.mark.parametrize("seed", range(2))
def test_only_current_tokens_get_in_through_reloads_kills_and_bad_files(guarded, seed):
    chance, known = random.Random(seed), ["alpha", "beta", "gamma"]
    rubbish = ["[tokens]", "//ops", "//alpha", ";beta", "tokens:", "---", "two words", "café"]

    def write(tokens, others):
        lines = chance.sample([*tokens, *others], len(tokens) + len(others))
        guarded.tokens.write_text("\n".join(lines), "utf-8")
        assert guarded.reload() == bool(tokens and not others)

    def replace_the_front_end():
        (frontend,) = children(guarded.server.pid, "frontend")
        frontend.kill()
        wait_until(lambda: is_gone(frontend) and guarded.is_ready())

    def admitted():
        return {token for token in (None, *known, *rubbish[:6]) if guarded.lets_in(token)}

    write([], [])
    replace_the_front_end()
    assert admitted() == set()
    for _ in range(5):
        current = chance.sample(known, chance.randrange(3))
        write(current, chance.sample(rubbish, chance.randrange(3)))
        if chance.random() < 0.3:
            guarded.tokens.unlink()
            assert not guarded.reload()
            current = []
        if chance.random() < 0.4:
            replace_the_front_end()
        assert admitted() == set(current)


def test_a_revoked_token_ends_its_open_stream(guarded):
    guarded.tokens.write_text("camera\nother\n")
    assert guarded.reload()
    security, frames = Security(ca=guarded.cert, token="camera"), queue.Queue()
    with security.channel(guarded.server.address) as channel:
        call = DetectorStub(channel).DetectStream
        stream = call(iter(frames.get, None), metadata=security.metadata, timeout=PATIENCE)
        try:
            for tokens in ("camera", "other"):
                frames.put(request(JPEG))
                assert next(stream).results
                guarded.tokens.write_text(tokens)
                assert guarded.reload()
            frames.put(request(JPEG))
            with pytest.raises(grpc.RpcError):
                next(stream)
        finally:
            frames.put(None)
        assert refusal(stream)[0] == "UNAUTHENTICATED"


def test_a_certificate_is_renewed_and_a_broken_one_never_used(guarded):
    guarded.tokens.write_text("token")
    old, new = guarded.folder / "old", guarded.folder / "new"
    old.write_bytes(guarded.cert.read_bytes())
    self_signed(guarded.folder)
    new.write_bytes(guarded.cert.read_bytes())
    for file in (guarded.cert, guarded.folder / "key"):  # as Notepad saves them
        file.write_text(file.read_text(), "utf-8-sig", newline="\r\n")
    assert guarded.reload()
    assert (guarded.lets_in("token", old), guarded.lets_in("token", new)) == (False, True)

    guarded.cert.write_bytes(old.read_bytes())  # which is not the key's
    assert not guarded.reload() and guarded.lets_in("token", new)
    (frontend,) = children(guarded.server.pid, "frontend")
    frontend.kill()
    wait_until(lambda: is_gone(frontend) and guarded.is_ready(new))
    assert guarded.lets_in("token", new)


def test_a_removed_client_authority_is_never_trusted_again(tmp_path, tiny_model):
    for name in ("first", "second"):
        (tmp_path / name).mkdir()
    pairs = {name: self_signed(tmp_path / name) for name in ("first", "second")}
    (cert, key), authorities = self_signed(tmp_path), tmp_path / "authorities"
    shutil.copy(pairs["first"][0], authorities)
    flags = "--model", tiny_model, *CPU, "--frontends", 1, "--http-port", 0, "--metrics-port", 0
    flags += "--tls-cert", cert, "--tls-key", key, "--tls-client-ca", authorities

    def lets_in(pair):
        by_http = by_grpc = False
        with suppress(requests.ConnectionError):
            url = f"https://{server.http_address}/v1/models"
            by_http = requests.get(url, verify=cert, cert=pair).ok
        security = Security(ca=cert, cert=pair[0], key=pair[1])
        with Client(server.address, security, retry_seconds=0) as client, suppress(DetectError):
            by_grpc = bool(client.list_models())
        assert by_http == by_grpc
        return by_grpc

    def admitted():
        return [name for name, pair in pairs.items() if lets_in(pair)]

    with local_server(*flags) as server:
        reload = Guarded(server, tmp_path).reload
        assert admitted() == ["first"]
        shutil.copy(pairs["second"][0], authorities)
        shutil.copy(pairs["second"][1], key)  # which is not the certificate's
        assert not reload() and admitted() == ["second"]
        authorities.write_text("# all revoked\n")
        assert not reload() and admitted() == []
        shutil.copy(pairs["first"][0], authorities)
        assert not reload() and admitted() == ["first"]

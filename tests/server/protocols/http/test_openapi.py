"""/openapi.json, held to the server by Schemathesis."""

import base64

import pytest
import requests
from hypothesis import HealthCheck, Phase, given, settings

from ssdserve.options import KINDS
from tests.server.protocols import scene
from tests.server.protocols.scene import picture

schemathesis = pytest.importorskip("schemathesis")

TEXT = base64.b64encode(picture()).decode()


@pytest.fixture(scope="module")
def schema(url):
    schemathesis.checks.load_all_checks()
    return schemathesis.openapi.from_url(f"{url}/openapi.json")


def check(case, **more):
    names = "not_a_server_error", "content_type_conformance"
    checks = schemathesis.checks.CHECKS.get_by_names([*names, "response_schema_conformance"])
    reply = case.call(**more)
    # A time-out that the caller chose is the one 5xx that is no fault.
    case.validate_response(reply, checks[reply.status_code == 504 :])
    return reply


def operations(schema):
    return [each.ok() for each in schema.get_all_operations()]


def test_it_is_valid_and_has_every_option(schema):
    schema.validate()
    assert list(schema.raw_schema["components"]["schemas"]["Options"]["properties"]) == list(KINDS)


@pytest.mark.parametrize("mode", ["positive", "negative"])
def test_generated_requests_get_the_replies_described(schema, mode):
    for operation in operations(schema):
        if list(operation.body):

            @settings(
                max_examples=12,
                derandomize=True,
                deadline=None,
                phases=[Phase.generate],
                suppress_health_check=list(HealthCheck),
            )
            @given(operation.as_strategy(schemathesis.GenerationMode(mode)))
            def run(case):
                check(case)

            run()


def test_every_route_succeeds_as_described_and_wants_a_token_as_described(schema, locked_server):
    tensor = {"name": "images", "datatype": "BYTES", "shape": [1], "data": [TEXT]}
    ours = {"images": [TEXT, ""], "options": {"zones": {"all": scene.WHOLE}}}
    for operation in operations(schema):
        path = operation.path
        known = {n: v for n, v in (("model", "tiny"), ("version", "1")) if f"{{{n}}}" in path}
        more = {}
        if ("vision" in path or "picture" in path) and list(operation.body):
            more = {"body": {"image": picture()}, "media_type": "multipart/form-data"}
        elif list(operation.body):
            body = {"inputs": [tensor]} if "infer" in path else ours
            more = {"body": body, "media_type": "application/json"}
        case = operation.Case(path_parameters=known, **more)
        assert check(case).status_code == 200, path
        locked = check(case, base_url=f"http://{locked_server.http_address}")
        assert locked.status_code == (200 if "health" in path else 401), path
        assert (operation.definition.raw.get("security") == []) == ("health" in path)


def test_it_needs_no_token(locked_server):
    assert requests.get(f"http://{locked_server.http_address}/openapi.json").json()["paths"]

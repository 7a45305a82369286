"""Runs a server until it is told to stop."""

import ipaddress
import logging
import resource
from contextlib import ExitStack, suppress
from dataclasses import replace

from ssdserve.models.repository import load_models
from ssdserve.server.settings import ServerSettings
from ssdserve.server.supervisor.supervisor import Supervisor
from ssdserve.server.system.ports import address_of, claim_port
from ssdserve.server.telemetry.logs import configure_logging
from ssdserve.server.telemetry.prometheus import Metrics

log = logging.getLogger(__name__)

_OPEN_FILES = 65_536


def serve(settings: ServerSettings) -> None:
    configure_logging("supervisor", settings.log_level, settings.log_format)
    _allow_many_files()
    models = load_models(settings.models, settings.default_model)
    metrics = Metrics()
    with ExitStack() as claims:
        claim = claims.enter_context(claim_port(settings.host, settings.port))
        host, port, *_ = claim.getsockname()
        settings = replace(settings, host=host, port=port)
        if settings.http_port is not None:
            http_port = claims.enter_context(claim_port(host, settings.http_port)).getsockname()[1]
            settings = replace(settings, http_port=http_port)
            _announce(f"http on {address_of(host, http_port)}")
        if settings.metrics_port is not None:
            _announce(f"metrics on {address_of(host, metrics.serve(host, settings.metrics_port))}")
        warn_if_open(settings)
        supervisor = Supervisor(settings, models, metrics)
        supervisor.run(lambda device: _announce(f"ready on {address_of(host, port)} ({device})"))


def _allow_many_files() -> None:
    """Each connection is one, as is each job that overflows an arena; the usual limit is 1024."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = _OPEN_FILES if hard == resource.RLIM_INFINITY else min(hard, _OPEN_FILES)
    if 0 <= soft < wanted:
        with suppress(ValueError, OSError):  # macOS has a lower ceiling than it states
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))


def _announce(line: str) -> None:
    """On standard output, where a script that gave port 0 can read it."""
    print(line, flush=True)


def warn_if_open(settings: ServerSettings) -> None:
    access = settings.access
    if not (ipaddress.ip_address(settings.host).is_loopback or access.certificate or access.tokens):
        log.warning(
            "listening on %s with no TLS and no token: anyone who can reach it can use it",
            settings.host,
        )

"""Runs a server until it is told to stop."""

import resource
from contextlib import ExitStack, suppress
from dataclasses import replace

from ssdserve.errors import SetupError
from ssdserve.models.bundle.repository import load_models
from ssdserve.server.settings import ServerSettings
from ssdserve.server.supervisor.access import first_credentials
from ssdserve.server.supervisor.supervisor import Supervisor
from ssdserve.server.system.origins import is_loopback
from ssdserve.server.system.ports import address_of, claim_port, resolve
from ssdserve.server.telemetry.endpoint import serve_metrics
from ssdserve.server.telemetry.logs import configure_logging
from ssdserve.server.telemetry.prometheus import Metrics

_OPEN_FILES = 65_536


def serve(settings: ServerSettings) -> None:
    configure_logging("supervisor", settings.log_level, settings.log_format)
    credentials = first_credentials(settings.access)
    refuse_if_open(settings)
    connections = min(settings.max_connections, _allow_many_files() * 3 // 8)
    models = load_models(settings.models, settings.default_model)
    metrics = Metrics()
    with ExitStack() as claims:
        claim = claims.enter_context(claim_port(settings.host, settings.port))
        host, port, *_ = claim.getsockname()
        settings = replace(settings, host=host, port=port, max_connections=connections)
        if settings.http_port is not None:
            http_port = claims.enter_context(claim_port(host, settings.http_port)).getsockname()[1]
            settings = replace(settings, http_port=http_port)
            _announce(f"http on {address_of(host, http_port)}")
        if settings.metrics_port is not None:
            metrics_port = serve_metrics(metrics.registry, settings, settings.metrics_port)
            _announce(f"metrics on {address_of(host, metrics_port)}")
        supervisor = Supervisor(settings, models, credentials, metrics)
        supervisor.run(lambda device: _announce(f"ready on {address_of(host, port)} ({device})"))


def refuse_if_open(settings: ServerSettings) -> None:
    access = settings.access
    if access.has_tokens or access.client_ca or access.allow_anonymous:
        return
    if not is_loopback(resolve(settings.host, settings.port)[1][0]):
        raise SetupError(
            f"anyone who can reach {settings.host} could use this server. Give it a token "
            "(SSDSERVE_TOKEN or --token-file) or --tls-client-ca, or say --allow-anonymous"
        )


def _allow_many_files() -> int:
    """Gives the limit, of which each port's connections may take three eighths. The rest is for
    jobs that overflow an arena, and for our own files."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = _OPEN_FILES if hard == resource.RLIM_INFINITY else min(hard, _OPEN_FILES)
    if 0 <= soft < wanted:
        with suppress(ValueError, OSError):  # macOS has a lower ceiling than it states
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))
            return wanted
    return soft if soft >= 0 else wanted


def _announce(line: str) -> None:
    """On standard output, where a script that gave port 0 can read it."""
    print(line, flush=True)

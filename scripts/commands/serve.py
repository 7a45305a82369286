"""`ssdserve serve`."""

from collections.abc import Callable
from dataclasses import fields
from pathlib import Path
from typing import Any, get_args

import click

from ssdserve.gpu.device import UseGpu, gpu_count
from ssdserve.limits import MIB, Limits
from ssdserve.models.catalogue import resolve_model
from ssdserve.options import MOST_DETECTIONS
from ssdserve.preprocess.cache.index import CacheSettings, Policy
from ssdserve.schema.model_spec import Engine
from ssdserve.server.serve import serve
from ssdserve.server.settings import Access, PipelineSettings, ServerSettings
from ssdserve.server.system.credentials import environment_tokens
from ssdserve.server.system.origins import name_in

Decorator = Callable[[Callable[..., None]], Callable[..., None]]

_PORT = click.IntRange(0, 65535)
_COUNT = click.IntRange(min=1)
_SECONDS = click.IntRange(1, 86_400)
_FILE = click.Path(exists=True, dir_okay=False, path_type=Path)
_DEFAULTS = PipelineSettings()

_LIMIT_HELP = {
    "max_image_bytes": "Bytes of one image.",
    "max_request_bytes": "Bytes of one request's images.",
    "max_reply_bytes": "Bytes of one reply's detections; a larger reply is refused.",
    "max_request_images": "Images in one request.",
    "max_pixels": "Pixels of one image.",
    "max_detections": "The most that a request's max_detections may be.",
    "max_crops": "Regions, or tiles plus the whole frame, of one image.",
    "max_jpeg_segments": "Segments of one JPEG.",
    "max_jpeg_scans": "Scans of one JPEG.",
    "max_queued_images": "Images waiting in each front end.",
    "max_queued_bytes": "Bytes waiting in each front end; by default fewer under a memory limit.",
}
# What the kernels, and the fields of ListModels, can hold.
_LIMIT_CEILINGS = {"max_detections": MOST_DETECTIONS, "max_crops": 65, "max_queued_bytes": 1 << 50}


def _flag(name: str, kind: Any, default: Any, text: str, *aliases: str, **more: Any) -> Decorator:
    variable = "SSDSERVE_" + name.removeprefix("--").replace("-", "_").upper()
    return click.option(
        name,
        *aliases,
        type=kind,
        default=default,
        help=text,
        envvar=variable,
        show_envvar=True,
        **more,
    )


def _choice(literal: Any) -> click.Choice[str]:
    return click.Choice(get_args(literal))


def _limit_flags(function: Callable[..., None]) -> Callable[..., None]:
    for limit in reversed(fields(Limits)):
        kind = click.IntRange(1, _LIMIT_CEILINGS.get(limit.name, 2**31 - 1))
        name = "--" + limit.name.replace("_", "-")
        function = _flag(name, kind, limit.default, _LIMIT_HELP[limit.name])(function)
    return function


@click.command("serve")
@_flag(
    "--model",
    click.Path(),
    None,
    "A bundle, a folder of bundles or a catalogue name; repeats.",
    "models",
    multiple=True,
)
@_flag("--default-model", str, None, "For requests that name none, when there are several.")
@_flag("--host", str, "127.0.0.1", "The address to listen on; 0.0.0.0 for all.")
@_flag("--port", _PORT, 50051, "For gRPC; 0 picks a free one.")
@_flag("--http-port", _PORT, None, "Also serve HTTP and the page.")
@_flag("--metrics-port", _PORT, None, "Also serve Prometheus metrics.")
@_flag("--use-gpu", _choice(UseGpu), "optional", "Require a GPU, refuse, prefer or wait for one.")
@_flag("--gpus", str, None, "A worker for each of these cards: 0,1 or all.")
@_flag("--engine", _choice(Engine), "auto", "What runs the network on the GPU.")
@_flag("--frontends", _COUNT, None, "Front-end processes; by default from the CPU limit.")
@_flag("--workers", _COUNT, None, "Worker processes on the CPU; by default one a core.")
@_flag("--max-batch", click.IntRange(1, 256), _DEFAULTS.max_batch, "Network inputs a GPU batch.")
@_flag(
    "--gpu-pool-mib",
    click.IntRange(min=64),
    _DEFAULTS.gpu_pool_bytes // MIB,
    "GPU memory for images.",
)
@_flag("--cache-mib", click.IntRange(min=0), 0, "Each worker's decoder cache; 0 is off.")
@_flag("--cache-min-pixels", click.IntRange(min=0), 0, "Smaller images are not cached.")
@_flag("--cache-policy", _choice(Policy), "lru", "What a full cache keeps.")
@_flag("--cache-batch-copy", bool, True, "One kernel for all hits, or one copy each.")
@_limit_flags
@_flag("--tls-cert", _FILE, None, "The server's certificate chain, as PEM.")
@_flag("--tls-key", _FILE, None, "Its private key.")
@_flag("--tls-client-ca", _FILE, None, "Require client certificates signed by this authority.")
@_flag("--token-file", _FILE, None, "Accepted tokens, one a line. SSDSERVE_TOKEN adds one.")
@_flag("--allow-anonymous", bool, False, "Listen beyond loopback with no token.", is_flag=True)
@_flag("--allow-host", str, None, "A proxy's name, if there is no token; repeats.", multiple=True)
@_flag("--read-timeout", _SECONDS, 10, "Seconds that a caller has for a handshake or headers.")
@_flag("--max-connections", _COUNT, 8192, "On each port of each front end.")
@_flag("--hang-timeout", _SECONDS, 30, "Seconds after which a silent process is replaced.")
@_flag("--drain-timeout", _SECONDS, 25, "Seconds that accepted requests get after SIGTERM.")
@_flag("--max-connection-age", _SECONDS, None, "Have clients reconnect, to find new replicas.")
@_flag(
    "--log-level",
    click.Choice(["debug", "info", "warning", "error"]),
    "info",
    "debug logs each request.",
)
@_flag("--log-format", click.Choice(["json", "text"]), "json", "Of standard error.")
def command(**flags: Any) -> None:
    """Serve models over gRPC. SIGHUP reloads models, tokens and certificates; SIGTERM drains."""
    cache = CacheSettings(
        flags.pop("cache_mib") * MIB,
        flags.pop("cache_min_pixels"),
        flags.pop("cache_policy"),
        flags.pop("cache_batch_copy"),
    )
    pipeline = PipelineSettings(
        limits=Limits(**{limit.name: flags.pop(limit.name) for limit in fields(Limits)}),
        engine=flags.pop("engine"),
        max_batch=flags.pop("max_batch"),
        gpu_pool_bytes=flags.pop("gpu_pool_mib") * MIB,
        cache=cache,
    )
    access = _access(flags)
    source = click.get_current_context().get_parameter_source("max_queued_bytes")
    flags["fixed_queue_bytes"] = source != click.core.ParameterSource.DEFAULT
    gpus = _cards(flags.pop("gpus"), flags["use_gpu"])
    models = tuple(resolve_model(model) for model in flags.pop("models") or [None])
    serve(ServerSettings(models=models, pipeline=pipeline, access=access, gpus=gpus, **flags))


def _cards(text: str | None, use_gpu: UseGpu) -> tuple[int, ...] | None:
    if text is None:
        return None
    if use_gpu == "no":
        raise click.UsageError("--gpus and --use-gpu no contradict each other")
    if text == "all":
        return tuple(range(gpu_count())) or (0,)  # with none, the worker says why
    try:
        return tuple(int(number) for number in text.split(","))
    except ValueError:
        raise click.UsageError(f"--gpus takes numbers such as 0,1, or all; not {text!r}") from None


def _access(flags: dict[str, Any]) -> Access:
    cert, key, client_ca = (flags.pop(name) for name in ("tls_cert", "tls_key", "tls_client_ca"))
    if (cert or key or client_ca) and not (cert and key):
        raise click.UsageError("TLS needs both --tls-cert and --tls-key")
    hosts = {name_in(host) for given in flags.pop("allow_host") for host in given.split(",")}
    if not all(hosts) or any("*" in host for host in hosts):
        raise click.UsageError("--allow-host takes a whole name, such as cameras.example.org")
    return Access(
        cert,
        key,
        client_ca,
        flags.pop("token_file"),
        environment_tokens(),
        flags.pop("allow_anonymous"),
        frozenset(hosts),
    )

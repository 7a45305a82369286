"""`ssdserve health`"""

import os

import click
import grpc
from grpc_health.v1 import health_pb2, health_pb2_grpc

from ssdserve.client.connection import DEFAULT_PORT, Security, addresses_of
from ssdserve.client.messages import error_of_call
from ssdserve.scripts.flags.connection import security_flags


@click.command()
@click.option(
    "--server",
    metavar="HOST:PORT",
    envvar="SSDSERVE_SERVER",
    show_envvar=True,
    default=lambda: f"localhost:{os.environ.get('SSDSERVE_PORT') or DEFAULT_PORT}",
    show_default=f"localhost, at SSDSERVE_PORT or {DEFAULT_PORT}",
    help="The server to ask, or several with commas.",
)
@click.option("--timeout", type=click.FloatRange(0, 3600), default=3.0, help="In seconds.")
@security_flags
def command(server: str, timeout: float, security: Security) -> None:
    """Exit with 0 if a server is ready for requests, else with 1."""
    for address in addresses_of(server):
        with security.channel(address) as channel:
            try:
                reply = health_pb2_grpc.HealthStub(channel).Check(
                    health_pb2.HealthCheckRequest(), timeout=timeout, metadata=security.metadata
                )
            except grpc.RpcError as failure:
                raise error_of_call(failure, address) from None
        if reply.status != health_pb2.HealthCheckResponse.SERVING:
            raise click.ClickException(f"{address} is starting, restarting or draining")
        click.echo(f"{address} is serving")

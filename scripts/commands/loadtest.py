"""`ssdserve loadtest`."""

from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

import click
from rich.console import Console
from rich.progress import BarColumn, TextColumn
from rich.progress import Progress as ProgressBar

from ssdserve.client.connection import DEFAULT_ADDRESS, Security
from ssdserve.scripts.data.photos import find_photos
from ssdserve.scripts.flags.connection import security_flags
from ssdserve.scripts.flags.options import option_flags
from ssdserve.scripts.flags.types import ListOf, Output, Positive
from ssdserve.scripts.loadtest import report
from ssdserve.scripts.loadtest.checks import KnownAnswers
from ssdserve.scripts.loadtest.harness import CONNECTIONS, Harness, default_processes
from ssdserve.scripts.loadtest.measurement import Measurement, Progress
from ssdserve.scripts.loadtest.plan import Endpoint, Load
from ssdserve.scripts.loadtest.reference import take_reference
from ssdserve.scripts.loadtest.search import highest_rate
from ssdserve.scripts.output.terminal import note

MISSED = 3  # exit status; 1 is a test that could not run, and 2 a wrong flag
_COUNT = click.IntRange(min=1)


@click.command()
@click.argument("photos", nargs=-1, required=True, type=click.Path(exists=True))
@click.option(
    "--server",
    default=DEFAULT_ADDRESS,
    envvar="SSDSERVE_SERVER",
    show_envvar=True,
    help="HOST:PORT, or several with commas.",
)
@click.option("--model", help="A model's name on the server.")
@click.option("--concurrency", type=ListOf(_COUNT), help="Closed loop: requests in flight. [8]")
@click.option("--rate", type=ListOf(Positive()), help="Open loop: images a second, Poisson.")
@click.option("--search", is_flag=True, help="Find the highest rate that meets --max-p99.")
@click.option("--max-p99", type=Positive(), help=f"In ms. Exit with {MISSED} if it is missed.")
@click.option("--batch", type=ListOf(_COUNT), default="1", help="Images a request.")
@click.option("--stream", is_flag=True, help="One DetectStream a connection, not unary calls.")
@click.option("--seconds", type=Positive(), default=10.0, help="Measured time of each step.")
@click.option("--warmup", type=Positive(or_zero=True), default=2.0, help="Seconds left out first.")
@click.option("--timeout", type=Positive(), default=10.0, help="Seconds until a request fails.")
@click.option("--processes", type=_COUNT, help="Sending processes. [a third of the cores]")
@click.option("--connections", type=_COUNT, default=CONNECTIONS, help="In all.")
@click.option("--max-photos", type=_COUNT, default=256, help="Each process keeps them in memory.")
@click.option("--json", "json_file", type=Output(), help="Write the results as JSON.")
@click.option("--csv", "csv_file", type=Output(), help="Write them as CSV.")
@click.option("--plot", type=Output(plot=True), help="Draw latency against throughput.")
@option_flags
@security_flags
def command(
    photos: tuple[str, ...],
    server: str,
    model: str | None,
    concurrency: tuple[int, ...] | None,
    rate: tuple[float, ...] | None,
    search: bool,
    max_p99: float | None,
    batch: tuple[int, ...],
    stream: bool,
    seconds: float,
    warmup: float,
    timeout: float,
    processes: int | None,
    connections: int,
    max_photos: int,
    json_file: Path | None,
    csv_file: Path | None,
    plot: Path | None,
    security: Security,
    options: dict[str, Any],
) -> None:
    """Measure a running server's throughput and latency with PHOTOS, files or folders.

    A list for --concurrency, --rate or --batch makes a sweep.
    """
    if rate and concurrency:
        raise click.UsageError("choose --rate (open loop) or --concurrency (closed loop)")
    load = partial(Load, stream=stream, seconds=seconds, warmup=warmup)
    if rate:
        loads = [load(batch=size, rate=value) for size in batch for value in rate]
    else:
        loads = [load(batch=size, concurrency=n) for size in batch for n in concurrency or (8,)]
    if search and (max_p99 is None or len(loads) > 1):
        raise click.UsageError("--search needs --max-p99, and takes no lists")

    target = Endpoint(server, security, model, options, timeout)
    paths = [Path(name) for name in find_photos(photos)[:max_photos]]
    reference = take_reference(target, paths, _warn)
    title = f"{reference.model} on {reference.device}"
    note(f"{title}, {len(reference.photos)} photos")
    processes = min(processes or default_processes(), connections)
    steps: list[Measurement] = []
    best = None

    def run(load: Load) -> Measurement:
        steps.append(_run_in_sight(harness, load))
        return steps[-1]

    try:
        with Harness(target, reference, processes, connections) as harness:
            if search and max_p99:
                best = highest_rate(run, loads[0], max_p99)
            else:
                for step_load in loads:
                    run(step_load)
    finally:  # an interrupted sweep keeps its finished steps
        if steps:
            with ExitStack() as outputs:  # tries each, whichever of the others fails
                if plot:
                    outputs.callback(
                        report.write_plot, plot, title, _curves(steps, search), max_p99
                    )
                if csv_file:
                    outputs.callback(report.write_csv, csv_file, steps)
                if json_file:
                    about = _about(server, reference, max_p99, best)
                    outputs.callback(report.write_json, json_file, about, steps)
                Console().print(*report.tables(steps))

    if best:
        click.echo(f"Highest rate with p99 under {max_p99:g} ms: {best.load.rate:,.0f} images/s")
    if miss := _miss(steps, max_p99, search, best):
        note(f"Missed: {miss}")
        raise SystemExit(MISSED)


def _run_in_sight(harness: Harness, load: Load) -> Measurement:
    console = Console(stderr=True)
    columns = (TextColumn(str(load)), BarColumn(), TextColumn("{task.description}"))
    with ProgressBar(
        *columns, console=console, transient=True, disable=not console.is_terminal
    ) as bar:
        task = bar.add_task("starting", total=load.warmup + load.seconds)

        def show(now: Progress) -> None:
            text = f"{now.images / now.seconds:,.0f} images/s, {now.errors:,} failed"
            phase = " (warming up)" if now.seconds < load.warmup else ""
            bar.update(task, completed=now.seconds, description=text + phase)

        step = harness.run(load, show)
    p99 = report.milliseconds(step.latency.p99)
    note(f"{load}, batch {load.batch}: {step.images_per_second:,.0f} images/s, p99 {p99}")
    if step.harness_limit:
        _warn(f"the harness may be the limit: {step.harness_limit}; give it more --processes")
    return step


def _about(
    server: str, reference: KnownAnswers, max_p99: float | None, best: Measurement | None
) -> dict[str, Any]:
    return {
        "server": server,
        "model": reference.model,
        "model_version": reference.model_version,
        "device": reference.device,
        "photos": len(reference.photos),
        "max_p99_ms": max_p99,
        "highest_rate": best.load.rate if best else None,
    }


def _curves(steps: Sequence[Measurement], search: bool) -> dict[str, list[Measurement]]:
    curves: dict[str, list[Measurement]] = {}
    for step in sorted(steps, key=lambda step: step.load.rate or step.load.concurrency):
        if step.load.rate or not search:
            curves.setdefault(f"batch {step.load.batch}", []).append(step)
    return curves


def _miss(
    steps: Sequence[Measurement], max_p99: float | None, search: bool, best: Measurement | None
) -> str | None:
    if wrong := sum(step.wrong_images for step in steps):
        return f"{wrong:,} images got a wrong answer"
    if not any(step.images_per_second for step in steps):
        return "no image was answered"
    if search:
        return None if best else f"no rate keeps p99 under {max_p99:g} ms"
    if slow := [str(step.load) for step in steps if max_p99 and not step.meets(max_p99)]:
        return f"p99 is over {max_p99:g} ms at {', '.join(slow)}"
    return None


def _warn(text: str) -> None:
    note(f"Warning: {text}")

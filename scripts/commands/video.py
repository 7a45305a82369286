"""`ssdserve video`"""

import json
import sys
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any

import click

from ssdserve.options import Options
from ssdserve.scripts.flags.options import option_flags
from ssdserve.scripts.flags.server import Target, target_flags
from ssdserve.scripts.flags.types import Positive
from ssdserve.scripts.output.terminal import note, plain, show_notices
from ssdserve.scripts.output.video_counts import Counts
from ssdserve.video.cameras import named_cameras, read_cameras
from ssdserve.video.frames import Frame
from ssdserve.video.pipeline import detect_batches, require_extra
from ssdserve.video.tracking import TRACK_SCORE

_INTERRUPTED = 130


@click.command()
@click.argument("sources", nargs=-1, metavar="[URLS_OR_FILES]...")
@click.option(
    "--cameras",
    "cameras_file",
    type=click.Path(exists=True, dir_okay=False, path_type=Path),
    help="A TOML file that gives each camera a name, zones and options.",
)
@click.option("--fps", type=Positive(), help="Look at no more frames a second of each source.")
@click.option("--track", is_flag=True, help="Give each object an id, and count objects.")
@click.option(
    "--track-score",
    type=float,
    default=TRACK_SCORE,
    help="Only a box that scores this much starts a track; weaker ones keep it going.",
)
@click.option("--json", "as_json", is_flag=True, help="Print JSON Lines, one a frame.")
@click.option(
    "--draw",
    type=click.Path(path_type=Path),
    metavar="OUT",
    help="Save each source with boxes, ids and zones in this folder; or one source as NAME.mp4.",
)
@target_flags
@option_flags
def command(
    sources: tuple[str, ...],
    cameras_file: Path | None,
    fps: float | None,
    track: bool,
    track_score: float,
    as_json: bool,
    draw: Path | None,
    target: Target,
    options: dict[str, Any],
) -> None:
    """Find and track objects in cameras and video files.

    Runs until the files end or Ctrl-C, then prints counts by source, zone and label. A bad source
    is reported and the rest go on; the exit status is then 1.
    """
    if not sources and not cameras_file:
        raise click.UsageError("name a URL or a video file, or give --cameras")
    require_extra()
    show_notices()
    cameras = named_cameras([*(read_cameras(cameras_file) if cameras_file else ()), *sources], fps)
    counts = Counts(cameras, track)
    with ExitStack() as stack:
        videos = {}
        if draw is not None:
            from ssdserve.video.drawn import drawn_videos

            videos = stack.enter_context(drawn_videos(draw, cameras, Options(**options)))
        detector = stack.enter_context(target.connect())
        batches = detect_batches(
            detector, cameras, target.model_name, fps, track, track_score, bool(draw), options
        )
        try:
            for frames in stack.enter_context(closing(batches)):
                for frame in frames:
                    counts.add(frame)
                lines = [json.dumps(f.to_dict()) if as_json else _line(f) for f in frames]
                if text := "\n".join(filter(None, lines)):
                    click.echo(text)  # once a batch, since a write waits for the readers' turns
                for frame in frames:
                    if frame.error is None and videos:
                        videos[frame.source].add(frame)
                    elif frame.error is not None and as_json:
                        note(_line(frame))
        except KeyboardInterrupt:
            sys.exit(_INTERRUPTED)
        finally:
            click.echo(counts.table(), err=as_json)
    sys.exit(1 if counts.failures else 0)


def _line(frame: Frame) -> str:
    """Empty for a frame in which nothing was found."""
    start = f"{frame.source}  frame {frame.number}  "
    if frame.error is not None:
        return plain(f"{start}FAILED, {frame.error.code}: {frame.error.message}")
    objects = [
        found.label
        + (f" #{track_id}" if track_id else "")
        + f" {found.score:.2f}"
        + (f" in {' and '.join(found.zones)}" if found.zones else "")
        for found, track_id in zip(frame.detections, frame.track_ids, strict=True)
    ]
    return plain(start + ", ".join(objects)) if objects else ""

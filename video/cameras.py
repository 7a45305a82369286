"""What to watch: a camera, the name that is shown for it, and a file of many."""

import os
import re
import tomllib
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from itertools import count
from pathlib import Path
from typing import Any, TypeAlias

from ssdserve.errors import DetectError, SetupError, invalid, quoted
from ssdserve.options import NO_OPTIONS, Options, number

Cameras: TypeAlias = "str | os.PathLike[str] | Camera | Iterable[str | os.PathLike[str] | Camera]"

_FPS = number(1e-6, 1000, "a number above 0, and 1000 at most")
_SCHEME = re.compile(r"[a-z][a-z0-9+.-]+://", re.IGNORECASE)
# Cameras take passwords under many names, so only parameters that choose a stream are shown.
_HARMLESS = re.compile(r"(?<=[?&])(?:camera|channel|src|stream|subtype)=[\w.-]+(?=&|$)")


@dataclass(frozen=True)
class Camera:
    """A URL or a video file. Its `fps` and `options` override those of the run."""

    source: str | os.PathLike[str] = field(repr=False)  # may hold a password
    name: str = ""
    fps: float | None = None
    options: Options = NO_OPTIONS


def scheme_of(source: str | os.PathLike[str]) -> str:
    """Such as "http://". Empty for a file."""
    match = _SCHEME.match(source) if isinstance(source, str) else None
    return match[0].lower() if match else ""


def is_rtsp(camera: Camera) -> bool:
    return scheme_of(camera.source).startswith("rtsp")


def named_cameras(sources: Cameras, fps: float | None = None) -> list[Camera]:
    """Each checked, and with a name of its own that is safe to show."""
    given = [sources] if isinstance(sources, str | os.PathLike | Camera) else sources
    cameras: dict[str, Camera] = {}
    for source in given:
        camera = source if isinstance(source, Camera) else Camera(source)
        if not isinstance(camera.source, str | os.PathLike):
            raise invalid(f"a {type(camera.source).__name__} is neither a URL nor a path")
        if not isinstance(camera.options, Options):
            raise invalid("a Camera's options must be an ssdserve.Options")
        if camera.name in cameras:
            raise invalid(f"two cameras are named {quoted(camera.name)}")
        stem = camera.name or without_secrets(os.fsdecode(camera.source))
        name = next(n for i in count(1) if (n := f"{stem}#{i}" if i > 1 else stem) not in cameras)
        rate = fps if camera.fps is None else camera.fps
        rate = None if rate is None else _FPS.read("fps", rate)
        cameras[name] = replace(camera, name=name, fps=rate, options=camera.options.checked())
    return list(cameras.values())


def without_secrets(source: str) -> str:
    """A file's path as it is. Anything else may be a URL, however mistyped."""
    if os.path.exists(source):  # noqa: PTH110 (Path.exists raises for a long name)
        return source
    scheme = scheme_of(source)
    login, _, rest = source[len(scheme) :].rpartition("@")
    if not scheme and ":" not in login and not re.search(r"[?&]\w+=|:/", source):
        return source
    if re.search(r"[/?].*=", login):  # the @ may be part of a password among the parameters
        return f"{scheme}..."
    place = re.split(r"[?;]|[^/?]*=", rest)[0]
    shown = "&".join(_HARMLESS.findall(rest))
    return scheme + place + (f"?{shown}" if shown else "")


def read_cameras(path: Path) -> list[Camera]:
    """A TOML file with a table for each camera."""
    try:
        tables = tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except UnicodeDecodeError:
        raise SetupError(f"{path} is not UTF-8 text; save it as that") from None
    except tomllib.TOMLDecodeError as error:
        raise SetupError(f"{path} is not valid TOML: {error}") from None
    if not tables:
        raise SetupError(f"{path} has no cameras")
    cameras = []
    for name, table in tables.items():
        try:
            cameras.append(_camera(name, table, path.parent))
        except DetectError as error:
            raise SetupError(f"{path}, {quoted(without_secrets(name))}: {error}") from None
    return cameras


def _camera(name: str, table: Any, folder: Path) -> Camera:
    if not isinstance(table, dict) or not isinstance(table.get("source"), str):
        raise invalid('a camera is a line [NAME], followed by source = "URL or file"')
    source, fps = table.pop("source"), table.pop("fps", None)
    return Camera(
        source if scheme_of(source) else folder / source,
        name,
        None if fps is None else _FPS.read("fps", fps, text=isinstance(fps, str)),
        Options.of(table, text=True),
    )

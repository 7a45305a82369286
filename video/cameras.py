"""What to watch: a camera, the name that is shown for it, and a file of many."""

import os
import re
import ssl
import tomllib
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from itertools import count
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

from ssdserve.errors import DetectError, SetupError, invalid, quoted
from ssdserve.options import KINDS, NO_OPTIONS, SWITCH, OptionKind, Options, number
from ssdserve.video import VIDEO_SUFFIXES

Cameras: TypeAlias = "str | os.PathLike[str] | Camera | Iterable[str | os.PathLike[str] | Camera]"

_FPS = number(1e-6, 1000, "a number above 0, and 1000 at most")
_SHARE = number(0, 1)
_SCHEME = re.compile(r"[a-z][a-z0-9+.-]+://", re.IGNORECASE)
# Cameras take passwords under many names, so only parameters that choose a stream are shown.
_HARMLESS = re.compile(r"(?<=[?&])(?:camera|channel|src|stream|subtype)=[\w.-]+(?=&|$)")


class Line(NamedTuple):
    """A named segment at which crossings are counted, in 0 to 1 of the upright frame."""

    name: str
    x1: float
    y1: float
    x2: float
    y2: float


@dataclass(frozen=True)
class Camera:
    """A URL, a video file or a folder of them. What it sets overrides the run's settings."""

    source: str | os.PathLike[str] = field(repr=False)  # may hold a password
    name: str = ""
    fps: float | None = None
    options: Options = NO_OPTIONS
    model: str | None = None
    track_score: float | None = None
    lines: Any = None  # {name: [x, y, x, y]}; once checked, a tuple of `Line`
    ca: str | os.PathLike[str] | None = None  # a PEM file of the authorities that it trusts
    verify: bool | None = None  # False accepts any certificate


def _lines(value: Any) -> tuple[Line, ...]:
    entries = value.items() if isinstance(value, Mapping) else value
    lines = [_line(name, rest[0] if len(rest) == 1 else rest) for name, *rest in entries]
    if len({line.name for line in lines}) < len(lines):
        raise invalid("two lines have the same name")
    return tuple(lines)


def _line(name: Any, ends: Any) -> Line:
    """From two (x, y) pairs, or from x, y, x, y."""
    if not (isinstance(name, str) and name):
        raise invalid("a line needs a name")
    values = [value for end in ends for value in end] if len(ends) == 2 else ends
    x1, y1, x2, y2 = (_SHARE.read(f"a coordinate of line {quoted(name)}", v) for v in values)
    if (x1, y1) == (x2, y2):
        raise invalid(f"line {quoted(name)} begins where it ends")
    return Line(name, x1, y1, x2, y2)


def _name(value: Any) -> str:
    if not isinstance(value, str):
        raise TypeError
    return value


def _authorities(value: Any) -> str:
    try:
        ssl.create_default_context(cafile=os.fspath(value))
    except OSError as error:
        cause = "it holds no certificate" if isinstance(error, ssl.SSLError) else error.strerror
        raise invalid(f"cannot read {quoted(os.fspath(value))} as a PEM file: {cause}") from None
    return os.fspath(value)


LINES = OptionKind(
    'two points for each name, such as {"door": [0, 0.5, 1, 0.5]}', _lines, str, "door=0,0.5,1,0.5"
)
_SETTINGS = {
    "fps": _FPS,
    "model": OptionKind("a model's name", _name, str),
    "track_score": _SHARE,
    "lines": LINES,
    "ca": OptionKind("the path of a PEM file", _authorities, str),
    "verify": SWITCH,
}


def scheme_of(source: str | os.PathLike[str]) -> str:
    """Such as "http://". Empty for a file."""
    match = _SCHEME.match(source) if isinstance(source, str) else None
    return match[0].lower() if match else ""


def url_of(camera: Camera) -> str:
    """As FFmpeg takes it: a scheme in small letters, and a file's name never read as one."""
    source, scheme = os.fsdecode(camera.source), scheme_of(camera.source)
    return scheme + source[len(scheme) :] if scheme else f"file:{source}"


def is_rtsp(camera: Camera) -> bool:
    return scheme_of(camera.source).startswith("rtsp")


def checked_settings(settings: Mapping[str, Any], text: bool = False) -> dict[str, Any]:
    """Those of a `Camera`'s settings that are set. With `text`, a number may be a string."""
    return {
        name: kind.read(name, value, text and isinstance(value, str))
        for name, kind in _SETTINGS.items()
        if (value := settings.get(name)) is not None
    }


def named_cameras(sources: Cameras, **defaults: Any) -> list[Camera]:
    """Each checked, with `defaults` for the settings it lacks, and with a name of its own that is
    safe to show. A folder becomes its videos."""
    given = [sources] if isinstance(sources, str | os.PathLike | Camera) else sources
    defaults = checked_settings(defaults)
    cameras: dict[str, Camera] = {}
    for source in given:
        whole = source if isinstance(source, Camera) else Camera(source)
        if not isinstance(whole.source, str | os.PathLike):
            raise invalid(f"a {type(whole.source).__name__} is neither a URL nor a path")
        if not isinstance(whole.options, Options):
            raise invalid("a Camera's options must be an ssdserve.Options")
        settings = defaults | checked_settings(vars(whole))
        whole = replace(whole, options=whole.options.checked(), **settings)
        if not os.path.isdir(whole.source):  # noqa: PTH112 (Path.is_dir raises for a long name)
            members = [whole]
        elif not (members := list(_videos_in(whole))):
            raise invalid(f"the folder {quoted(os.fsdecode(whole.source))} holds no videos")
        for camera in members:
            if camera.name in cameras:
                raise invalid(f"two cameras are named {quoted(camera.name)}")
            stem = camera.name or without_secrets(os.fsdecode(camera.source))
            names = (f"{stem}#{n}" if n > 1 else stem for n in count(1))
            name = next(name for name in names if name not in cameras)
            cameras[name] = replace(camera, name=name)
    return list(cameras.values())


def _videos_in(camera: Camera) -> Iterator[Camera]:
    """At any depth and in order of name, without hidden files."""
    for folder, folders, names in os.walk(camera.source):
        folders[:] = sorted(name for name in folders if not name.startswith("."))
        for path in (Path(folder, name) for name in sorted(names) if not name.startswith(".")):
            if path.suffix.lower() in VIDEO_SUFFIXES:
                name = camera.name and f"{camera.name}/{path.relative_to(camera.source)}"
                yield replace(camera, source=path, name=name)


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
    source = table.pop("source")
    if unknown := table.keys() - _SETTINGS.keys() - KINDS.keys():
        known = ", ".join([*_SETTINGS, *KINDS])
        raise invalid(f"unknown option {quoted(min(unknown))}; a camera takes source, {known}")
    if isinstance(table.get("ca"), str):
        table["ca"] = folder / table["ca"]
    settings = checked_settings(table, text=True)
    options = Options.of({key: table[key] for key in table.keys() & KINDS.keys()}, text=True)
    return Camera(
        source if scheme_of(source) else folder / source, name, options=options, **settings
    )

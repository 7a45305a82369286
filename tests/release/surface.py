"""What users can name: Python signatures, commands and flags, `.proto` fields and metrics.

`0.1.0.json` and `0.2.0.json` are this file's output on the code of commits 0ca2c80 and a1f7e53.
Nothing is ever taken out of them.
"""

import inspect
import json
from dataclasses import fields, is_dataclass

import ssdserve
from ssdserve import preprocess
from ssdserve.info import LoadFailure
from ssdserve.limits import Limits
from ssdserve.proto import detector_pb2, inference_pb2
from ssdserve.scripts.archive.ray_data import DetectBatch
from ssdserve.scripts.main import main
from ssdserve.server.telemetry.prometheus import Metrics


def parameters(function):
    """Each one's name, kind, place if it has one, and default."""
    return [
        f"{p.name} {p.kind.name} {'' if p.kind.name != 'POSITIONAL_OR_KEYWORD' else place} "
        f"{'required' if p.default is p.empty else repr(p.default)}"
        for place, p in enumerate(inspect.signature(function).parameters.values())
    ]


def python_names():
    found = {f"preprocess.{n}": parameters(getattr(preprocess, n)) for n in preprocess.__all__}
    for name in ssdserve.__all__:
        kind = getattr(ssdserve, name)
        members = {member for member in dir(kind) if member[0] != "_"}
        members -= {*dir(str), *dir(Exception), *dir(tuple), "of", "over"}
        members |= (
            {f.name for f in fields(kind) if f.name[0] != "_"} if is_dataclass(kind) else set()
        )
        found[name] = sorted(members)
        # Users only ever receive the others.
        if name in (
            "AsyncClient",
            "Client",
            "Detector",
            "Image",
            "RawPixels",
            "Security",
            "Options",
            "Box",
            "Region",
            "Tiles",
            "Zone",
            "Point",
            "Camera",
            "detect_video",
        ):
            found[f"{name}()"] = parameters(kind)
        for member in members:
            if inspect.isfunction(method := getattr(kind, member, None)):
                found[f"{name}.{member}"] = parameters(method)
    for kind in (Limits, LoadFailure):  # members of a ServerInfo
        found[kind.__name__] = sorted(field.name for field in fields(kind))
    found["DetectBatch()"] = parameters(DetectBatch)
    found["ErrorCode values"] = sorted(code.value for code in ssdserve.ErrorCode)
    return found


def commands():
    return {
        f"ssdserve {name}": sorted(
            word
            for flag in main.get_command(None, name).params
            for word in (*flag.opts, *flag.secondary_opts, flag.envvar or "")
            if word.startswith(("-", "SSDSERVE"))
        )
        for name in main.list_commands(None)
    }


def messages(named):
    for message in named.values():
        yield message
        yield from messages(message.nested_types_by_name)


def proto(file):
    found = {
        message.full_name: [
            f"{f.name} = {f.number}: {'repeated ' * f.is_repeated}"
            f"{getattr(f.message_type or f.enum_type, 'name', f.type)}"
            for f in message.fields
        ]
        for message in messages(file.message_types_by_name)
    }
    for enum in file.enum_types_by_name.values():
        found[enum.full_name] = [f"{value.name} = {value.number}" for value in enum.values]
    for service in file.services_by_name.values():
        found[service.full_name] = [
            f"{m.name}({m.input_type.name}) {m.output_type.name} "
            f"{m.client_streaming} {m.server_streaming}"
            for m in service.methods
        ]
    return found


def metrics():
    (held := Metrics()).set_models([("model", "version", "engine")])
    return {
        f"metric {family.name}": sorted({family.type}.union(*(s.labels for s in family.samples)))
        for family in held.registry.collect()
    }


def surface():
    protos = proto(detector_pb2.DESCRIPTOR) | proto(inference_pb2.DESCRIPTOR)
    return python_names() | commands() | protos | metrics()


if __name__ == "__main__":
    print(json.dumps(surface(), indent=1, sort_keys=True))

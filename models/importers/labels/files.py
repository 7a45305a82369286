"""Reads label files as people have them: lines, `id name`, CSV, `.pbtxt`, JSON and YAML."""

import csv
import io
import json
import re
import reprlib
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml
from google.protobuf import descriptor_pb2, message_factory, text_format

from ssdserve.errors import SetupError

_ID_THEN_NAME = re.compile(r'"?(?P<id>\d+)(\.0+)?"?(\s*[:,;=|]\s*|[.)]?\s+)(?P<name>\S.*)')
_NAME_THEN_ID = re.compile(r'(?P<name>.*\S)\s*[:,;=|\t]\s*"?(?P<id>\d+)"?')
_HEADING = re.compile(r"(\W*((class|label|category)[ _]?)?(id|index|name|label|class)s?){2}\W*")
_ID_COLUMN = re.compile(r"((class|label|category)[ _]?)?(id|index)")
_NAME_COLUMN = re.compile(r"((class|label|category|display)[ _]?)?name|label|class|category")
_PBTXT = re.compile(r"^\s*item\s*:?\s*\{", re.MULTILINE)
# A data set's `data.yaml`, a list with dashes, or a list or a dictionary as Python prints it.
_YAML = re.compile(
    r"""^["']?(names|nc|train|val)["']? *:( |$)|\A(#.*\n|---|\s)*- +\S|\A(\[\s*'|\{\s*\d+ *:)""",
    re.MULTILINE,
)
_DARKNET_DATA = re.compile(r"^names *= *(\D.*)", re.MULTILINE)
_LISTS = "categories", "id2label", "names"  # as COCO, transformers and Ultralytics call them

_Pairs = list[tuple[int, str]]


@dataclass(frozen=True)
class LabelFile:
    origin: str  # for messages
    names: dict[int, str]  # by id if the file gives ids, else by row from 0
    numbered: bool


def label_rows(names: Iterable[str], origin: str = "the list of labels") -> LabelFile:
    return LabelFile(origin, dict(enumerate(names)), numbered=False)


def read_labels(path: Path) -> LabelFile:
    try:
        return parse_labels(path.read_bytes(), str(path))
    except OSError as error:
        raise SetupError(f"cannot read the labels {path}: {error.strerror}") from error


def parse_labels(data: bytes, origin: str) -> LabelFile:
    try:
        text = io.TextIOWrapper(io.BytesIO(data), "utf-8-sig").read().strip()  # any line ending
        if named := _DARKNET_DATA.search(text):
            raise ValueError(f"it only says where they are; give that file, {named[1]!r}")
        if not re.match(r"""[\[{]\s*["{]""", text) and _YAML.search(text):
            # This loader makes nothing but text, so a class called `no` or `010` keeps its name.
            entries: list[Any] = _from_json(yaml.load(text, yaml.BaseLoader))
        elif text.startswith(("{", "[")):
            entries = _from_json(json.loads(text))
        elif _PBTXT.search(text):
            entries = _from_pbtxt(text)
        else:
            entries = _from_table(text) or _from_lines(text)
        return _label_file(entries, origin)
    except UnicodeDecodeError as error:
        raise SetupError(f"the labels {origin} are not UTF-8 text; save them as UTF-8") from error
    except (ValueError, RecursionError, csv.Error, text_format.ParseError, yaml.YAMLError) as error:
        raise SetupError(f"cannot read the labels {origin}: {error}") from error


def _label_file(entries: list[Any], origin: str) -> LabelFile:
    """From names, or from (id, name) pairs."""
    if not any(each[1] if isinstance(each, tuple) else each for each in entries):
        raise ValueError("there are none in it")
    numbered = isinstance(entries[0], tuple)
    names: dict[int, str] = {}
    for number, name in entries if numbered else enumerate(entries):
        whole = re.fullmatch(r"\s*(\d+)(\.0+)?\s*", str(number))
        if not (whole and isinstance(name, str)):
            raise ValueError(f"{number!r} and {reprlib.repr(name)} are not a class id and a name")
        number = int(whole[1])
        if re.search(r"[\x00-\x08\x0e-\x1f\x7f\ud800-\udfff]", name):
            raise ValueError(f"the name {name!r} is not text")
        name = " ".join(name.split())
        if names.setdefault(number, name) != name:
            raise ValueError(f"id {number} is both {names[number]!r} and {name!r}")
    return LabelFile(origin, dict(sorted(names.items())), numbered)


def _from_table(text: str) -> list[tuple[str, str]] | None:
    """CSV whose first row names an id column and a name column, among any others."""
    for delimiter in ",;\t":
        rows = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)
        heading = [cell.strip().lower() for cell in next(rows, [])]
        ids, names = (
            [at for at, cell in enumerate(heading) if pattern.fullmatch(cell)]
            for pattern in (_ID_COLUMN, _NAME_COLUMN)
        )
        if len(ids) == len(names) == 1:
            padded = (row + [""] * len(heading) for row in rows if "".join(row).strip())
            return [(row[ids[0]], row[names[0]]) for row in padded]
    return None


def _from_lines(text: str) -> list[str] | _Pairs:
    # A spreadsheet pads short rows with separators.
    lines = [line.strip().strip(",;").strip() for line in text.splitlines()]
    lines = [line for line in lines if not re.match(r"#(\s|$)|sep=?$", line)]
    filled = [line for line in lines if line]
    if len(filled) > 1 and _HEADING.fullmatch(filled[0].lower()):
        filled = filled[1:]
    for pattern in (_ID_THEN_NAME, _NAME_THEN_ID):
        if pairs := _numbered(filled, pattern):
            return pairs
    if len(filled) == 1:
        lines = re.split("[,;]", filled[0])
    return [_unquoted(line) for line in lines]


def _numbered(lines: list[str], pattern: re.Pattern[str]) -> _Pairs | None:
    matches = [pattern.fullmatch(line) for line in lines]
    pairs = [(int(match["id"]), _unquoted(match["name"])) for match in matches if match]
    # "1 euro", "2 euro" and "30 km/h", "50 km/h" are names, not ids and names.
    if 2 * len(pairs) <= len(lines) or min(pairs)[0] > 1:
        return None
    if len(pairs) > 1 and len({name for _, name in pairs}) == 1:
        return None
    if None in matches:
        raise ValueError(f"the line {lines[matches.index(None)]!r} has no id, but the others do")
    return pairs


def _unquoted(name: str) -> str:
    name = name.strip()
    if len(name) > 1 and name[0] == name[-1] and name[0] in "\"'":
        return name[1:-1].replace('""', '"')
    return name


def _from_json(value: Any) -> list[Any]:
    if isinstance(value, dict):
        keys = (key for key in _LISTS if isinstance(value.get(key), dict | list))
        value = value.get(next(keys, None), value)
    if isinstance(value, dict):
        if all(key.isdecimal() for key in value):
            return [(int(key), name) for key, name in value.items()]
        if all(isinstance(number, int) for number in value.values()):
            return [(number, name) for name, number in value.items()]
    elif isinstance(value, list):
        if all(isinstance(name, str) for name in value):
            return value
        if all(isinstance(each, dict) and {"id", "name"} <= set(each) for each in value):
            return _coco_categories(value)
    raise ValueError(
        'expected COCO "categories", YOLO "names", a list of names, or an object of ids and names'
    )


def _coco_categories(categories: list[dict[str, Any]]) -> _Pairs:
    # Some labelling tools put the others' parent at id 0, the place of the background.
    parents = [each.get("supercategory") for each in categories if each["id"] != 0]
    return [
        (each["id"], "background" if each["id"] == 0 and each["name"] in parents else each["name"])
        for each in categories
    ]


def _from_pbtxt(text: str) -> _Pairs:
    """The label map of TensorFlow's Object Detection API, or Caffe's, whose id is `label`."""
    field = descriptor_pb2.FieldDescriptorProto
    schema = descriptor_pb2.FileDescriptorProto(name="label_map.proto")
    item = schema.message_type.add(name="Item")
    item.field.add(name="name", number=1, type=field.TYPE_STRING)
    item.field.add(name="id", number=2, type=field.TYPE_INT32)
    item.field.add(name="display_name", number=3, type=field.TYPE_STRING)
    item.field.add(name="label", number=4, type=field.TYPE_INT32)
    schema.message_type.add(name="LabelMap").field.add(
        name="item", number=1, label=field.LABEL_REPEATED, type_name="Item"
    )
    label_map: Any = message_factory.GetMessages([schema])["LabelMap"]()
    text_format.Parse(text, label_map, allow_unknown_field=True)
    numbered = all(each.HasField("id") or each.HasField("label") for each in label_map.item)
    if not (numbered and all(each.name or each.display_name for each in label_map.item)):
        raise ValueError("every item needs an id and a name")
    return [(each.id or each.label, each.display_name or each.name) for each in label_map.item]

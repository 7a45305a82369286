"""Label files as people have them, and how their rows meet a model's score columns."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ssdserve.errors import SetupError
from ssdserve.models.catalogue.coco_labels import COCO_LABELS
from ssdserve.models.importers.labels.files import label_rows, parse_labels
from ssdserve.models.importers.labels.fitting import fit_labels
from tests.support import material

NAMES = {1: "person", 2: "traffic light", 4: "café"}
CATEGORIES = [{"id": id, "name": name, "supercategory": "thing"} for id, name in NAMES.items()]
FILES = {
    "lines": "person\ntraffic light\n???\ncafé\n",
    "background row": "background\nperson\ntraffic light\n???\ncafé",
    "??? as background": "???\nperson\ntraffic light\n???\ncafé\n\n",
    "__background__": "__background__\nperson \n\ttraffic light\nN/A\ncafé\n",
    "an empty line for a gap": "BACKGROUND\nperson\ntraffic light\n\ncafé\n",
    "comment": "# classes\nperson\ntraffic light\nunused\ncafé\n",
    "one line": "person, traffic light, ???, café\n",
    "id name": "1 person\n2 traffic light\n4 café\n",
    "ids from 0": "0  person\n1  traffic light\n3  café\n",
    "ids with background": "0 background\n4 café\n1 person\n2 traffic light\n",
    "id: name": "1: 'person'\n2: 'traffic light'\n4: 'café'\n",
    "name then id": "person\t1\ntraffic light\t2\ncafé\t4\n",
    "csv": 'id,name\n1,person\n2,"traffic light"\n4,café\n,\n',
    "csv with more columns": "Name;Notes;Class ID\nperson;a, b;1\ntraffic light;;2.0\ncafé;c;4\n",
    "pbtxt": """# a label map
        item { id: 1 name: 'person' }
        item {
          name: "/m/015qff"
          id: 2
          display_name: "traffic light"
          keypoints { id: 0 label: "top" }
        }
        item { id: 4, name: "caf\\303\\251" }""",
    "caffe's label map": """item { name: "none_of_the_above" label: 0 display_name: "background" }
        item { name: "1" label: 1 display_name: "person" }
        item { name: "traffic light" label: 2 }
        item { name: "4" label: 4 display_name: "café" }""",
    "coco": json.dumps({"images": [], "categories": CATEGORIES[::-1]}, indent=1),
    "coco with a parent at 0": json.dumps(
        {"categories": [{"id": 0, "name": "thing"}, *CATEGORIES]}
    ),
    "coco with ids as text": json.dumps([{"id": str(id), "name": n} for id, n in NAMES.items()]),
    "data.yaml": "path: ../x\nnc: 4 # all\nnames: [person, traffic light, '???', café]",
    "data.yaml by id": "names:\n  0: person\n  1: traffic light\n  3: café\ndownload: |\n  run()",
    "data.yaml with dashes": "# set\nnames:\n- person\n- traffic light\n- '???'\n- café\nnc: 4",
    "yaml list": "---\n- person\n- traffic light\n- N/A\n- café",
    "python list": "['person', 'traffic light', '???', 'café']",
    "python dict": "{1: 'person', 2: 'traffic light', 4: 'café'}",
    "json with names": json.dumps({"stride": 32, "names": NAMES}, indent=1),
    "json list": json.dumps(["person", "traffic light", "???", "café"]),
    "json by id": json.dumps(NAMES),
    "json by name": json.dumps({name: id for id, name in NAMES.items()}),
}


def fitted(data, columns, background=True):
    labels = parse_labels(data.encode() if isinstance(data, str) else data, "labels.txt")
    classes = fit_labels(labels, columns, background)
    assert len(classes) == columns
    return {entry.id: entry.label for entry in classes if entry}


@pytest.mark.parametrize("form", FILES)
def test_every_form_gives_the_same_classes_with_a_bom_or_any_line_ending(form):
    for encoding in ("utf-8", "utf-8-sig"):
        for ending in ("\n", "\r\n", "\r"):
            assert fitted(FILES[form].replace("\n", ending).encode(encoding), 5) == NAMES


@pytest.mark.parametrize(
    ("text", "columns", "background", "expected"),
    [
        ("a\nb", 2, False, {0: "a", 1: "b"}),
        ("background\na\nb", 2, False, {0: "a", 1: "b"}),
        ("a\nb", 2, None, {0: "a", 1: "b"}),
        ("a\nb", 3, None, {1: "a", 2: "b"}),
        ("a\nb\nbackground", 3, None, {0: "a", 1: "b"}),
        ("1 a\n2 b\n4 c", 4, True, {1: "a", 2: "b", 3: "c"}),
        ("1 euro\n2 euro", 3, True, {1: "1 euro", 2: "2 euro"}),
        ("30 km/h\n50 km/h\nstop", 4, True, {1: "30 km/h", 2: "50 km/h", 3: "stop"}),
        ("0\n1\n2", 4, True, {1: "0", 2: "1", 3: "2"}),
        ("face", 2, True, {1: "face"}),
        ("names: ['face']", 1, False, {0: "face"}),
        ("names: [no, 010, 1.50]", 3, False, {0: "no", 1: "010", 2: "1.50"}),
        ("__background__\na\nN/A\nb", 4, False, {1: "a", 3: "b"}),  # torchvision's RetinaNet
    ],
)
def test_rows_meet_columns(text, columns, background, expected):
    assert fitted(text, columns, background) == expected


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        ("a\nb", "has 2 classes, but the model has 3 classes and a background"),
        ("none\na\nb\nc", "If 'none' is the background, call it `background`"),
        ("background\na\nb\nc\nd", "Remove 1 of its rows, or check that it is this model's."),
        ("background\na", "Add 2 more; write"),
        ("???\n???\n???\n???", "only placeholders"),
        ("1 a\n2 b\n2 c", "id 2 is both 'b' and 'c'"),
        ("1 a\n2 b\nc", "the line 'c' has no id"),
        ("", "there are none in it"),
        ("train: images\nnc: 3", 'YOLO "names"'),
        ("names: [a, b", "cannot read the labels"),
        ("names: {0: [a]}", "are not a class id and a name"),
        ("classes = 3\nnames = data/obj.names", "give that file, 'data/obj.names'"),
        ("id,name\n1,\n2,\n3,", "there are none in it"),
        ("a\nb\nc".encode("utf-16"), "save them as UTF-8"),
        ("a\nb\ncafé".encode("cp1252"), "save them as UTF-8"),
        ("item { id: 1 }", "every item needs an id and a name"),
        ('{"annotations": []}', 'expected COCO "categories"'),
        ("[" * 100_000, "cannot read the labels"),
    ],
    ids=lambda value: ascii(value)[:30],
)
def test_a_file_that_cannot_be_used_says_why(data, cause):
    with pytest.raises(SetupError, match=r"labels\.txt") as error:
        fitted(data, 4)
    assert cause in str(error.value)


def test_a_spare_placeholder_never_shifts_the_classes():
    with pytest.raises(SetupError, match="Remove its first row or its last"):
        fitted("__background__\na\nb\n???", 3, background=False)


def test_the_built_in_coco_names_are_the_data_sets_for_90_classes_and_for_80():
    categories = json.loads(material.shared("coco/instances.json").read_text())["categories"]
    expected = {each["id"]: each["name"] for each in sorted(categories, key=lambda c: c["id"])}
    sparse, dense = (fit_labels(label_rows(COCO_LABELS), columns, True) for columns in (91, 81))
    assert {entry.id: entry.label for entry in sparse if entry} == expected
    assert [entry.label for entry in dense[1:]] == list(expected.values())


PIECES = [
    "\n",
    "\r",
    ",",
    ";",
    " ",
    '"',
    "0",
    "1",
    "2",
    "a",
    "id",
    "name",
    "item {",
    "names:",
    "- ",
    "}",
    "[",
    "]",
]


@settings(derandomize=True, max_examples=400, deadline=None, database=None)
@given(st.lists(st.sampled_from(PIECES) | st.text(max_size=3), max_size=14), st.integers(1, 4))
def test_any_text_gives_printable_classes_or_a_clear_error(pieces, columns):
    try:
        classes = fitted("".join(pieces), columns, background=None)
    except SetupError as error:
        assert "labels.txt" in str(error)
    else:
        assert classes
        assert all(name and name == name.strip() and "\n" not in name for name in classes.values())

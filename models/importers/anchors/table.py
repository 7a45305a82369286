"""A user's table of anchors, as text: its separator, and what its heading calls the columns."""

import csv
import re

import numpy as np

EXPECTED = "expected four numbers a row, with a point for decimals"

_SPELLINGS = {
    "cx": r"c?x|xc|xmid|midx",
    "cy": r"c?y|yc|ymid|midy",
    "w": r"w|width|sx|sizex|xsize",
    "h": r"h|height|sy|sizey|ysize",
    "x0": r"x0",
    "y0": r"y0",
    "x1": r"x1|xmin|minx|left",
    "y1": r"y1|ymin|miny|top",
    "x2": r"x2|xmax|maxx|right",
    "y2": r"y2|ymax|maxy|bottom",
}
_FORMS = ["cx", "cy", "w", "h"], ["x1", "y1", "x2", "y2"], ["x1", "y1", "w", "h"]
_PLACEHOLDERS = re.compile(r"abcd|(\D*)0\1[1]\1[2]\1[3]|(\D+)1\2[2]\2[3]\2[4]")


def parse_table(text: str) -> tuple[np.ndarray, list[str] | None]:
    """The numbers, and their columns' names if a heading gives them."""
    lines = [
        (number, line)
        for number, line in enumerate(text.splitlines(), 1)
        if re.search(r"\w", line) and not re.fullmatch(r'"?sep=.*', line)
    ]
    if not lines:
        raise ValueError(EXPECTED)
    separator = next((each for each in "\t;|," if each in lines[-1][1]), " ")
    if separator != "," and _has_decimal_commas("\n".join(line for _, line in lines)):
        lines = [(number, re.sub(r"(?<=\d),(?=\d)", ".", line)) for number, line in lines]
    rows = [(number, _cells(line, separator)) for number, line in lines]
    names, columns = None, [0, 1, 2, 3]
    number, first = rows[0]
    if _PLACEHOLDERS.fullmatch("".join(first).lower()) and len(first) == 4:
        rows = rows[1:]
    elif not _starts_a_number(first):
        if len(rows) > 1 and not _starts_a_number(rows[1][1]):
            raise ValueError(f"row {number}, {lines[0][1]!r}, is a title: remove it")
        try:
            names, columns = read_heading(first)
        except ValueError as error:
            raise ValueError(f"row {number}: {error}") from None
        rows = rows[1:]
    width = len(first) if names else 4
    return np.array([_numbers(*row, columns, width) for row in rows]), names


def read_heading(cells: list[str]) -> tuple[list[str], list[int]]:
    """The four columns of a box, and their places among any others, in the table's order."""
    names = list(map(_column_name, cells))
    if "x0" in names:
        later = {"x0": "x1", "y0": "y1", "x1": "x2", "y1": "y2"}
        names = [later.get(name, name) for name in names]
    columns = [at for at, name in enumerate(names) if name]
    names = [names[at] for at in columns]
    if sorted(names) not in map(sorted, _FORMS):
        raise ValueError(
            f"{', '.join(filter(None, cells))!r} does not name the columns. Remove it if it is "
            "a title; a heading is cx, cy, w, h or x1, y1, x2, y2, in any order"
        )
    return names, columns


def _has_decimal_commas(text: str) -> bool:
    """1,225 alone could as well be over a thousand."""
    return "." not in text and bool(re.search(r"\b0,\d|\d,(\d{1,2}|\d{4,})\b", text))


def _starts_a_number(cells: list[str]) -> bool:
    return any(re.match(r"[+-]?[.,]?\d", cell) for cell in cells)


def _cells(line: str, separator: str) -> list[str]:
    line = line.lstrip("#")
    if separator not in line:  # a heading need not be separated as its rows are
        separator = "," if re.search(r"[a-z],", line, re.IGNORECASE) else " "
    if separator == " ":
        line = " ".join(line.split())
    (cells,) = csv.reader([line], delimiter=separator, skipinitialspace=True)
    while cells and not cells[-1].strip():  # a spreadsheet pads rows with separators
        cells.pop()
    return [cell.strip() for cell in cells]


def _column_name(cell: str) -> str:
    word = re.sub(r"[(\[].*|anchor|prior|b?box|pixels?|_px|norm[a-z]*|[\W_]", "", cell.lower())
    word = re.sub(r"center|centre|ctr", "c", word)
    return next((name for name, form in _SPELLINGS.items() if re.fullmatch(form, word)), "")


def _numbers(number: int, cells: list[str], columns: list[int], width: int) -> list[float]:
    if len(cells) > width:
        raise ValueError(f"row {number} has {len(cells)} cells; {EXPECTED}")
    for at in columns:
        if at >= len(cells) or not cells[at]:
            raise ValueError(f"row {number} has nothing in column {at + 1}; {EXPECTED}")
        if not _is_number(cells[at]):
            raise ValueError(f"row {number} has {cells[at]!r} in column {at + 1}; {EXPECTED}")
    return [float(cells[at]) for at in columns]


def _is_number(cell: str) -> bool:
    return bool(re.fullmatch(r"[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d+)?", cell))

"""What a caller may ask for. `None` always means "not set here"."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, fields, replace
from typing import Any, Literal, NamedTuple, TypedDict

from ssdserve.errors import invalid

NmsMode = Literal["per_class", "best_class", "agnostic", "weighted"]


class Region(NamedTuple):
    """A named rectangle, in 0 to 1 of the upright image."""

    name: str
    x1: float
    y1: float
    x2: float
    y2: float


class Tiles(NamedTuple):
    rows: int
    columns: int
    overlap: float = 0.2


class OptionArguments(TypedDict, total=False):
    """The keyword arguments of every `detect`."""

    min_score: float | None
    max_detections: int | None
    iou_threshold: float | None
    labels: Iterable[str] | None
    nms: NmsMode | None
    force_suppress: bool | None
    nms_topk: int | None
    label_min_scores: Mapping[str, float] | Iterable[tuple[str, float]] | None
    flip_horizontal: bool | None
    flip_vertical: bool | None
    regions: Mapping[str, Sequence[float]] | Iterable[Region] | None
    tiles: Tiles | tuple[int, int] | None
    allow_partial: bool | None


@dataclass(frozen=True)
class Options:
    """Hashable, so that work derived from a camera's options is done once.

    Lists, dicts and pairs, as in `OptionArguments`, are accepted and stored as tuples.
    """

    min_score: float | None = None
    max_detections: int | None = None
    iou_threshold: float | None = None
    labels: tuple[str, ...] | None = None
    nms: NmsMode | None = None
    force_suppress: bool | None = None
    nms_topk: int | None = None
    label_min_scores: tuple[tuple[str, float], ...] | None = None
    flip_horizontal: bool | None = None
    flip_vertical: bool | None = None
    regions: tuple[Region, ...] | None = None
    tiles: Tiles | None = None
    allow_partial: bool | None = None

    def __post_init__(self) -> None:
        for name, freeze in _FREEZERS.items():
            if (value := getattr(self, name)) is None:
                continue
            try:
                object.__setattr__(self, name, freeze(value))
            except (TypeError, ValueError) as error:
                raise invalid(f"{name} is {value!r:.200}; write it as {_FORMS[name]}") from error

    @staticmethod
    def of(arguments: OptionArguments) -> "Options":
        if unknown := arguments.keys() - OptionArguments.__annotations__.keys():
            valid = ", ".join(OptionArguments.__annotations__)
            raise invalid(f"there is no option {min(unknown)!r}; the options are {valid}")
        return Options(**arguments)  # type: ignore[arg-type]

    def over(self, base: "Options") -> "Options":
        """These options, with whatever is unset taken from `base`."""
        given = {field.name: getattr(self, field.name) for field in fields(self)}
        return replace(base, **{name: v for name, v in given.items() if v is not None})


def _regions(value: Any) -> tuple[Region, ...]:
    if isinstance(value, Mapping):
        return tuple(Region(name, *box) for name, box in value.items())
    return tuple(Region(*region) for region in value)


_FREEZERS: dict[str, Any] = {
    "labels": lambda value: (value,) if isinstance(value, str) else tuple(value),
    "label_min_scores": lambda value: tuple(sorted(dict(value).items())),
    "regions": _regions,
    "tiles": lambda value: Tiles(*value),
}
_FORMS = {
    "labels": '["person", "car"]',
    "label_min_scores": '{"person": 0.6}',
    "regions": '{"door": (x1, y1, x2, y2)}',
    "tiles": "(rows, columns) or (rows, columns, overlap)",
}


def is_tiled(options: Options) -> bool:
    return options.tiles is not None and options.tiles.rows * options.tiles.columns > 1

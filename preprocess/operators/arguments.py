"""What the operators accept, checked in one place for the kernels and their CPU twins."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from numbers import Integral, Real
from typing import Any, TypeAlias, TypeVar, get_args

import numpy as np

from ssdserve.preprocess.operators.filters import Gaussian
from ssdserve.schema.model_spec import Filter, ResizeSpec

T = TypeVar("T")
Images = Any  # one [N, H, W, C] array, or a list of [H, W, C] arrays
PerImage: TypeAlias = T | list[T] | np.ndarray
PerAxis: TypeAlias = T | tuple[T, T]  # (vertical, horizontal)

MAX_IMAGES = 65535  # a grid's second dimension
MAX_IMAGE_BYTES = 2**31 - 1  # the kernels' offsets within an image have 32 bits
_TYPES = (np.dtype(np.uint8), np.dtype(np.float32))


@dataclass(frozen=True)
class Form:
    """The shapes and type of a batch."""

    sizes: np.ndarray  # [N, 2] of (height, width)
    channels: int
    dtype: np.dtype
    stacked: bool  # one array rather than a list; an empty batch is a list

    def __len__(self) -> int:
        return len(self.sizes)

    def shapes(self) -> list[tuple[int, ...]]:
        return [(height, width, self.channels) for height, width in self.sizes.tolist()]

    def check(self, name: str) -> "Form":
        if len(self) > MAX_IMAGES:
            raise ValueError(f"a batch has at most {MAX_IMAGES} images, not {len(self)}")
        if self.dtype not in _TYPES:
            raise TypeError(f"{name} must be uint8 or float32, not {self.dtype}")
        if not 1 <= self.channels <= 4:
            raise ValueError(f"{name} must have 1 to 4 channels, last, not {self.channels}")
        if self.sizes.min(initial=1) < 1:
            raise ValueError(f"{name} must be at least 1×1")
        pixels = self.sizes.prod(axis=1, dtype=float).max(initial=0)
        if pixels * self.channels * self.dtype.itemsize > MAX_IMAGE_BYTES:
            raise ValueError(f"each of {name} must be under 2 GiB")
        return self


def form_of(images: Images, name: str = "images") -> Form:
    if not isinstance(images, list):
        if images.ndim != 4:
            raise ValueError(
                f"{name} must be one [N, H, W, C] array or a list of [H, W, C] arrays, "
                f"not an array of shape {images.shape}"
            )
        count, height, width, channels = images.shape
        sizes = np.full((count, 2), (height, width))
        return Form(sizes, channels, images.dtype, count > 0).check(name)
    if not images:
        return Form(np.empty((0, 2), int), 3, _TYPES[0], False)
    first = images[0]
    for index, image in enumerate(images):
        if image.ndim != 3:
            raise ValueError(f"{name}[{index}] must be [H, W, C], not of shape {image.shape}")
        if (image.shape[2], image.dtype) != (first.shape[2], first.dtype):
            raise ValueError(
                f"{name}[{index}] has {image.shape[2]} channels of {image.dtype}, "
                f"but {name}[0] has {first.shape[2]} of {first.dtype}"
            )
    sizes = np.array([image.shape[:2] for image in images])
    return Form(sizes, first.shape[2], first.dtype, False).check(name)


def allocate(form: Form, empty: Callable[..., Any]) -> Images:
    if not form.stacked:
        return [empty(shape, form.dtype) for shape in form.shapes()]
    return empty((len(form), *form.sizes[0].tolist(), form.channels), form.dtype)


def per_image(name: str, value: Any, count: int, parse: Callable[[str, Any], T]) -> list[T]:
    """A list or an array gives each image its own value; the result has 1 or `count` items."""
    if hasattr(value, "tolist"):
        value = value.tolist()
    if not isinstance(value, list):
        return [parse(name, value)]
    if len(value) != count:
        raise ValueError(
            f"{name} lists {len(value)} values for {count} images "
            "(a list has one for each image; a tuple is one value's two axes)"
        )
    return [parse(f"{name}[{index}]", item) for index, item in enumerate(value)]


def together(*arguments: list) -> list[tuple]:
    """Zips `per_image` results: one tuple if all are shared, else one for each image."""
    count = next((len(values) for values in arguments if len(values) != 1), 1)
    return list(zip(*(each(values, count) for values in arguments), strict=True))


def each(values: list[T], count: int) -> list[T]:
    return values * count if len(values) == 1 else values


def flips_of(form: Form, horizontal: Any, vertical: Any) -> list[tuple[bool, bool]]:
    return together(
        per_image("horizontal", horizontal, len(form), flag),
        per_image("vertical", vertical, len(form), flag),
    )


def blurs_of(form: Form, sigma: Any, window: Any) -> list[tuple[Gaussian, Gaussian]]:
    _refuse_two_meanings("sigma", sigma, len(form))
    _refuse_two_meanings("window", window, len(form))
    sigmas = per_image("sigma", sigma, len(form), pair_of(Real, "a number"))
    windows = per_image("window", window, len(form), pair_of(Integral, "a whole number"))
    return [
        (Gaussian.of(sigma[0], window[0]), Gaussian.of(sigma[1], window[1]))
        for sigma, window in together(sigmas, windows)
    ]


def methods_of(form: Form, filter: Any, antialias: Any, centres: Any, fit: Any) -> list[ResizeSpec]:
    count = len(form)
    settings = together(
        per_image("filter", filter, count, one_of(*get_args(Filter))),
        per_image("antialias", antialias, count, flag),
        per_image("centres", centres, count, one_of("half_pixel", "legacy")),
        per_image("fit", fit, count, one_of("stretch", "letterbox")),
    )
    return [ResizeSpec(*setting) for setting in settings]


def result_form(form: Form, dtype: Any) -> Form:
    dtype = form.dtype if dtype is None else np.dtype(dtype)
    return replace(form, dtype=dtype).check("the results")


def resized_form(form: Form, dtype: Any, size: Any) -> Form:
    """Images resized to one `size` come back stacked, and to a size each as a list."""
    _refuse_two_meanings("size", size.tolist() if hasattr(size, "tolist") else size, len(form))
    pairs = per_image("size", size, len(form), pair_of(Integral, "a whole number"))
    sizes = np.broadcast_to(np.array(pairs, np.int64).reshape(-1, 2), (len(form), 2))
    shared = not isinstance(size, list) and getattr(size, "ndim", 0) == 0
    return result_form(replace(form, sizes=sizes, stacked=shared and len(form) > 0), dtype)


def targets_of(
    form: Form, result: Form, methods: list[ResizeSpec]
) -> tuple[np.ndarray, np.ndarray]:
    """The (top, left) and the (height, width) of what each image fills in its result."""
    sizes = result.sizes.copy()
    for index, method in enumerate(each(methods, len(form))):
        if method.fit == "letterbox":
            scale = min(result.sizes[index] / form.sizes[index])
            sizes[index] = [max(round(side * scale), 1) for side in form.sizes[index]]
    return (result.sizes - sizes) // 2, sizes


def _refuse_two_meanings(name: str, value: Any, count: int) -> None:
    if count != 2 or not isinstance(value, list) or len(value) != 2:
        return
    first, second = value
    if isinstance(first, Real) and isinstance(second, Real) and (name == "size" or first != second):
        raise ValueError(
            f"{name}={value} for two images has two meanings: write ({first}, {second}) for the "
            f"two axes, or [({first}, {first}), ({second}, {second})] for a value each"
        )


def flag(name: str, value: Any) -> bool:
    if not isinstance(value, Integral | np.bool_) or value not in (0, 1):
        raise TypeError(f"{name} must be True or False, not {value!r}")
    return bool(value)


def one_of(*choices: str) -> Callable[[str, Any], Any]:
    def parse(name: str, value: Any) -> str:
        if value not in choices:
            raise ValueError(f"{name} must be one of {', '.join(choices)}, not {value!r}")
        return value

    return parse


def pair_of(kind: type, description: str) -> Callable[[str, Any], tuple]:
    def parse(name: str, value: Any) -> tuple:
        pair = tuple(value) if isinstance(value, tuple | list) else (value, value)
        if len(pair) != 2 or not all(isinstance(item, kind) for item in pair):
            raise TypeError(
                f"{name} must be {description} or a (vertical, horizontal) pair, not {value!r}"
            )
        return pair

    return parse

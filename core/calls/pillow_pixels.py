"""From a Pillow image to 8-bit RGB, by one set of rules for files and for callers' own images."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np
from PIL import ExifTags, Image

from ssdserve.errors import DetectError, ErrorCode

_TAG = ExifTags.Base
_RAW_PHOTOMETRICS = (32803, 34892)  # a colour filter array, and DNG's linear raw
_TURNS: dict[object, Image.Transpose] = {  # that undo each EXIF orientation
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
# Large images are converted a strip at a time, so that only the result is ever whole.
_STRIP_PIXELS = 1 << 21

# Files do not say how many of a deep sample's bits are used, so it is the fewest that hold them.
_WHITE_LEVELS = (1, 255, 1023, 4095, 16383, 65535)
_OVERSHOOT = 0.25  # of 0 to 1, as sharpening and resampling leave in floating-point samples
_OUTLIERS = 0.001  # the share of samples at either end that may be hot or dead pixels
_LEAST_SPAN = 0.2  # of black to white; less is a measurement, such as a thermal camera's
_SURVEY_SIDE = 512


def unsupported(name: str, advice: str = "save it with 8 bits a sample") -> DetectError:
    return DetectError(ErrorCode.UNSUPPORTED_IMAGE, f"this is {name}; {advice}")


def check_not_raw(tags: Mapping[int, Any]) -> None:
    """Most camera raw files are TIFFs, and Pillow would take their preview for the picture."""
    preview_first = tags.get(_TAG.NewSubfileType) == 1 and _TAG.SubIFDs in tags
    mosaic = tags.get(_TAG.PhotometricInterpretation) in _RAW_PHOTOMETRICS
    if preview_first or mosaic or _TAG.DNGVersion in tags:
        raise unsupported("a camera raw file", "export it as a JPEG")


def check_tiff(image: Any) -> None:
    """Refuses the forms that Pillow opens and then misreads."""
    tags = image.tag_v2
    check_not_raw(tags)
    bits, compressed = _tiff_bits(image), tags.get(_TAG.Compression, 1) != 1
    if tags.get(_TAG.PlanarConfiguration) == 2 and not compressed:
        if bits > 8:
            raise unsupported(f"an uncompressed planar TIFF of {bits}-bit samples")
        if _white_is_zero(image):
            raise unsupported("an uncompressed planar TIFF in which white is zero", "compress it")
    if compressed and tags.prefix == b"MM" and image.mode in ("I", "F"):
        raise unsupported(f"a compressed big-endian TIFF of signed or real {bits}-bit samples")


def rgb_pixels(image: Image.Image, bits: int = 8) -> np.ndarray:
    """Transparency is laid over white, and deep samples are scaled where Pillow would clip them.

    `bits` is the depth of a colour file, of which Pillow has kept each sample's top 8.
    """
    width, height = image.size
    white = None
    if image.mode.startswith(("I", "F")):
        white = _white_level(image)
    elif max(bits, _tiff_bits(image)) > 8:
        _check_deep_colour(image)
    # Writers of 32-bit BMPs often leave the fourth byte at 0.
    opaque = not image.has_transparency_data or (
        image.format == "BMP" and image.getbbox(alpha_only=True) is None
    )

    def convert(strip: Image.Image) -> np.ndarray:
        if white is not None:
            return _scaled(strip, white, _white_is_zero(image))
        if not opaque:
            strip = _over_white(strip)
        return np.asarray(strip if strip.mode == "RGB" else strip.convert("RGB"))

    if width * height <= _STRIP_PIXELS:
        return convert(image)
    pixels = np.empty((height, width, 3), np.uint8)
    rows = max(1, _STRIP_PIXELS // width)
    for top in range(0, height, rows):
        pixels[top : top + rows] = convert(image.crop((0, top, width, min(top + rows, height))))
    return pixels


@contextmanager
def naming_damage() -> Iterator[None]:
    """Around anything that may load a caller's image, so that a damaged one fails alone."""
    try:
        yield
    except (OSError, ValueError, SyntaxError) as error:
        raise DetectError(
            ErrorCode.CORRUPT_IMAGE, f"Pillow cannot give this image's pixels: {error}"
        ) from error


def upright_pixels(image: Image.Image) -> np.ndarray:
    """A caller's image, as the file that it came from would be seen."""
    if image.format == "TIFF":
        check_tiff(image)
    image.load()
    pixels, orientation = rgb_pixels(image), _exif_orientation(image)
    if orientation not in _TURNS:
        return pixels
    return np.asarray(turned(Image.fromarray(pixels), orientation))


def is_upright_rgb(image: Image.Image) -> bool:
    """Whether `upright_pixels` would give a loaded image's own pixels."""
    plain = image.mode == "RGB" and image.format != "TIFF" and not image.has_transparency_data
    return plain and _exif_orientation(image) not in _TURNS


def turned(image: Image.Image, orientation: object) -> Image.Image:
    return image.transpose(_TURNS[orientation]) if orientation in _TURNS else image


def _exif_orientation(image: Image.Image) -> object:
    """`getexif` also looks in XMP and in a PNG's text, which browsers and the kernels ignore."""
    try:
        if image.info.keys() & {"xmp", "XML:com.adobe.xmp", "Raw profile type exif"}:
            exif = Image.Exif()
            exif.load(image.info.get("exif") or b"")
        else:
            exif = image.getexif()
        return exif.get(_TAG.Orientation)
    except Exception:  # broken EXIF raises every type there is
        return 1


def _tiff_bits(image: Image.Image) -> int:
    return max(getattr(image, "tag_v2", {}).get(_TAG.BitsPerSample, (1,)))


def _white_is_zero(image: Image.Image) -> bool:
    return getattr(image, "tag_v2", {}).get(_TAG.PhotometricInterpretation) == 0


def _over_white(strip: Image.Image) -> Image.Image:
    strip = (strip.convert("LA") if strip.mode == "La" else strip).convert("RGBA")
    page = Image.new("RGB", strip.size, "white")
    page.paste(strip, mask=strip)
    return page


def _survey(image: Image.Image) -> Image.Image:
    size = min(image.width, _SURVEY_SIDE), min(image.height, _SURVEY_SIDE)
    return image.resize(size, Image.Resampling.NEAREST)


def _range_of(samples: np.ndarray) -> tuple[float, float]:
    samples = samples[np.isfinite(samples)]
    if not samples.size:
        raise unsupported("an image none of whose samples is a number")
    low, high = np.quantile(samples, (_OUTLIERS, 1 - _OUTLIERS), method="nearest")
    return float(low), float(high)


def _white_level(image: Image.Image) -> float:
    low, high = _range_of(np.asarray(_survey(image)))
    white = next((level for level in _WHITE_LEVELS if high <= level + _OVERSHOOT), high)
    lossless = white <= 255 and image.mode != "F"
    narrow = 0 < high - low < _LEAST_SPAN * white and not lossless
    if narrow or low < -_OVERSHOOT * white:
        kind = "floating-point" if image.mode == "F" else "16- or 32-bit"
        raise unsupported(
            f"an image of {kind} samples in the range {low:g} to {high:g}, not from black to "
            "white, as from a thermal or depth camera",
            "scale the range that matters to 8 bits",
        )
    return white


def _check_deep_colour(image: Image.Image) -> None:
    """The low bits are gone, so samples that lie in them cannot be scaled."""
    survey = _survey(image)
    low, high = _range_of(np.asarray(survey.convert("RGB")))
    drawn_in_alpha = survey.mode == "RGBA" and survey.getchannel("A").getextrema() != (255, 255)
    if (high < 64 or 0 < high - low < _LEAST_SPAN * 255) and not drawn_in_alpha:
        raise unsupported(
            f"an image of 16-bit colour samples that use only the range {low * 256:g} to "
            f"{high * 256 + 255:g}",
            "scale that range to 8 or 16 bits",
        )


def _scaled(strip: Image.Image, white: float, inverted: bool) -> np.ndarray:
    samples = np.asarray(strip, np.float32)
    with np.errstate(invalid="ignore", over="ignore"):
        levels = np.nan_to_num(samples * (255 / white)).clip(0, 255).round().astype(np.uint8)
    if inverted:
        levels = ~levels
    if "transparency" in strip.info:
        levels[samples == strip.info["transparency"]] = 255
    return np.repeat(levels[..., None], 3, axis=2)

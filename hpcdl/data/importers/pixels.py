"""Decodes an image into pixels from 0 for black to 255 for white."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from hpcdl.data import HostArray
from hpcdl.data.import_report import ImportReport
from hpcdl.errors import UserError
from hpcdl.files import explained

FORMATS = ("PNG", "JPEG", "BMP", "TIFF", "WEBP", "GIF")
MOST_PIXELS = 1 << 27
FEW_LEVELS = 64
BITS_PER_SAMPLE, PHOTOMETRIC, WHITE_IS_ZERO = 258, 262, 0  # in TIFF


def read_image(path: Path, deep: bool, report: ImportReport) -> Any:
    """Return an upright 8-bit image. With `deep`, grey images with more bits become floats."""
    from PIL import ExifTags, ImageOps

    with opened_image(path) as image:
        _report_pages(path, image, report)
        tags, bits = getattr(image, "tag_v2", {}), _bits(image)
        if image.getexif().get(ExifTags.Base.Orientation, 1) in range(2, 9):
            report.changed("images turned as their EXIF data says", path)
        upright = ImageOps.exif_transpose(image)  # also decodes it
        if upright.mode[0] in "IF":
            is_inverted = tags.get(PHOTOMETRIC) == WHITE_IS_ZERO
            return _from_deep_grey(path, np.asarray(upright), bits, is_inverted, deep, report)
        if bits > 8:
            has_few_levels = 0 < np.ptp(np.asarray(upright.convert("RGB"))) < FEW_LEVELS
            cure = "Stretch them to the whole range, or import them as npz."
            _report_8_bits(path, has_few_levels, cure, report)
        return upright.convert("RGB") if upright.mode == "LAB" else upright


@contextmanager
def opened_image(path: Path) -> Iterator[Any]:
    """Open an image, and explain Pillow's many errors, which come only once it is decoded."""
    from PIL import Image, UnidentifiedImageError

    with explained("read", path):
        file = path.open("rb")
    try:
        # Pillow warns of large images and of odd metadata, neither of which is a fault.
        with (
            file,
            warnings.catch_warnings(action="ignore"),
            Image.open(file, formats=FORMATS) as image,
        ):
            if image.width * image.height > MOST_PIXELS:
                raise Image.DecompressionBombError
            yield image
    except Image.DecompressionBombError as error:
        raise UserError(
            f"{path} claims a size over the limit of {MOST_PIXELS:,} pixels."
        ) from error
    except UnidentifiedImageError as error:
        raise UserError(f"{path} is not an image in any of {', '.join(FORMATS)}.") from error
    except (OSError, ValueError, SyntaxError, EOFError, TypeError, LookupError) as error:
        raise UserError(f"{path} cannot be decoded: {error}.") from error


def _report_pages(path: Path, image: Any, report: ImportReport) -> None:
    if image.format != "MPO" and (more := getattr(image, "n_frames", 1) - 1):  # MPO has previews
        what, cure = "pages or frames that are left out", "Save each as a file, or all as npz."
        report.warn(f"{what}, as only an image's first is read", path, count=more, cure=cure)


def _bits(image: Any) -> int:
    """Return the bits per channel. Call it before decoding, which cuts colours to 8 bits."""
    if image.format == "TIFF":
        return int(np.max(image.tag_v2.get(BITS_PER_SAMPLE, 1)))
    is_deep_png = image.format == "PNG" and any(";16" in raw_mode for *_, raw_mode in image.tile)
    return 16 if is_deep_png else 8


def _from_deep_grey(
    path: Path, values: HostArray, bits: int, is_inverted: bool, deep: bool, report: ImportReport
) -> Any:
    """Scale grey values of more than 8 bits, which Pillow would clip instead."""
    from PIL import Image

    if values.dtype.str[1:] == "u2":
        white = 2**bits - 1
        levels = white - values.astype(np.int64) if is_inverted else values.astype(np.int64)
        if deep:
            return Image.fromarray((levels * (255 / white)).astype(np.float32))
        values = levels * 255 // white
        loses_half = len(np.unique(levels)) > 2 * len(np.unique(values))
        has_few_levels = np.ptp(values) < FEW_LEVELS and loses_half
        _report_8_bits(path, has_few_levels, "Give --deep to keep all their levels.", report)
    elif not (fits := np.isin(values, range(256))).all():
        row, column = np.argwhere(~fits)[0]
        raise UserError(
            f"{path} has the pixel {values[row, column]:g} in row {row}, column {column}, and "
            "does not say what is white. Save it with 8 or 16 bits, or as npz."
        )
    return Image.fromarray(values.astype(np.uint8))


def _report_8_bits(path: Path, has_few_levels: object, cure: str, report: ImportReport) -> None:
    if has_few_levels:
        report.warn(f"images left with under {FEW_LEVELS} levels in 8 bits", path, cure=cure)
    else:
        report.changed("images cut to 8 bits", path)


def pixels(
    image: Any, size: tuple[int, int] | None, grey: bool, path: Path, report: ImportReport
) -> HostArray:
    """Return the pixels over a white background, scaled and centre-cropped to `size` if given."""
    from PIL import Image, ImageOps

    if image.has_transparency_data:
        image = image.convert("RGBA")
        if image.getextrema()[3][0] < 255:
            report.changed("transparent images, laid over white", path)
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image)
    if image.mode != "F":
        image = image.convert("L" if grey else "RGB")
    if size and image.size != size[::-1]:
        is_cropped = image.width * size[0] != image.height * size[1]
        what = "images scaled, and cropped to their centre" if is_cropped else "images scaled"
        report.changed(what, path)
        image = ImageOps.fit(image, size[::-1], Image.Resampling.BICUBIC)
    values = np.asarray(image)
    return values if grey or values.ndim == 3 else values[..., None].repeat(3, axis=2)

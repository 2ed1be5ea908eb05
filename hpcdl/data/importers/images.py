"""Images: one folder per class, or CIFAR-10's binary files."""

import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from hpcdl.backends.base import HostArray
from hpcdl.data.importers.common import Watcher, import_each
from hpcdl.data.importers.table import tidy
from hpcdl.data.preprocessing import ImageSettings
from hpcdl.data.writer import ShardWriter
from hpcdl.errors import UserError, import_extra
from hpcdl.files import explained

FORMATS = ("PNG", "JPEG", "BMP", "TIFF", "WEBP", "GIF")
CLUTTER = {"thumbs.db", "ehthumbs.db", "desktop.ini", "__macosx", "icon\r", "@eadir"}
MOST_PIXELS = 1 << 27
CIFAR_CLASSES = (
    "airplane",
    "automobile",
    "bird",
    "cat",
    "deer",
    "dog",
    "frog",
    "horse",
    "ship",
    "truck",
)
CIFAR_RECORD = np.dtype([("label", np.uint8), ("planes", np.uint8, (3, 32, 32))])


def import_images(
    paths: Sequence[Path],
    out: Path,
    size: tuple[int, int] | None = None,
    grey: bool = False,
    labelled: bool = True,
    watcher: Watcher = Watcher(),
) -> None:
    """`size` is height and width. Without it, all images must have the size of the first."""
    import_extra("PIL", "images")
    files = [each for path in paths for each in _listing(path, labelled)]
    with ShardWriter(out, task="classify") as writer:

        def add(item: tuple[Path, str]) -> None:
            path, label = item
            if path.suffix.lower() == ".bin":
                images, labels = _read_cifar(path)
            else:
                images, labels = [_read_image(path)], [label]
            x = np.stack([_pixels(image, size, grey) for image in images])
            settings = ImageSettings(x.shape[1], x.shape[2], grey)
            if isinstance(first := writer.preprocessing, ImageSettings) and first != settings:
                raise UserError(
                    f"{path} is {settings.width} x {settings.height} pixels, but the images before "
                    f"it are {first.width} x {first.height}. Give --size to resize them all."
                )
            writer.append(x, labels if labelled else None, source=str(path))
            writer.preprocessing = settings

        import_each(writer, files, add, watcher)


def _listing(path: Path, labelled: bool) -> list[tuple[Path, str]]:
    """Each file with its class."""
    with explained("read", path):
        if not path.is_dir() and (path.suffix.lower() == ".bin" or not labelled):
            return [(path, "")]
        if (path / "data_batch_1.bin").exists():
            raise UserError(
                f"{path} holds both of CIFAR-10's splits. Give {path}/data_batch_*.bin or "
                f"{path}/test_batch.bin."
            )
        if labelled:
            folders = [each for each in _visible(path) if each.is_dir()]
            files = [(file, tidy(each.name)) for each in folders for file in _files_below(each)]
        else:
            files = [(file, "") for file in _files_below(path)]
    if not files:
        raise UserError(f"{path} has no images{' in subfolders, one per class' * labelled}.")
    return files


def _visible(folder: Path) -> list[Path]:
    entries = sorted(folder.iterdir())
    return [each for each in entries if each.name[0] != "." and each.name.lower() not in CLUTTER]


def _files_below(folder: Path) -> list[Path]:
    return [
        f for each in _visible(folder) for f in (_files_below(each) if each.is_dir() else [each])
    ]


def _read_image(path: Path) -> Any:
    from PIL import Image, ImageOps, UnidentifiedImageError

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
            return _in_8_bits(path, ImageOps.exif_transpose(image))  # also decodes it
    except Image.DecompressionBombError as error:
        raise UserError(
            f"{path} claims a size over the limit of {MOST_PIXELS:,} pixels."
        ) from error
    except UnidentifiedImageError as error:
        raise UserError(f"{path} is not an image in any of {', '.join(FORMATS)}.") from error
    except (OSError, ValueError, SyntaxError) as error:
        raise UserError(f"{path} cannot be decoded: {error}.") from error


def _in_8_bits(path: Path, image: Any) -> Any:
    """Pillow would clip deeper greys instead of scaling them."""
    from PIL import Image

    if image.mode[0] not in "IF":
        return image
    values = np.asarray(image)
    if image.mode.startswith("I;16"):
        values = values // 257
    elif not (fits := np.isin(values, range(256))).all():
        row, column = np.argwhere(~fits)[0]
        raise UserError(
            f"{path} has the pixel {values[row, column]:g} in row {row}, column {column}, and "
            "does not say what is white. Save it with 8 or 16 bits, or as npz."
        )
    return Image.fromarray(values.astype(np.uint8))


def _read_cifar(path: Path) -> tuple[list[Any], list[str]]:
    from PIL import Image

    with explained("read", path):
        size = path.stat().st_size
        is_whole = size > 0 and size % CIFAR_RECORD.itemsize == 0
        records = np.fromfile(path, CIFAR_RECORD) if is_whole else None
    if records is None or records["label"].max() >= len(CIFAR_CLASSES):
        raise UserError(
            f"{path} is not a CIFAR-10 binary file, which has records of "
            f"{CIFAR_RECORD.itemsize:,} bytes that each begin with a class from 0 to 9."
        )
    images = [Image.fromarray(planes.transpose(1, 2, 0)) for planes in records["planes"]]
    return images, [CIFAR_CLASSES[label] for label in records["label"]]


def _pixels(image: Any, size: tuple[int, int] | None, grey: bool) -> HostArray:
    """Transparency is laid over white. Resizing keeps the proportions, and crops the centre."""
    from PIL import Image, ImageOps

    if image.has_transparency_data:
        white = Image.new("RGBA", image.size, "white")
        image = Image.alpha_composite(white, image.convert("RGBA"))
    image = image.convert("L" if grey else "RGB")
    if size and image.size != size[::-1]:
        image = ImageOps.fit(image, size[::-1], Image.Resampling.BICUBIC)
    return np.asarray(image)

"""Imports images from one folder per class, from a folder with masks, or from CIFAR-10's files."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from hpcdl.data import HostArray
from hpcdl.data.import_report import ImportReport
from hpcdl.data.importers.common import Watcher, import_each
from hpcdl.data.importers.masks import FOLDERS, MaskFolder, read_mask
from hpcdl.data.importers.pixels import pixels, read_image
from hpcdl.data.labels import label_name
from hpcdl.data.manifest import TaskName
from hpcdl.data.preprocessing import ImageSettings
from hpcdl.data.writer import ShardWriter
from hpcdl.errors import UserError, import_extra
from hpcdl.files import explained
from hpcdl.text import tidy

CLUTTER = {"thumbs.db", "ehthumbs.db", "desktop.ini", "__macosx", "icon\r", "@eadir"}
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
    deep: bool = False,
    masks: Path | None = None,
    ignore: str | None = None,
) -> None:
    """Import images as samples.

    Args:
        paths: Folders with a subfolder for each class, or CIFAR-10's binary files. Without labels,
            any images or folders of images.
        out: The new dataset's folder.
        size: The height and width to scale and crop to. Without it, all sizes must be equal.
        grey: Whether to store one channel instead of red, green and blue.
        labelled: Whether the images have labels.
        watcher: Receives the progress, and decides whether bad files are skipped.
        deep: Whether to keep all the levels of 16-bit grey images, as float32.
        masks: A folder with a segmentation mask for each image, matched by name.
        ignore: The class in the masks that is not to be scored.

    Raises:
        UserError: If an image is unreadable, differs in size, or has no matching mask.
    """
    import_extra("PIL", "images")
    report = ImportReport()
    if labelled and not masks and (both := _images_and_masks(paths)):
        paths, masks = both[:1], both[1]
    if (masks and (paths[1:] or not labelled)) or (ignore and not masks):
        raise UserError("--masks needs one folder of images, and --ignore needs masks.")
    files = [each for path in paths for each in _listing(path, labelled and not masks, report)]
    folder = None
    if masks:
        folder = MaskFolder(masks, [path for path, _ in _listing(masks, False, report)], report)
        files = [each for each in files if not each[0].resolve().is_relative_to(masks.resolve())]
    task: TaskName = "segment" if masks else "classify"
    with ShardWriter(out, task=task, allow_missing=bool(ignore)) as writer:
        writer.import_report = report

        def add(item: tuple[Path, str]) -> None:
            path, label = item
            labels: Any
            if path.suffix.lower() == ".bin":
                images, labels = _read_cifar(path)
            else:
                images, labels = [read_image(path, deep, report)], [label]
            if folder:
                mask = read_mask(folder.of(path, paths[0]), images[0].size, size, report)[None]
                labels = np.ma.masked_where(_is_class(mask, ignore), mask) if ignore else mask
            x = np.stack([pixels(image, size, grey, path, report) for image in images])
            x = x.astype(np.float32) if deep else x
            settings = ImageSettings(x.shape[1], x.shape[2], grey, deep)
            if isinstance(first := writer.preprocessing, ImageSettings) and first != settings:
                raise UserError(
                    f"{path} is {settings.width} x {settings.height} pixels, but the images before "
                    f"it are {first.width} x {first.height}. Give --size to resize them all."
                )
            writer.append(x, labels if labelled else None, source=str(path))
            writer.preprocessing = settings

        import_each(writer, files, add, watcher)
        if folder:
            folder.report_unused()


def _images_and_masks(paths: Sequence[Path]) -> list[Path]:
    """Return the subfolders "images" and "masks" if they are the only two, or else []."""
    if paths[1:] or not paths[0].is_dir():
        return []
    with explained("read", paths[0]):
        found = {e.name.lower(): e for e in _visible(paths[0], ImportReport()) if e.is_dir()}
    return [found[name] for name in sorted(found)] if found.keys() == FOLDERS else []


def _is_class(mask: HostArray, name: str) -> HostArray:
    return np.isin(mask, [each for each in np.unique(mask) if label_name(each) == name.lower()])


def _listing(path: Path, labelled: bool, report: ImportReport) -> list[tuple[Path, str]]:
    """Return each file below `path` with its class, which is "" if there are no labels."""
    with explained("read", path):
        if not path.is_dir() and (path.suffix.lower() == ".bin" or not labelled):
            return [(path, "")]
        if (path / "data_batch_1.bin").exists():
            raise UserError(
                f"{path} holds both of CIFAR-10's splits. Give {path}/data_batch_*.bin or "
                f"{path}/test_batch.bin."
            )
        if labelled:
            files = list(_by_class(path, report))
        else:
            files = [(file, "") for file in _files_below(path, report)]
    if not files:
        where = " in subfolders, one per class" if labelled else ""
        raise UserError(f"{path} has no images{where}.")
    return files


def _by_class(folder: Path, report: ImportReport) -> Iterator[tuple[Path, str]]:
    for each in _visible(folder, report):
        if not each.is_dir():
            report.left_out("files that are in no class's folder", each)
        elif not (files := _files_below(each, report)):
            report.left_out("folders with no files", each)
        else:
            if (name := tidy(each.name)) != each.name:
                report.changed("classes respelt", f"{each.name!r} as {name!r}")
            yield from ((file, name) for file in files)


def _visible(folder: Path, report: ImportReport) -> Iterator[Path]:
    for each in sorted(folder.iterdir()):
        if each.name[0] == "." or each.name.lower() in CLUTTER:
            report.left_out("hidden files and folders", each)
        else:
            yield each


def _files_below(folder: Path, report: ImportReport) -> list[Path]:
    found = (_files_below(e, report) if e.is_dir() else [e] for e in _visible(folder, report))
    return [file for files in found for file in files]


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

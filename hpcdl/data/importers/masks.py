"""Finds each image's segmentation mask by its name, and reads the classes in it."""

import re
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from hpcdl.data import HostArray
from hpcdl.data.import_report import ImportReport
from hpcdl.data.importers.pixels import opened_image
from hpcdl.errors import UserError, some
from hpcdl.text import tidy

FOLDERS = {"images", "masks"}
MANY_LEVELS = 64
_ENDING = re.compile(r"[-_. ](masks?|seg|segmentation|labels?|gt)$")


class MaskFolder:
    def __init__(self, folder: Path, files: Sequence[Path], report: ImportReport) -> None:
        self._folder, self._files, self._report = folder, files, report
        self._by_name: dict[str, list[Path]] = defaultdict(list)
        self._owners: dict[Path, Path] = {}
        for path in files:
            self._by_name[_key(path)].append(path)
            if (short := _ENDING.sub("", _key(path))) != _key(path):
                self._by_name[short].append(path)

    def of(self, image: Path, root: Path) -> Path:
        """Return an image's mask, preferring the one in the same subfolder if several match."""
        found, within = self._by_name[_key(image)], image.parent.relative_to(root)
        found = [each for each in found if each.parent == self._folder / within] or found
        if len(found) != 1:
            fault = f"matches {some(map(str, found))}" if found else f"has none in {self._folder}"
            raise UserError(f"{image} needs one mask of its name, but {fault}.")
        if (owner := self._owners.setdefault(found[0], image)) != image:
            raise UserError(f"{found[0]} matches both {owner} and {image}. Rename one.")
        return found[0]

    def report_unused(self) -> None:
        unused = (each for each in self._files if each not in self._owners)
        self._report.left_out("masks that fit no image", *unused)


def _key(path: Path) -> str:
    return tidy(path.stem).casefold()


def read_mask(
    path: Path, own_size: tuple[int, int], size: tuple[int, int] | None, report: ImportReport
) -> HostArray:
    """Return a mask as grey levels or palette indices, or else as colours such as "#ff0000".

    `own_size` is its image's width and height, and `size` is the height and width to scale it to.
    """
    from PIL import Image, ImageOps

    with opened_image(path) as image:
        if image.format in ("JPEG", "MPO"):
            raise UserError(f"{path} is a JPEG, which blurs a mask's classes. Save masks as PNG.")
        mask = ImageOps.exif_transpose(image)
    if mask.size != own_size:
        sizes = (" x ".join(map(str, each)) for each in (mask.size, own_size))
        raise UserError("{} is {} pixels, but its image is {}.".format(path, *sizes))
    if size and mask.size != size[::-1]:
        mask = ImageOps.fit(mask, size[::-1], Image.Resampling.NEAREST)
    if len(mask.getbands()) == 1:
        values = np.asarray(mask.convert("L") if mask.mode == "1" else mask)
    else:  # transparent pixels are background
        values = _colours(np.asarray(mask.convert("RGBA")))
    if len(np.unique(values)) > MANY_LEVELS:
        cure = "Were their edges smoothed? Each level is a class."
        report.warn(f"masks with over {MANY_LEVELS} levels", path, cure=cure)
    return values


def _colours(rgba: HostArray) -> HostArray:
    packed = (rgba[..., :3] @ [1 << 16, 1 << 8, 1]) * (rgba[..., 3] > 0)
    if not (packed % 0x010101).any():
        return np.asarray(packed // 0x010101)
    distinct, which = np.unique(packed, return_inverse=True)
    names = [f"#{each:06x}" if each % 0x010101 else str(each // 0x010101) for each in distinct]
    return np.asarray(np.array(names)[which].reshape(packed.shape))

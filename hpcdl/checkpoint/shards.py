"""The folders in which groups store their shards. docs/formats.md describes them."""

import hashlib
import shutil
from collections.abc import Collection, Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

import h5py
import msgspec

from hpcdl.checkpoint.hdf5 import is_whole
from hpcdl.errors import UserError, import_extra
from hpcdl.files import check_seal, check_version, flush_to_disk, sealed_json

FOLDER, MANIFEST = "shards", "manifest.json"
FORMAT, VERSION = "hpcdl-shards", 1


class StoredFile(msgspec.Struct, frozen=True):
    bytes: int
    sha256: str

    @classmethod
    def of(cls, path: Path) -> "StoredFile":
        with path.open("rb") as file:
            return cls(path.stat().st_size, hashlib.file_digest(file, "sha256").hexdigest())


class Manifest(msgspec.Struct, frozen=True, tag=FORMAT, tag_field="format"):
    version: int
    files: dict[str, StoredFile]


def write_manifest(folder: Path, files: dict[str, StoredFile]) -> None:
    (folder / MANIFEST).write_bytes(sealed_json(Manifest(VERSION, files)))
    flush_to_disk(folder / MANIFEST)


def read_manifest(folder: Path) -> Manifest:
    """It also checks the files' sizes. Their contents are checked by whoever reads them."""
    try:
        check_seal(text := (folder / MANIFEST).read_bytes())
        manifest = msgspec.json.decode(text, type=Manifest)
        for name, stored in manifest.files.items():
            if (folder / name).stat().st_size != stored.bytes:
                raise ValueError(f"{name} has another size")
    except (OSError, ValueError, msgspec.DecodeError) as error:
        raise UserError(f"{folder} is damaged ({error}). Restore it from a copy.") from error
    check_version(folder, manifest.version, VERSION)
    return manifest


def checkpoint_folder(number: int, worker: int | None = None) -> str:
    """The name of the main group's folder, which has the centre, or of another group's."""
    return f"{number:06d}" if worker is None else f"{number:06d}-{worker}"


def shards_of(file: h5py.Group) -> Path | None:
    """The folder that a model or a worker's file names: beside the file, or one folder up."""
    if "shards" not in file.attrs:
        return None
    path, name = Path(file.file.filename), Path(FOLDER, file.attrs["shards"])
    for folder in (parent / name for parent in path.resolve().parents[:2]):
        if folder.is_dir():
            return folder
    raise UserError(
        f"{path} has its tensors in its run's {name}, which is missing or is still being written."
    )


def open_shards(folder: Path) -> Any:
    """A `ShardReader`. Only PyTorch can read the tensors."""
    return import_extra("hpcdl.torch.groups.storage", "torch").ShardReader(folder)


def names_in(path: Path) -> set[str]:
    """Of the folders that a model, a checkpoint or a worker's file needs."""
    with h5py.File(path, "r", locking=False) as file:
        groups = (file[name] for name in ("/", "centre", "best") if name in file)
        names = {group.attrs["shards"] for group in groups if "shards" in group.attrs}
    return names | {name.partition("-")[0] for name in names if name[0].isdigit()}


def are_shards_whole(checkpoint: Path) -> bool:
    """By their manifests, as the server should not read every byte."""
    try:
        for name in names_in(checkpoint):
            read_manifest(checkpoint.parents[1] / FOLDER / name)
    except UserError:
        return False
    return True


def unspared(run: Path, spared: Collection[str], from_checkpoint: int) -> list[Path]:
    """The run's folders, except for these and for those of its newest checkpoints."""
    folders = {each: each.name.partition("-")[0] for each in (run / FOLDER).glob("[!.]*")}
    older = (k for k, v in folders.items() if not v.isdigit() or int(v) < from_checkpoint)
    return [each for each in older if each.name not in spared]


def remove_unused(run: Path, folders: Iterable[Path]) -> None:
    """If one of the run's files cannot be read, nothing is known to be unused."""
    files = {*run.glob("*.h5"), *run.glob("*/*.h5")} - {run / "frozen.h5"}
    with suppress(OSError, UserError):
        used = {name for path in files if is_whole(path) for name in names_in(path)}
        for folder in (each for each in folders if each.name not in used):
            shutil.rmtree(folder)

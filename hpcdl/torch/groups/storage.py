"""Writes and reads a folder of shards, with `torch.distributed.checkpoint`."""

import os
import pickle
import warnings
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
import numpy as np
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.device_mesh import DeviceMesh

from hpcdl.checkpoint.shards import StoredFile, read_manifest, write_manifest
from hpcdl.errors import UserError, WriteError
from hpcdl.files import explained, written_whole
from hpcdl.native.backends.base import HostArray
from hpcdl.state import rows_of
from hpcdl.torch.groups.group import Group, own_group
from hpcdl.torch.groups.sharding import from_rows, local

METADATA = ".metadata"
# PyTorch pickles that file. These are all that it needs, and none of them runs other code.
_CHECKPOINT = "torch.distributed.checkpoint"
_HARMLESS = {
    f"{_CHECKPOINT}.metadata": {
        *("Metadata", "MetadataIndex", "StorageMeta", "TensorProperties", "_MEM_FORMAT_ENCODING"),
        *("BytesStorageMetadata", "ChunkStorageMetadata", "TensorStorageMetadata"),
    },
    f"{_CHECKPOINT}.filesystem": {"_StorageInfo"},
    "torch.serialization": {"_get_layout"},
    "torch": {"Size", *(k for k, v in vars(torch).items() if isinstance(v, torch.dtype))},
    "pathlib": {"PosixPath"},
    "pathlib._local": {"PosixPath"},
}


class Part(NamedTuple):
    """What a rank has of a tensor."""

    values: HostArray
    rows: int | None = None  # of the whole tensor, if these are only this rank's


def write_shards(folder: Path, parts: Mapping[str, Part], group: Group) -> None:
    """All ranks of the group call it. The folder appears once all have written their file.

    Raises:
        WriteError: On every rank, if one could not write.
    """
    tensors = {name: _as_tensor(part, group) for name, part in parts.items()}
    with ExitStack() as publishing:
        own = b""
        with suppress(WriteError):  # the others must hear of it too
            own = b"" if group.rank else bytes(publishing.enter_context(written_whole(folder)))
        if not (name := group.share(own)[0]):
            raise WriteError(f"cannot write {folder.parent}")
        draft = Path(os.fsdecode(name))
        try:
            dcp.save(tensors, checkpoint_id=draft, process_group=group.channel)  # type: ignore[attr-defined]
        except dcp.CheckpointException as error:  # type: ignore[attr-defined]
            cause = next(iter(error.failures.values()))[0]
            raise WriteError(f"cannot write {folder}: {cause}") from None
        paths = [*draft.glob(f"__{group.rank}_*"), *([] if group.rank else [draft / METADATA])]
        lists = group.share(msgspec.json.encode({path.name: StoredFile.of(path) for path in paths}))
        if not group.rank:
            files = (msgspec.json.decode(each, type=dict[str, StoredFile]) for each in lists)
            write_manifest(draft, {name: file for each in files for name, file in each.items()})


def _as_tensor(part: Part, group: Group) -> torch.Tensor:
    tensor = torch.from_numpy(np.require(part.values, requirements="W"))
    if part.rows is None:
        return tensor
    return from_rows(tensor, (part.rows, *tensor.shape[1:]), _host_mesh(group))


@cache
def _host_mesh(group: Group) -> DeviceMesh:
    return DeviceMesh.from_group(group.channel, "cpu")


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if name not in _HARMLESS.get(module, ()):
            raise pickle.UnpicklingError(f"it asks for {module}.{name}")
        return super().find_class(module, name)


class ShardReader(dcp.FileSystemReader):  # type: ignore[name-defined, misc]
    """Reads one tensor at a time, and checks each file before it first reads from it."""

    def __init__(self, folder: Path) -> None:
        super().__init__(folder)
        self._folder, self._unchecked = folder, read_manifest(folder).files
        self._known = {*self._unchecked}
        self._check(METADATA)
        with explained("read", folder), (folder / METADATA).open("rb") as file:
            try:
                self._metadata = _Unpickler(file).load()
            except pickle.UnpicklingError as error:
                raise UserError(f"{folder} is not a checkpoint of hpcdl's: {error}.") from error
        self.tensors = self._metadata.state_dict_metadata

    def names(self, prefix: str) -> list[str]:
        return [name.removeprefix(prefix) for name in self.tensors if name.startswith(prefix)]

    def read(self, name: str, own_rows: bool = False) -> HostArray:
        """The whole tensor, or the rows of this rank in its present group."""
        if name not in self.tensors:
            raise UserError(f"{self._folder} does not fit this model, as it has no {name}.")
        shape, group = self.tensors[name].size, own_group()
        target = torch.empty(shape, dtype=self.tensors[name].properties.dtype, device="meta")
        if own_rows and group.size > 1:
            rows = torch.empty_like(target[rows_of(shape[0], group.rank, group.size)], device="cpu")
            target = from_rows(rows, shape, _host_mesh(group))
        else:
            target = torch.empty_like(target, device="cpu")
        with self._explained(), warnings.catch_warnings(action="ignore"):  # of the missing group
            dcp.load({name: target}, storage_reader=self, no_dist=True)  # type: ignore[attr-defined]
        return np.asarray(local(target).numpy())

    def read_metadata(self, *_: Any, **__: Any) -> Any:
        return self._metadata

    def read_data(self, plan: Any, planner: Any) -> Any:
        for item in plan.items:
            self._check(self.storage_data[item.storage_index].relative_path)
        return super().read_data(plan, planner)

    def _check(self, name: str) -> None:
        stored, path = self._unchecked.pop(name, None), self._folder / name
        with explained("read", path):
            if name not in self._known or (stored and stored != StoredFile.of(path)):
                raise UserError(f"{path} is damaged. Restore it from a copy.")

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except dcp.CheckpointException as error:  # type: ignore[attr-defined]
            cause = next(iter(error.failures.values()))[0]
            if isinstance(cause, UserError):
                raise cause from None
            raise UserError(f"cannot read {self._folder}: {cause}") from None

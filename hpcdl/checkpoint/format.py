"""A checkpoint's HDF5 file. docs/formats.md describes it."""

import hashlib
import io
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

import h5py
import msgspec

from hpcdl.backends.base import HostArray
from hpcdl.checkpoint.model import Model, ModelSpec, read_model, read_spec, write_model
from hpcdl.easgd.ledger import LedgerState
from hpcdl.easgd.scoring import CentreSnapshot, Evaluated
from hpcdl.easgd.server import Progress
from hpcdl.errors import UserError
from hpcdl.files import check_version, explained, written_whole
from hpcdl.state import StateLayout

FORMAT = "hpcdl-checkpoint"
VERSION = 1
USER_BLOCK = 512  # bytes that HDF5 leaves to us; they begin with the SHA-256 of the rest


@dataclass(frozen=True)
class Checkpoint:
    spec: ModelSpec
    layout: StateLayout
    identity: dict[str, Any]  # the settings and data that may not change on resuming
    progress: Progress
    private_state: dict[str, HostArray]


class _Facts(msgspec.Struct):
    identity: dict[str, Any]
    ledger: LedgerState
    train_seconds: float
    best_metrics: dict[str, Any] | None
    scores_without_gain: int
    unscored: int


def as_model(spec: ModelSpec, layout: StateLayout, snapshot: CentreSnapshot) -> Model:
    return Model(spec, layout, snapshot.state, snapshot.epochs, snapshot.samples)


def _digest(raw: IO[bytes]) -> bytes:
    raw.seek(USER_BLOCK)
    digest = hashlib.sha256()
    while block := raw.read(1 << 20):
        digest.update(block)
    return digest.hexdigest().encode()


def save_checkpoint(checkpoint: Checkpoint, path: Path) -> None:
    progress = checkpoint.progress
    snapshots = {"centre": progress.centre} | (
        {"best": progress.best.snapshot} if progress.best else {}
    )
    snapshots |= {f"unscored/{index}": each for index, each in enumerate(progress.unscored)}
    facts = _Facts(
        checkpoint.identity,
        progress.ledger,
        progress.train_seconds,
        progress.best.metrics if progress.best else None,
        progress.scores_without_gain,
        len(progress.unscored),
    )
    with written_whole(path) as draft, io.BytesIO() as raw:
        with h5py.File(raw, "w", userblock_size=USER_BLOCK) as file:
            file.attrs.update(format=FORMAT, version=VERSION)
            file["progress"] = msgspec.json.encode(facts).decode()
            for name, each in snapshots.items():
                group = file.create_group(name)
                write_model(as_model(checkpoint.spec, checkpoint.layout, each), group)
                group.attrs["exchanges"] = each.number
            for name, values in checkpoint.private_state.items():
                file[f"worker/{name}"] = values
        digest = _digest(raw)
        raw.seek(0)
        raw.write(digest)
        draft.write_bytes(raw.getvalue())


def is_whole(path: Path) -> bool:
    with explained("read", path), path.open("rb") as raw:
        return raw.read(64) == _digest(raw)


def load_checkpoint(
    path: Path, layout: StateLayout, check_identity: Callable[[dict[str, Any]], None]
) -> Checkpoint:
    """Ask `is_whole` first, since HDF5 can crash on a damaged file."""
    with h5py.File(path, "r", locking=False) as file:
        check_version(path, int(file.attrs["version"]), VERSION)
        facts = msgspec.json.decode(file["progress"][()], type=_Facts)
        check_identity(facts.identity)
        try:
            return _read(file, facts, read_spec(file["centre"]), layout)
        except (KeyError, ValueError) as error:  # a user's layer has other tensors by now
            raise UserError(f"{path} does not fit this model ({error}).") from error


def _read(file: h5py.File, facts: _Facts, spec: ModelSpec, layout: StateLayout) -> Checkpoint:
    def snapshot(name: str) -> CentreSnapshot:
        model, exchanges = read_model(file[name], spec, layout), int(file[name].attrs["exchanges"])
        return CentreSnapshot(exchanges, model.epochs, model.samples, model.state)

    best = (
        Evaluated("valid", snapshot("best"), facts.best_metrics, True, [])
        if facts.best_metrics
        else None
    )
    unscored = [snapshot(f"unscored/{index}") for index in range(facts.unscored)]
    progress = Progress(
        snapshot("centre"),
        facts.ledger,
        facts.train_seconds,
        best,
        facts.scores_without_gain,
        unscored,
    )
    names: list[str] = []
    if "worker" in file:
        file["worker"].visit(names.append)
    nodes = {name: file["worker"][name] for name in names}
    private = {name: node[...] for name, node in nodes.items() if isinstance(node, h5py.Dataset)}
    return Checkpoint(spec, layout, facts.identity, progress, private)

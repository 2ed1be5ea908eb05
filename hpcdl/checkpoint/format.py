"""A checkpoint's HDF5 file. docs/formats.md describes it."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import h5py
import msgspec
import numpy as np

from hpcdl.checkpoint.fingerprint import FINGERPRINT, FROZEN
from hpcdl.checkpoint.hdf5 import arrays_in, new_file
from hpcdl.checkpoint.model import (
    CHECKPOINT_FORMAT,
    VELOCITY,
    Frozen,
    Model,
    ModelSpec,
    NamedArrays,
    read_model,
    read_spec,
    write_frozen,
    write_model,
    write_tensors,
)
from hpcdl.checkpoint.shards import open_shards, shards_of
from hpcdl.engine.protocol.ledger import LedgerState
from hpcdl.engine.protocol.scoring import CentreSnapshot, Evaluated
from hpcdl.engine.protocol.server import Progress
from hpcdl.errors import UserError
from hpcdl.files import check_version
from hpcdl.native.backends.base import HostArray
from hpcdl.state import StateLayout

FORMAT, VERSION = CHECKPOINT_FORMAT, 6


@dataclass(frozen=True)
class Checkpoint:
    spec: ModelSpec
    layout: StateLayout
    identity: dict[str, Any]  # the settings and data that may not change on resuming
    progress: Progress
    # The rest is only written. Each rank that needs these two reads them with `read_group`.
    private_state: NamedArrays = ()
    frozen: Frozen = tuple
    exchange: Mapping[str, str] = field(default_factory=dict)  # the mode, the wire and the reason
    worker_files: int = 0  # that a script's workers write for it

    @property
    def is_of_script(self) -> bool:
        return self.spec.module is not None and self.spec.module.name is None

    @property
    def when(self) -> str:
        centre = self.progress.centre
        in_steps = self.identity.get("train.steps")
        return f"step {centre.steps:,}" if in_steps else f"epoch {centre.epochs:.2f}"


class _Facts(msgspec.Struct, omit_defaults=True):
    identity: dict[str, Any]
    ledger: LedgerState
    train_seconds: float
    best_metrics: dict[str, Any] | None
    scores_without_gain: int
    unscored: int
    skipped: int = 0
    exchanged_bytes: int = 0


def as_model(
    spec: ModelSpec, layout: StateLayout, snapshot: CentreSnapshot, frozen: Frozen = tuple
) -> Model:
    shards = Path(snapshot.shards) if snapshot.shards else None
    return Model(spec, layout, snapshot.state, snapshot.epochs, snapshot.samples, frozen, shards)


def as_snapshot(
    model: Model, layout: StateLayout, exchanges: int, steps: int, is_held: bool
) -> CentreSnapshot:
    """If the centre `is_held` by groups, shards are left for those to read."""
    shards = model.shards.name if model.shards and is_held else ""
    state = model.state if shards else model.state_as(layout)
    return CentreSnapshot(exchanges, model.epochs, model.samples, state, steps, shards)


def save_checkpoint(checkpoint: Checkpoint, path: Path, when_written: Callable[[], None]) -> None:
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
        progress.skipped,
        progress.exchanged_bytes,
    )
    with new_file(path, sealed=True, when_written=when_written) as file:
        file.attrs.update(format=FORMAT, version=VERSION, **checkpoint.exchange)
        file.attrs["worker_files"] = checkpoint.worker_files
        file["progress"] = msgspec.json.encode(facts).decode()
        for name, each in snapshots.items():
            group = file.create_group(name)
            write_model(as_model(checkpoint.spec, checkpoint.layout, each), group)
            group.attrs.update(exchanges=each.number, steps=each.steps)
        if (velocity := progress.velocity) is not None:
            layout = checkpoint.layout
            write_tensors(
                ((k, layout.view(velocity, k)) for k in layout.parameters), file, "velocity"
            )
        write_frozen(checkpoint.frozen, file)
        for name, values in checkpoint.private_state:
            file[f"worker/{name}"] = values


def load_checkpoint(
    path: Path,
    layout: StateLayout,
    check_identity: Callable[[dict[str, Any]], None],
    is_held: bool = False,
) -> Checkpoint:
    """Ask `is_whole` first."""
    with h5py.File(path, "r", locking=False) as file:
        check_version(path, int(file.attrs["version"]), VERSION)
        facts = msgspec.json.decode(file["progress"][()], type=_Facts)
        for name in _frozen_sums(facts):
            facts.identity[FINGERPRINT][name] = None
        check_identity(facts.identity)
        try:
            return _read(file, facts, read_spec(file["centre"]), layout, is_held)
        except (KeyError, ValueError) as error:  # a user's layer has other tensors by now
            raise UserError(f"{path} does not fit this model ({error}).") from error


def frozen_sums(path: Path) -> dict[str, list[float]]:
    """The sum and norm that a checkpoint before version 5 has in place of a tensor's checksum."""
    with h5py.File(path, "r", locking=False) as file:
        if file.attrs["format"] != FORMAT:
            return {}
        return _frozen_sums(msgspec.json.decode(file["progress"][()], type=_Facts))


def _frozen_sums(facts: _Facts) -> dict[str, list[float]]:
    recorded = facts.identity.get(FINGERPRINT, {}).items()
    return {k: v for k, v in recorded if k.startswith(FROZEN) and isinstance(v, list)}


def _read(
    file: h5py.File, facts: _Facts, spec: ModelSpec, layout: StateLayout, is_held: bool
) -> Checkpoint:
    def snapshot(name: str) -> CentreSnapshot:
        model, exchanges = read_model(file[name], spec, layout), int(file[name].attrs["exchanges"])
        return as_snapshot(model, layout, exchanges, int(file[name].attrs.get("steps", 0)), is_held)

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
        facts.skipped,
        facts.exchanged_bytes,
        None if is_held else _velocity(file, layout),
    )
    return Checkpoint(spec, layout, facts.identity, progress)


def _velocity(file: h5py.File, layout: StateLayout) -> HostArray | None:
    tensors = arrays_in(file["velocity"]) if "velocity" in file else iter(())
    if folder := shards_of(file["centre"]):
        reader = open_shards(folder)
        tensors = ((name, reader.read(VELOCITY + name)) for name in reader.names(VELOCITY))
    velocity = None
    for name, values in tensors:
        velocity = np.zeros(layout.parameter_size, np.float32) if velocity is None else velocity
        layout.assign(velocity, name, values)
    return velocity

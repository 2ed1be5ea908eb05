"""A model, and its HDF5 file. docs/formats.md describes the file."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, TypeAlias

import h5py
import msgspec
import numpy as np
from xxhash import xxh3_64_hexdigest

from hpcdl.checkpoint.fingerprint import FROZEN, Fingerprint
from hpcdl.checkpoint.hdf5 import arrays_in, is_sealed, is_whole, new_file
from hpcdl.checkpoint.shards import open_shards, shards_of
from hpcdl.config import SettingError
from hpcdl.data.alignment import align, ordered_like
from hpcdl.data.manifest import Schema
from hpcdl.data.provenance import Seen
from hpcdl.data.scaling import Scaling
from hpcdl.errors import UserError
from hpcdl.files import check_version
from hpcdl.native.backends.base import HostArray
from hpcdl.state import StateLayout
from hpcdl.tasks import Task, task_of

FORMAT = "hpcdl-model"
VERSION = 4
CHECKPOINT_FORMAT, FROZEN_FORMAT, FROZEN_FILE = "hpcdl-checkpoint", "hpcdl-frozen", "frozen.h5"
MODEL, VELOCITY = "model.", "velocity."  # before a tensor's name, in a folder of shards
MOST_COMPRESSION = 1032  # deflate's best, in case a tool has repacked the file


NamedArrays: TypeAlias = Iterable[tuple[str, HostArray]]
Frozen: TypeAlias = Callable[[], NamedArrays]  # a module's frozen parameters, one at a time


@dataclass(frozen=True)
class SharedFrozen:
    """`Frozen` parameters that lie in a run's frozen.h5, so that its other files only name them."""

    path: Path
    checksum: str

    def __call__(self) -> NamedArrays:
        return read_group(self.path, "frozen")


def shared_frozen(run: Path, fingerprint: Fingerprint) -> SharedFrozen:
    checksums = [each for each in fingerprint.items() if each[0].startswith(FROZEN)]
    return SharedFrozen(run / FROZEN_FILE, xxh3_64_hexdigest(ascii(checksums).encode()))


class AdapterSpec(msgspec.Struct, frozen=True):
    """A PEFT adapter, as `save_pretrained` would write it."""

    config: dict[str, Any]
    tensors: dict[str, str]  # the stored name of each


class ModuleSpec(msgspec.Struct, frozen=True):
    """What is known of a PyTorch model without running any code."""

    name: str | None  # under which it is registered; None is one from a user's own loop
    options: dict[str, Any] = {}
    seed: int = 0  # that it is made with
    dtypes: dict[str, str] = {}  # of each tensor in its state dict
    aliases: dict[str, str] = {}  # the first name of each that is tied to an earlier one
    frozen: tuple[str, ...] = ()  # as train.freeze names them
    # The stored name and the type of each key of its `state_dict`, if that has been overridden.
    exported: dict[str, tuple[str, str]] | None = None
    adapter: AdapterSpec | None = None
    config: dict[str, Any] | None = None  # of a Transformers model, as in its config.json

    def state_keys(self) -> dict[str, tuple[str, str]]:
        """Those of its state dict, each with its stored name and its type."""
        usual = {key: (self.aliases.get(key, key), dtype) for key, dtype in self.dtypes.items()}
        return usual if self.exported is None else self.exported


@dataclass(frozen=True)
class ModelSpec:
    """All of a model but its weights."""

    layers: tuple[dict[str, Any], ...]
    schema: Schema
    input_scaling: Scaling
    target_scaling: Scaling
    class_weights: tuple[float, ...] = ()
    window: int = 1  # the steps in which recordings are walked
    beam: int = 1
    longest_text: int = 0  # in the training data
    module: ModuleSpec | None = None  # in place of `layers`
    # Of each training behind it, the last one last. None is one that kept no record.
    trained_on: tuple[Seen | None, ...] = (None,)

    def has_outputs_of(self, other: "ModelSpec") -> bool:
        old, new = other.schema, self.schema
        return (old.task, old.classes, old.targets) == (new.task, new.classes, new.targets)

    def ordered_like(self, other: "ModelSpec") -> "ModelSpec":
        """With its inputs, targets and classes in the places that they have in `other`."""
        schema = ordered_like(self.schema, other.schema)
        if schema == self.schema:
            return self
        places, weights = align("the data", self.schema, schema), self.class_weights
        order = places.classes or (None if schema.target_shape else places.targets)
        return replace(
            self,
            schema=schema,
            input_scaling=self.input_scaling.taken(places.inputs),
            target_scaling=self.target_scaling.taken(places.targets),
            class_weights=tuple(weights[at] for at in order) if weights and order else weights,
        )

    def task(self) -> Task:
        return task_of(
            self.schema, self.target_scaling, self.class_weights, self.beam, self.longest_text
        )


@dataclass(frozen=True)
class Model:
    spec: ModelSpec
    layout: StateLayout
    state: HostArray
    epochs: float  # of training behind it
    samples: int
    frozen: Frozen = tuple
    shards: Path | None = None  # the folder that has its tensors, if `state` is empty

    def tensors(self) -> NamedArrays:
        """Those in shards are read one at a time."""
        read = self.reader()
        yield from ((name, read(name)) for name in self.layout.tensors)
        yield from self.frozen()

    def reader(self) -> Callable[[str], HostArray]:
        """Of the tensors that are not frozen, by name."""
        if not self.shards:
            return partial(self.layout.values, self.state)
        reader = open_shards(self.shards)
        return lambda name: reader.read(MODEL + name)

    def state_as(self, layout: StateLayout) -> HostArray:
        """In another layout of the same tensors. Which buffers are averaged has changed."""
        if layout == self.layout and not self.shards:
            return self.state
        state, read = np.zeros(layout.size, np.float32), self.reader()
        try:
            for name in layout.tensors | self.layout.tensors:
                layout.assign(state, name, read(name))
        except (KeyError, ValueError) as error:
            raise UserError(f"does not fit this model ({error}).") from error
        return state


def save_model(model: Model, path: Path) -> None:
    with new_file(path, sealed=True) as file:
        write_model(model, file)
        write_frozen(model.frozen, file)


def write_frozen(frozen: Frozen, file: h5py.Group) -> None:
    if isinstance(frozen, SharedFrozen):
        file.attrs["frozen"] = frozen.checksum
    else:
        write_tensors(frozen(), file, "frozen")


def share_frozen(frozen: Frozen, shared: SharedFrozen) -> None:
    """Writes the file, unless an earlier start of the run has."""
    with suppress(UserError):
        if _frozen_checksum(shared.path) == shared.checksum:
            return
    with new_file(shared.path, sealed=True) as file:
        file.attrs.update(format=FROZEN_FORMAT, version=1, checksum=shared.checksum)
        write_tensors(frozen(), file, "frozen")


def _frozen_checksum(path: Path) -> str | None:
    _check_whole(path)
    with _opened(path) as file:
        checksum: str | None = file.attrs.get("checksum")
        return checksum


def _frozen_file(path: Path, checksum: str) -> Path:
    """Beside the file, or one folder up, as for a checkpoint."""
    for each in (folder / FROZEN_FILE for folder in path.resolve().parents[:2]):
        if each.is_file() and _frozen_checksum(each) == checksum:
            return each
    raise UserError(
        f"{path} has its frozen parameters in its run's {FROZEN_FILE}. Put that file beside it."
    )


def write_model(model: Model, file: h5py.Group) -> None:
    spec = model.spec
    file.attrs.update(format=FORMAT, version=VERSION)
    file.attrs.update(epochs=model.epochs, samples=model.samples)
    file.attrs.update(window=spec.window, beam=spec.beam, longest_text=spec.longest_text)
    file["class_weights"] = np.array(spec.class_weights, np.float64)
    file["layers"] = msgspec.json.encode(spec.layers).decode()
    file["schema"] = msgspec.json.encode(spec.schema).decode()
    file["trained_on"] = msgspec.json.encode(spec.trained_on).decode()
    for name, scaling in (("inputs", spec.input_scaling), ("targets", spec.target_scaling)):
        file[f"scaling/{name}/mean"] = scaling.mean
        file[f"scaling/{name}/deviation"] = scaling.deviation
        file[f"scaling/{name}"].attrs.update(clip=scaling.clip, per_sequence=scaling.per_sequence)
    inputs = spec.input_scaling
    file["scaling/inputs"].attrs.update(untrimmed=inputs.untrimmed, quiet=inputs.quiet)
    if spec.module:
        file["module"] = msgspec.json.encode(spec.module).decode()
        file["layout"] = msgspec.json.encode(model.layout).decode()
    if model.shards:
        file.attrs["shards"] = model.shards.name
    else:
        write_tensors(replace(model, frozen=tuple).tensors(), file, "state")


def write_tensors(tensors: NamedArrays, file: h5py.Group, group: str) -> None:
    for name, values in tensors:
        has_chunks = bool(values.ndim and values.size)  # which a checksum needs
        file.create_dataset(f"{group}/{name}", data=values, fletcher32=has_chunks)


def read_model_file(path: Path, layout_of: Callable[[ModelSpec], StateLayout]) -> Model:
    """A model, or a checkpoint's centre. `layout_of` is asked only about hpcdl's own layers."""
    _check_whole(path)
    with _opened(path) as whole:
        file = whole["centre"] if whole.attrs.get("format") == CHECKPOINT_FORMAT else whole
        if file.attrs.get("format") != FORMAT:
            raise UserError(f"{path} is not an hpcdl model. Give a run's folder.")
        check_version(path, int(file.attrs["version"]), VERSION)
        file.visititems(partial(_check_claim, path.stat().st_size))
        spec = read_spec(file)
        layout = _stored_layout(file) if spec.module else layout_of(spec)
        if "shards" not in file.attrs and layout.size > MOST_COMPRESSION * path.stat().st_size:
            raise ValueError(f"its layout claims {layout.size:,} numbers")
        return replace(read_model(file, spec, layout), frozen=partial(read_group, path, "frozen"))


def _check_whole(path: Path) -> None:
    if is_sealed(path) and not is_whole(path):
        raise UserError(f"{path} is damaged. Restore it from a copy.")


def read_group(path: Path, group: str) -> NamedArrays:
    """Of a model or a checkpoint, which need not have it."""
    with _opened(path) as file:
        if group == "frozen" and "frozen" in file.attrs:
            yield from read_group(_frozen_file(path, file.attrs["frozen"]), group)
        elif group in file:
            yield from arrays_in(file[group])


def _stored_layout(file: h5py.Group) -> StateLayout:
    return msgspec.json.decode(file["layout"][()], type=StateLayout)


@contextmanager
def _opened(path: Path) -> Iterator[h5py.File]:
    try:
        with h5py.File(path, "r", locking=False) as file:
            yield file
    except SettingError as error:
        raise error.located(path, {}) from error
    except (OSError, KeyError, TypeError, ValueError, RecursionError, msgspec.DecodeError) as error:
        raise UserError(f"{path} is not a whole hpcdl model ({error}).") from error


def _check_claim(file_bytes: int, name: str, entry: h5py.HLObject) -> None:
    if isinstance(entry, h5py.Dataset) and entry.nbytes > MOST_COMPRESSION * file_bytes:
        raise ValueError(f"{name} claims {entry.nbytes:,} bytes")


def read_spec(file: h5py.Group) -> ModelSpec:
    def scaling(name: str) -> Scaling:
        group = file[f"scaling/{name}"]
        options = float(group.attrs["clip"]), bool(group.attrs["per_sequence"])
        newer = (bool(group.attrs.get(each, False)) for each in ("untrimmed", "quiet"))
        return Scaling(group["mean"][...], group["deviation"][...], *options, *newer)

    window, beam, longest = (int(file.attrs[name]) for name in ("window", "beam", "longest_text"))
    trained_on = file["trained_on"][()] if "trained_on" in file else b"[null]"
    return ModelSpec(
        msgspec.json.decode(file["layers"][()], type=tuple[dict[str, Any], ...]),
        msgspec.json.decode(file["schema"][()], type=Schema),
        scaling("inputs"),
        scaling("targets"),
        tuple(file["class_weights"][...].tolist()),
        window,
        beam,
        longest,
        msgspec.json.decode(file["module"][()], type=ModuleSpec) if "module" in file else None,
        msgspec.json.decode(trained_on, type=tuple[Seen | None, ...]),
    )


def read_model(file: h5py.Group, spec: ModelSpec, layout: StateLayout) -> Model:
    shards, totals = shards_of(file), (float(file.attrs["epochs"]), int(file.attrs["samples"]))
    state = np.zeros(0 if shards else layout.size, np.float32)
    for name in () if shards else layout.tensors:
        layout.assign(state, name, file["state"][name][...])
    return Model(spec, layout, state, *totals, shards=shards)

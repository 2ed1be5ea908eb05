"""A model, and its HDF5 file. docs/formats.md describes the file."""

import io
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import h5py
import msgspec
import numpy as np

from hpcdl.backends.base import HostArray
from hpcdl.config import SettingError
from hpcdl.data.manifest import Schema
from hpcdl.data.scaling import Scaling
from hpcdl.errors import UserError
from hpcdl.files import check_version, written_whole
from hpcdl.state import StateLayout
from hpcdl.tasks import Classify, Regress, Task, Transcribe

FORMAT = "hpcdl-model"
VERSION = 1
MOST_COMPRESSION = 1032  # deflate's best, in case a tool has repacked the file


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

    def task(self) -> Task:
        if self.schema.task == "classify":
            return Classify(self.schema.classes, self.class_weights)
        if self.schema.task == "transcribe":
            return Transcribe(self.schema.classes, self.beam, self.longest_text)
        return Regress(self.target_scaling)


@dataclass(frozen=True)
class Model:
    spec: ModelSpec
    layout: StateLayout
    state: HostArray
    epochs: float  # of training behind it
    samples: int


def save_model(model: Model, path: Path) -> None:
    image = io.BytesIO()  # HDF5 does not come back cleanly from a full disk, so it never meets one
    with h5py.File(image, "w") as file:
        write_model(model, file)
    with written_whole(path) as draft:
        draft.write_bytes(image.getbuffer())


def write_model(model: Model, file: h5py.Group) -> None:
    spec = model.spec
    file.attrs.update(format=FORMAT, version=VERSION)
    file.attrs.update(epochs=model.epochs, samples=model.samples)
    file.attrs.update(window=spec.window, beam=spec.beam, longest_text=spec.longest_text)
    file["class_weights"] = np.array(spec.class_weights, np.float64)
    file["layers"] = msgspec.json.encode(spec.layers).decode()
    file["schema"] = msgspec.json.encode(spec.schema).decode()
    for name, scaling in (("inputs", spec.input_scaling), ("targets", spec.target_scaling)):
        file[f"scaling/{name}/mean"] = scaling.mean
        file[f"scaling/{name}/deviation"] = scaling.deviation
        file[f"scaling/{name}"].attrs.update(clip=scaling.clip, per_sequence=scaling.per_sequence)
    for name in model.layout.tensors:
        values = model.layout.view(model.state, name)
        file.create_dataset(f"state/{name}", data=values, fletcher32=True)


def read_model_file(path: Path, layout_of: Callable[[ModelSpec], StateLayout]) -> Model:
    try:
        with h5py.File(path, "r", locking=False) as file:
            if file.attrs.get("format") != FORMAT:
                raise UserError(f"{path} is not an hpcdl model. Give a run's folder.")
            check_version(path, int(file.attrs["version"]), VERSION)
            file.visititems(partial(_check_claim, path.stat().st_size))
            spec = read_spec(file)
            return read_model(file, spec, layout_of(spec))
    except SettingError as error:
        raise error.located(path, {}) from error
    except (OSError, KeyError, ValueError, msgspec.DecodeError) as error:
        raise UserError(f"{path} is not a whole hpcdl model ({error}).") from error


def _check_claim(file_bytes: int, name: str, entry: h5py.HLObject) -> None:
    if isinstance(entry, h5py.Dataset) and entry.nbytes > MOST_COMPRESSION * file_bytes:
        raise ValueError(f"{name} claims {entry.nbytes:,} bytes")


def read_spec(file: h5py.Group) -> ModelSpec:
    def scaling(name: str) -> Scaling:
        group = file[f"scaling/{name}"]
        options = float(group.attrs["clip"]), bool(group.attrs["per_sequence"])
        return Scaling(group["mean"][...], group["deviation"][...], *options)

    return ModelSpec(
        msgspec.json.decode(file["layers"][()], type=tuple[dict[str, Any], ...]),
        msgspec.json.decode(file["schema"][()], type=Schema),
        scaling("inputs"),
        scaling("targets"),
        tuple(file["class_weights"][...].tolist()),
        *(int(file.attrs[name]) for name in ("window", "beam", "longest_text")),
    )


def read_model(file: h5py.Group, spec: ModelSpec, layout: StateLayout) -> Model:
    state = np.zeros(layout.size, np.float32)
    for name, (_, shape) in layout.tensors.items():
        if file["state"][name].shape != shape:
            raise ValueError(f"{name} should have the shape {shape}")
        layout.view(state, name)[...] = file["state"][name][...]
    return Model(spec, layout, state, float(file.attrs["epochs"]), int(file.attrs["samples"]))

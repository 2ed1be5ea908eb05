"""A model, and its HDF5 file. docs/formats.md describes the file."""

import io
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
from hpcdl.nn.architecture import Architecture
from hpcdl.nn.layers.base import Layer
from hpcdl.tasks import Classify, Regress, Task, Transcribe

FORMAT = "hpcdl-model"
VERSION = 1
MOST_COMPRESSION = 1032  # deflate's best, in case a tool has repacked the file


@dataclass(frozen=True)
class Design:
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

    def architecture(self) -> Architecture:
        return Architecture(self.layers, self.schema.shape, self.task().outputs, self.schema.kind)


@dataclass(frozen=True)
class Model:
    design: Design
    state: HostArray
    epochs: float  # of training behind it
    samples: int

    def layers(self) -> list[Layer]:
        """With each tensor's value a view of the state."""
        architecture = self.design.architecture()
        for name, tensor in architecture.tensors.items():
            tensor.value = architecture.view(self.state, name)
        return architecture.layers


def save_model(model: Model, path: Path) -> None:
    image = io.BytesIO()  # HDF5 does not come back cleanly from a full disk, so it never meets one
    with h5py.File(image, "w") as file:
        write_model(model, file)
    with written_whole(path) as draft:
        draft.write_bytes(image.getbuffer())


def write_model(model: Model, file: h5py.Group) -> None:
    design, architecture = model.design, model.design.architecture()
    file.attrs.update(format=FORMAT, version=VERSION)
    file.attrs.update(epochs=model.epochs, samples=model.samples)
    file.attrs.update(window=design.window, beam=design.beam, longest_text=design.longest_text)
    file["class_weights"] = np.array(design.class_weights, np.float64)
    file["layers"] = msgspec.json.encode(design.layers).decode()
    file["schema"] = msgspec.json.encode(design.schema).decode()
    for name, scaling in (("inputs", design.input_scaling), ("targets", design.target_scaling)):
        file[f"scaling/{name}/mean"] = scaling.mean
        file[f"scaling/{name}/deviation"] = scaling.deviation
        file[f"scaling/{name}"].attrs.update(clip=scaling.clip, per_sequence=scaling.per_sequence)
    for name in architecture.tensors:
        values = architecture.view(model.state, name)
        file.create_dataset(f"state/{name}", data=values, fletcher32=True)


def load_model(path: Path) -> Model:
    try:
        with h5py.File(path, "r", locking=False) as file:
            if file.attrs.get("format") != FORMAT:
                raise UserError(f"{path} is not an hpcdl model. Give a run's folder.")
            check_version(path, int(file.attrs["version"]), VERSION)
            file.visititems(partial(_check_claim, path.stat().st_size))
            return read_model(file)
    except SettingError as error:
        raise error.located(path, {}) from error
    except (OSError, KeyError, ValueError, msgspec.DecodeError) as error:
        raise UserError(f"{path} is not a whole hpcdl model ({error}).") from error


def _check_claim(file_bytes: int, name: str, entry: h5py.HLObject) -> None:
    if isinstance(entry, h5py.Dataset) and entry.nbytes > MOST_COMPRESSION * file_bytes:
        raise ValueError(f"{name} claims {entry.nbytes:,} bytes")


def read_model(file: h5py.Group) -> Model:
    def scaling(name: str) -> Scaling:
        group = file[f"scaling/{name}"]
        options = float(group.attrs["clip"]), bool(group.attrs["per_sequence"])
        return Scaling(group["mean"][...], group["deviation"][...], *options)

    design = Design(
        msgspec.json.decode(file["layers"][()], type=tuple[dict[str, Any], ...]),
        msgspec.json.decode(file["schema"][()], type=Schema),
        scaling("inputs"),
        scaling("targets"),
        tuple(file["class_weights"][...].tolist()),
        *(int(file.attrs[name]) for name in ("window", "beam", "longest_text")),
    )
    architecture = design.architecture()
    state = np.zeros(architecture.state_size, np.float32)
    for name, tensor in architecture.tensors.items():
        if file["state"][name].shape != tensor.shape:
            raise ValueError(f"{name} should have the shape {tensor.shape}")
        architecture.view(state, name)[...] = file["state"][name][...]
    return Model(design, state, float(file.attrs["epochs"]), int(file.attrs["samples"]))

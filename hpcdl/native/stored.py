"""Stored models as hpcdl's own layers. Checkpoints themselves know only tensors."""

from pathlib import Path

from hpcdl.checkpoint.model import Model, ModelSpec, read_model_file
from hpcdl.native.architecture import Architecture
from hpcdl.native.layers.base import Layer


def architecture_of(spec: ModelSpec) -> Architecture:
    return Architecture(spec.layers, spec.schema.shape, spec.task().outputs, spec.schema.kind)


def load_model(path: Path) -> Model:
    return read_model_file(path, lambda spec: architecture_of(spec).layout)


def layers_of(model: Model) -> list[Layer]:
    """With each tensor's value a view of the state."""
    architecture = architecture_of(model.spec)
    for name, tensor in architecture.tensors.items():
        tensor.value = model.layout.view(model.state, name)
    return architecture.layers

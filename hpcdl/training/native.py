"""Stored models as hpcdl's own layers. Checkpoints themselves know only tensors."""

from dataclasses import replace
from pathlib import Path

from hpcdl.backends.base import HostArray
from hpcdl.checkpoint.model import Model, ModelSpec, read_model_file
from hpcdl.errors import UserError, some
from hpcdl.nn.architecture import Architecture
from hpcdl.nn.layers.base import Layer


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


def fine_tuned(spec: ModelSpec, path: Path, seed: int) -> tuple[ModelSpec, HostArray, str]:
    """Each layer that still has its type and shapes keeps its weights. The text says which."""
    source = load_model(path)
    theirs, ours = architecture_of(source.spec), architecture_of(spec)
    old, new = source.spec.schema, spec.schema
    same_outputs = (old.task, old.classes, old.targets) == (new.task, new.classes, new.targets)
    learning = [index for index, layer in enumerate(ours.layers) if layer.tensors]
    state, fresh = ours.initial_state(seed), []
    for index in learning:
        signatures = [
            [
                (type(layer), {k: v.shape for k, v in layer.tensors.items()})
                for layer in each.layers[index : index + 1]
            ]
            for each in (ours, theirs)
        ]
        if signatures[0] != signatures[1] or (index == learning[-1] and not same_outputs):
            fresh.append(str(index))
            continue
        for name in (f"{index}.{each}" for each in ours.layers[index].tensors):
            ours.layout.view(state, name)[...] = source.layout.view(source.state, name)
    if len(fresh) == len(learning):
        raise UserError(f"--init-from {path} has no layer that fits this model and dataset.")

    if (
        old.shape == new.shape
        and source.spec.input_scaling.per_sequence == spec.input_scaling.per_sequence
    ):
        spec = replace(spec, input_scaling=source.spec.input_scaling)
    if same_outputs:
        spec = replace(spec, target_scaling=source.spec.target_scaling)
    rest = f", except for layer(s) {some(fresh)}, which start afresh" if fresh else ""
    return spec, state, f"The weights are from {path}{rest}."

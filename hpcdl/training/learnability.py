"""Settings with which a run cannot learn."""

import math
from collections.abc import Iterator

import numpy as np

from hpcdl.checkpoint.model import ModelSpec
from hpcdl.config import Config, SettingError
from hpcdl.data.dataset import Dataset
from hpcdl.errors import UserError, some
from hpcdl.nn.architecture import Architecture
from hpcdl.nn.layer_check import own_layer_faults

FEW_TO_NORMALISE = 4


def checked_settings(config: Config, spec: ModelSpec, train: Dataset) -> Iterator[str]:
    """Refuses what cannot work, and yields a warning of what may not."""
    optimizer, schema = config.optimizer, spec.schema
    if optimizer.lr * optimizer.weight_decay >= 1 and optimizer.name != "adam":
        raise SettingError(
            "optimizer.weight_decay",
            f"is {optimizer.weight_decay}, which at this rate wipes out the weights at each step.",
        )
    if schema.task == "classify":
        yield from _checked_classes(spec, train)
    moves = [key for key in ("shift", "flip") if getattr(config.augment, key)]
    if moves and schema.task == "regress":
        key, pixels = f"augment.{moves[0]}", math.prod(schema.shape[:2])
        cure = "Set augment.shift to 0 and augment.flip to false."
        if len(schema.targets) % pixels == 0:
            raise SettingError(key, f"moves the inputs, but not targets that are fields. {cure}")
        yield f"{key} moves the inputs but not the targets. Do those depend on position? {cure}"


def _checked_classes(spec: ModelSpec, train: Dataset) -> Iterator[str]:
    counts, classes = np.array(train.manifest.class_counts), spec.schema.classes
    if not counts.any():
        raise UserError(f"{train.path} has no step that is scored, so there is nothing to learn.")
    weights = np.array(spec.class_weights or [1.0] * len(classes))
    if not (weights * counts).any():
        raise SettingError("loss.class_weights", "are 0 for every class that the data has.")
    if ignored := [classes[at] for at in np.flatnonzero((weights == 0) & (counts > 0))]:
        yield f"loss.class_weights is 0 for {some(ignored)}, which the model will never predict."


def checked_layers(architecture: Architecture, spec: ModelSpec, batch_size: int) -> Iterator[str]:
    """The same for hpcdl's own kind of model."""
    for layer in architecture.chain.walk() if spec.schema.kind != "utterances" else ():
        values = batch_size * spec.window * math.prod(layer.output_shape[:-1])
        if {"running_mean", "norm.running_mean"} & {*layer.tensors} and values < FEW_TO_NORMALISE:
            leaves = f"leaves the batchnorm of {layer.slot.key}"
            if values == 1:
                cure = "Raise it, or take the batchnorm out."
                raise SettingError("batch.size", f"{leaves} one value, which becomes 0. {cure}")
            yield f"batch.size {leaves} only {values} values, which is too few to learn well."
    if (last := architecture.tables()[-1].get("activation")) in ("relu", "logistic", "tanh"):
        outputs = "standardised targets" if spec.schema.task == "regress" else "scores"
        yield f'the last layer ends in "{last}", but must give {outputs} of any sign and size.'
    yield from own_layer_faults(architecture.chain)


def weights_by_position(config: Config, classes: tuple[str, ...]) -> Iterator[str]:
    """Which class is second depends on how the labels are spelt."""
    wanted = config.loss.class_weights
    for key, weight in wanted.items() if isinstance(wanted, dict) else ():
        if key not in classes:
            yield f"loss.class_weights gives {weight:g} to position {key}: {classes[int(key)]}."

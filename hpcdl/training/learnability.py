"""Settings with which a run cannot learn."""

import math
from collections.abc import Container, Iterator, Mapping

import numpy as np

from hpcdl.checkpoint.model import ModelSpec
from hpcdl.config import Config, SettingError
from hpcdl.data.augmentation import moves_targets
from hpcdl.data.dataset import Dataset
from hpcdl.data.fitting import sampled_pieces
from hpcdl.data.manifest import target_names
from hpcdl.engine.protocol.messages import Split
from hpcdl.engine.protocol.scoring import Total
from hpcdl.errors import UserError, some
from hpcdl.native.architecture import Architecture
from hpcdl.native.layer_check import own_layer_faults
from hpcdl.native.layers.conv import Conv2d
from hpcdl.tasks.base import MOST_RANKED_COLUMNS, as_detail
from hpcdl.tasks.ranking import is_ranked

FEW_TO_NORMALISE = 4
SMALLEST_IMAGE = 8


def checked_settings(config: Config, spec: ModelSpec, train: Dataset) -> Iterator[str]:
    """Refuses what cannot work, and yields a warning of what may not."""
    optimizer, schema = config.optimizer, spec.schema
    if optimizer.lr * optimizer.weight_decay >= 1 and optimizer.name != "adam":
        raise SettingError(
            "optimizer.weight_decay",
            f"is {optimizer.weight_decay}, which at this rate wipes out the weights at each step.",
        )
    if schema.has_classes:
        yield from _checked_classes(spec, train)
    if schema.has_targets:
        yield from _checked_targets(train)
    if train.manifest.weighted and not any(np.any(e) for e in sampled_pieces(train, train.weights)):
        raise UserError(f"{train.path} has the weight 0 for every sample, so nothing is learnt.")
    moves = [key for key in ("shift", "flip") if getattr(config.augment, key)]
    if moves and moves_targets(schema):
        if "flip" in moves and schema.task == "regress" and schema.target_shape[-1] > 1:
            yield "augment.flip mirrors a field, but changes no sign. Is a channel a velocity?"
    elif moves and schema.task in ("regress", "segment"):
        key, pixels = f"augment.{moves[0]}", math.prod(schema.shape[:2])
        cure = "Set augment.shift to 0 and augment.flip to false."
        if len(schema.targets) % pixels == 0:
            raise SettingError(
                key,
                f"moves the inputs, but not targets that are fields of another shape. {cure} Or "
                f"import them with the inputs' sides, {list(schema.shape[:2])}.",
            )
        yield f"{key} moves the inputs but not the targets. Do those depend on position? {cure}"


def _checked_targets(train: Dataset) -> Iterator[str]:
    names = target_names(train.schema)
    pieces = (np.isnan(y).reshape(-1, len(names)) for y in sampled_pieces(train, train.labels))
    is_missing = np.all([each.all(axis=0) for each in pieces], axis=0)
    if is_missing.all():
        raise UserError(f"every target of {train.path} is missing, so there is nothing to learn.")
    if absent := [names[at] for at in np.flatnonzero(is_missing)]:
        yield f"these targets are always missing in training, and are not learnt: {some(absent)}."


def about_labels(config: Config, train: Dataset, scored: Mapping[Split, Dataset]) -> Iterator[str]:
    """Notes of what a user may have meant otherwise."""
    schema, counts = train.schema, train.manifest.class_counts
    if schema.task == "regress" and not config.loss.name:
        y = next(sampled_pieces(train, train.labels))
        if (np.isin(y, (0, 1)) | np.isnan(y)).all():
            yield 'The targets are 0 or 1. To learn them as labels, set loss.name to "binary".'
    if scored and train.manifest.weighted:
        yield "The samples' weights count in the training loss, and not in the scores."
    if scored and len(counts) == 2 and counts[1] > 4 * counts[0]:
        metric = "dice" if schema.task == "segment" else "average_precision"
        yield (
            f"{metric} is of the second class, {schema.classes[1]}. That of the rare one is "
            f"{metric}:{schema.classes[0]}."
        )


def check_criterion(
    config: Config, spec: ModelSpec, valid: Dataset | None, own: Container[str]
) -> None:
    """Some metrics exist only where the data has both sides of a class, or any of a target."""
    metric, task = str(config.validation.metric), spec.task()
    if valid is None or metric in own or not (is_ranked(metric) or as_detail(metric)):
        return
    total = Total()
    for labels in sampled_pieces(valid, valid.labels):
        outputs = np.zeros((len(labels), task.outputs), np.float32)
        ranking = task.ranking(outputs, labels).tobytes() if task.ranked_columns else b""
        total.add(task.tally(outputs, labels), {}, ranking)
    if metric not in total.metrics(task.total_metrics):
        raise SettingError(
            "validation.metric",
            f"is {metric!r}, which the validation data cannot give. It needs samples with and "
            f"without that class or target, and for a ranking at most {MOST_RANKED_COLUMNS:,} "
            "classes, and no field.",
        )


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
    _check_channels_last(architecture, spec.schema.shape)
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


def _check_channels_last(architecture: Architecture, shape: tuple[int, ...]) -> None:
    is_image = len(shape) == 3 and shape[0] in (1, 3, 4) and min(shape[1:]) >= SMALLEST_IMAGE
    if is_image and any(isinstance(each, Conv2d) for each in architecture.chain.walk()):
        raise UserError(
            f"the images have the shape {list(shape)}, which looks like channels first, but conv2d "
            "takes channels last. Save them as x.transpose(0, 2, 3, 1). If they really are "
            f"{shape[0]} pixels high, swap their height and width."
        )


def weights_by_position(config: Config, classes: tuple[str, ...]) -> Iterator[str]:
    """Which class is second depends on how the labels are spelt."""
    wanted = config.loss.class_weights
    for key, weight in wanted.items() if isinstance(wanted, dict) else ():
        if key not in classes:
            yield f"loss.class_weights gives {weight:g} to position {key}: {classes[int(key)]}."

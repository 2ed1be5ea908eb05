"""Statistics that are computed from the training data: normalisation and class weights."""

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from typing import Any

import msgspec
import numpy as np

from hpcdl.config import DataSettings, SettingError
from hpcdl.data import HostArray, Shape
from hpcdl.data.dataset import Dataset
from hpcdl.data.manifest import target_names
from hpcdl.data.plans import SamplePlan
from hpcdl.data.scaling import Scaling
from hpcdl.data.shards import PIECE_BYTES
from hpcdl.errors import suggest

FIT_BYTES = 256 << 20  # a larger dataset's statistics come from an even sample of this size
SAMPLE_BYTES = 16 << 20  # the same for statistics that need sorting


def with_medians(dataset: Dataset) -> Dataset:
    """Return a table whose schema has the medians that will fill missing inputs."""
    if not dataset.schema.features or dataset.is_sequences:
        return dataset
    x = even_sample(dataset)
    x[:, np.isnan(x).all(axis=0)] = 0
    medians = (np.nanmedian if dataset.schema.gaps else np.median)(x.astype(np.float64), axis=0)
    schema = msgspec.structs.replace(dataset.schema, medians=tuple(medians.tolist()))
    return dataset.conformed(schema)


def even_sample(dataset: Dataset) -> HostArray:
    """Return the inputs of all rows, or of an even sample of a large dataset."""
    plan = SamplePlan(dataset.rows, dataset.store.row_bytes, 1, seed=0, pool_bytes=SAMPLE_BYTES)
    return dataset.inputs(plan.items(0, 0))


def fit_inputs(dataset: Dataset, settings: DataSettings) -> Scaling:
    """Compute the normalisation of the inputs that the setting data.normalise asks for."""
    shape = dataset.schema.shape
    mode = _default_mode(dataset) if settings.normalise == "auto" else settings.normalise
    if mode == "quiet":
        if dataset.schema.kind != "recordings" or shape[1:]:
            raise SettingError("data.normalise", 'is "quiet", which needs recordings of features.')
        if dataset.manifest.version > 2:  # earlier ones did not store those statistics
            return replace(Scaling.identity(), clip=settings.clip, per_sequence=True, quiet=True)
        mode = "recording"
    if mode == "recording" and not dataset.is_sequences:
        raise SettingError(
            "data.normalise", f'is "recording", but {dataset.path} holds separate samples.'
        )
    if mode in ("none", "recording"):
        per_sequence = mode == "recording"
        untrimmed = per_sequence and dataset.manifest.version > 1  # version 1 did not store those
        return replace(
            Scaling.identity(), clip=settings.clip, per_sequence=per_sequence, untrimmed=untrimmed
        )
    kept: Shape = {"feature": shape, "channel": shape[-1:], "global": (1,)}[mode]
    scaling = Scaling.fit(sampled_pieces(dataset, dataset.inputs), math.prod(kept))
    if mode == "feature" and (indicators := {*dataset.schema.indicators, *dataset.schema.marks}):
        # If it were standardised, a rare category would dwarf every other input.
        is_indicator = [name in indicators for name in dataset.schema.features]
        scaling.mean[is_indicator], scaling.deviation[is_indicator] = 0, 1
    return Scaling(scaling.mean.reshape(kept), scaling.deviation.reshape(kept), settings.clip)


def fit_targets(dataset: Dataset, by_channel: bool = False) -> Scaling:
    """Compute the normalisation of regression targets.

    With `by_channel`, all pixels of a field share one scale, as shifts and flips require.
    """
    schema = dataset.schema
    if schema.task != "regress":
        return Scaling.identity()
    width = schema.target_shape[-1] if by_channel and schema.target_shape else len(schema.targets)
    mean_type, pixels = np.float64 if schema.target_offsets else np.float32, len(schema.targets)
    own = Scaling.fit(sampled_pieces(dataset, dataset.labels), width, mean_type)
    return Scaling(np.resize(own.mean, pixels), np.resize(own.deviation, pixels))


def fit_class_weights(
    dataset: Dataset, wanted: Mapping[str, float] | str | None
) -> tuple[float, ...]:
    """Resolve the setting loss.class_weights. An empty result means equal weights.

    In a multi-label task, each weight is that of a label's positive samples relative to its
    negative ones.
    """
    schema = dataset.schema
    classes = schema.classes or target_names(schema)
    if not wanted:
        return ()
    if not (schema.has_classes or schema.task == "multilabel"):
        raise SettingError("loss.class_weights", f"is set, but {dataset.path} has no classes.")
    if isinstance(wanted, str):
        pieces = sampled_pieces(dataset, dataset.labels)
        if schema.task == "multilabel":
            columns = (y.reshape(-1, len(classes)) for y in pieces)
            absent, present = np.sum([[(y == 0).sum(0), (y == 1).sum(0)] for y in columns], axis=0)
            return tuple((np.maximum(absent, 1) / np.maximum(present, 1)).tolist())
        counts = np.sum([np.bincount(y[y >= 0], minlength=len(classes)) for y in pieces], axis=0)
        return tuple((counts.sum() / len(classes) / np.maximum(counts, 1)).tolist())
    places = {str(place): place for place in range(len(classes))}
    places |= {name: place for place, name in enumerate(classes)}
    weights = [1.0] * len(classes)
    for name, weight in wanted.items():
        if name not in places:
            raise SettingError(
                "loss.class_weights",
                f"names {name!r}, which is not a class. {suggest(name, classes)}",
            )
        weights[places[name]] = weight
    return tuple(weights)


def _default_mode(dataset: Dataset) -> str:
    """Normalise a table by column, since units differ, but not pixels, which may barely vary."""
    axes = len(dataset.schema.shape)
    if axes == 1 and dataset.manifest.dtype != "uint8":
        return "feature"
    return "channel" if axes == 3 or dataset.is_sequences else "global"


def sampled_pieces(dataset: Dataset, read: Callable[[HostArray], Any]) -> Iterator[HostArray]:
    """Yield `read(rows)` in pieces, for all rows or for an even sample of a large dataset."""
    row_bytes = dataset.store.widest_bytes if read == dataset.labels else dataset.store.row_bytes
    rows = SamplePlan(dataset.rows, row_bytes, 1, seed=0, pool_bytes=FIT_BYTES).items(0, 0)
    step = max(1, PIECE_BYTES // (8 * row_bytes))
    for start in range(0, len(rows), step):
        yield read(rows[start : start + step])

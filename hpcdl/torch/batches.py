"""hpcdl's batches as a module takes them: the batch's axis first, and an image's channels next."""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from hpcdl.data.batchers import Batch
from hpcdl.data.manifest import Schema
from hpcdl.native.backends.base import HostArray, Shape

NOT_SCORED = -100  # the class that PyTorch's losses ignore


class Portion(NamedTuple):
    """What a user's loop gets in one iteration."""

    batch: Any
    samples: int
    lengths: Tensor | None = None
    reset: Tensor | None = None
    weights: Tensor | None = None


class Tensors(NamedTuple):
    x: Tensor
    y: Tensor  # class numbers; targets as stored; or the texts' characters from 1, padded with 0
    lengths: Tensor | None = None  # of each lane
    reset: Tensor | None = (
        None  # the lanes of recordings that do not continue from the batch before
    )
    weights: Tensor | None = None  # of each sample or step


def module_shape(schema: Schema) -> Shape:
    """Of one sample or step. A grey image gets its one channel."""
    shape = schema.shape
    if schema.kind != "samples" or len(shape) < 2:
        return shape
    return (1, *shape) if len(shape) == 2 else (shape[-1], *shape[:-1])


def output_shape(schema: Schema, outputs: int) -> Shape:
    """Of one sample or step. A field has its channels first, and a mask its classes."""
    shape = (
        (*schema.target_shape, len(schema.classes))
        if schema.task == "segment"
        else schema.target_shape
    )
    return (shape[-1], *shape[:-1]) if shape else (outputs,)


def as_stored(outputs: Tensor, schema: Schema) -> Tensor:
    """A module's outputs for samples, as flat rows in the order of the dataset's targets."""
    is_first = outputs.shape[1:] == output_shape(schema, 0)
    return (outputs.movedim(1, -1) if is_first else outputs).reshape(outputs.shape[0], -1)


def as_given(rows: Tensor, schema: Schema, shape: Shape) -> Tensor:
    """The opposite, for a module that gives that shape."""
    if shape != output_shape(schema, 0):
        return rows.reshape(-1, *shape)
    return rows.reshape(-1, *shape[1:], shape[0]).movedim(-1, 1)


def channels_first(x: Tensor) -> Tensor:
    """Of samples as they are stored. It is contiguous, as many modules call `view`."""
    return x if x.ndim < 3 else x.unsqueeze(1) if x.ndim == 3 else x.movedim(-1, 1).contiguous()


def as_tensors(batch: Batch, schema: Schema) -> Tensors:
    """The batch must have been gathered."""
    assert isinstance(batch.x, np.ndarray)
    weights = None if batch.weights is None else torch.from_numpy(batch.weights)
    if batch.lengths is None:
        return Tensors(
            channels_first(torch.from_numpy(batch.x)), as_labels(batch.y), weights=weights
        )
    lengths = torch.from_numpy(batch.lengths).long()
    x = _by_lane(torch.from_numpy(batch.x), len(lengths))
    if schema.kind == "recordings":
        y = _by_lane(as_labels(batch.y), len(lengths))
        y = y.where(_is_real(y, lengths), 0) if y.is_floating_point() else y
        weights = None if weights is None else _by_lane(weights, len(lengths))
        return Tensors(x, y, lengths, torch.tensor(batch.reset), weights)
    numbers = {character: number for number, character in enumerate(schema.classes, 1)}
    y = torch.zeros(len(batch.texts), max(1, *map(len, batch.texts)), dtype=torch.long)
    for row, text in zip(y, batch.texts, strict=True):
        row[: len(text)] = torch.tensor([numbers[character] for character in text])
    return Tensors(x[: len(y)], y, lengths[: len(y)])


def in_portions(tensors: Tensors, count: int) -> list[Portion]:
    portions, (x, y, lengths, reset, weights) = [], tensors
    for rows in filter(len, np.array_split(np.arange(len(x)), count)):
        part = slice(rows[0], rows[-1] + 1)
        own_lengths, *rest = (e if e is None else e[part] for e in (lengths, reset, weights))
        samples = len(rows) if own_lengths is None or reset is None else int(own_lengths.sum())
        portions.append(Portion((x[part], y[part]), samples, own_lengths, *rest))
    return portions


def _is_real(y: Tensor, lengths: Tensor) -> Tensor:
    """A script may multiply its padding by 0, which would leave NaN."""
    return (torch.arange(y.shape[1]) < lengths[:, None])[..., None]


def as_labels(y: HostArray | None) -> Tensor:
    labels = torch.tensor(y)
    return labels if labels.is_floating_point() else labels.long().where(labels >= 0, NOT_SCORED)


def _by_lane(rows: Tensor, lanes: int) -> Tensor:
    return rows.reshape(-1, lanes, *rows.shape[1:]).transpose(0, 1).contiguous()

"""hpcdl's batches as a module takes them: the batch's axis first, and an image's channels next."""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from hpcdl.backends.base import HostArray, Shape
from hpcdl.data.batchers import Batch
from hpcdl.data.manifest import Schema

NOT_SCORED = -100  # the class that PyTorch's losses ignore


class Portion(NamedTuple):
    """What a user's loop gets in one turn."""

    batch: Any
    samples: int
    lengths: Tensor | None = None
    reset: Tensor | None = None


class Tensors(NamedTuple):
    x: Tensor
    y: Tensor  # class numbers; targets as stored; or the texts' characters from 1, padded with 0
    lengths: Tensor | None = None  # of each lane
    reset: Tensor | None = None  # the lanes of recordings that do not go on from the batch before


def module_shape(schema: Schema) -> Shape:
    """Of one sample or step. A grey image gets its one channel."""
    shape = schema.shape
    if schema.kind != "samples" or len(shape) < 2:
        return shape
    return (1, *shape) if len(shape) == 2 else (shape[-1], *shape[:-1])


def channels_first(x: Tensor) -> Tensor:
    """Of samples as they are stored. It is contiguous, as many modules call `view`."""
    return x if x.ndim < 3 else x.unsqueeze(1) if x.ndim == 3 else x.movedim(-1, 1).contiguous()


def as_tensors(batch: Batch, schema: Schema) -> Tensors:
    """The batch must have been gathered."""
    assert isinstance(batch.x, np.ndarray)
    if batch.lengths is None:
        return Tensors(channels_first(torch.from_numpy(batch.x)), _labels(batch.y))
    lengths = torch.from_numpy(batch.lengths).long()
    x = _by_lane(torch.from_numpy(batch.x), len(lengths))
    if schema.kind == "recordings":
        y = _by_lane(_labels(batch.y), len(lengths))
        return Tensors(x, y, lengths, torch.tensor(batch.reset))
    numbers = {character: number for number, character in enumerate(schema.classes, 1)}
    y = torch.zeros(len(batch.texts), max(1, *map(len, batch.texts)), dtype=torch.long)
    for row, text in zip(y, batch.texts, strict=True):
        row[: len(text)] = torch.tensor([numbers[character] for character in text])
    return Tensors(x[: len(y)], y, lengths[: len(y)])


def in_portions(tensors: Tensors, count: int) -> list[Portion]:
    portions, (x, y, lengths, reset) = [], tensors
    for rows in filter(len, np.array_split(np.arange(len(x)), count)):
        part = slice(rows[0], rows[-1] + 1)
        own_lengths, own_reset = (None if each is None else each[part] for each in (lengths, reset))
        samples = len(rows) if own_lengths is None or reset is None else int(own_lengths.sum())
        portions.append(Portion((x[part], y[part]), samples, own_lengths, own_reset))
    return portions


def _labels(y: HostArray | None) -> Tensor:
    labels = torch.tensor(y)
    return labels if labels.is_floating_point() else labels.long().where(labels >= 0, NOT_SCORED)


def _by_lane(rows: Tensor, lanes: int) -> Tensor:
    return rows.reshape(-1, lanes, *rows.shape[1:]).transpose(0, 1).contiguous()

"""A .weights file: a header, and then every layer's tensors as float32, with nothing between."""

import math
import struct
from collections.abc import Iterable
from itertools import accumulate, product
from pathlib import Path
from typing import BinaryIO

import numpy as np

from hpcdl.checkpoint.model import Model, ModelSpec
from hpcdl.errors import UserError
from hpcdl.export.darknet.sections import image_of
from hpcdl.export.layout import channels_last
from hpcdl.files import explained
from hpcdl.native.backends.base import HostArray
from hpcdl.native.layers.base import Layer
from hpcdl.native.layers.connected import Connected
from hpcdl.native.layers.conv import Conv2d
from hpcdl.native.stored import architecture_of, layers_of

STATISTICS = ["norm.weight", "norm.running_mean", "norm.running_var"]


def weights_file(arrays: Iterable[HostArray], seen: int, old_header: bool) -> bytes:
    if old_header:
        header = struct.pack("<4i", 0, 1, 0, min(seen, 2**31 - 1))
    else:
        header = struct.pack("<3iQ", 0, 2, 0, seen)
    return b"".join([header, *(array.astype("<f4").tobytes() for array in arrays)])


def read_weights(path: Path, spec: ModelSpec, partial: bool) -> tuple[Model, int]:
    """Returns the model, and how many layers the file holds. With `partial`, it may hold fewer."""
    architecture = architecture_of(spec)
    with explained("read", path):
        if path.exists() and not path.is_file():
            raise UserError(f"{path} is not a file. Give the .weights file.")
        with path.open("rb") as file:
            seen, transposed = _read_header(path, file)
            # Forks differ on the width of the count where weights are transposed.
            starts = [file.tell(), file.tell() + 4] if transposed else [file.tell()]
            start, stored = _contents(path, architecture.layers, starts, partial)
            file.seek(start)
            zeros = np.zeros(architecture.layout.size, np.float32)
            state = architecture.initial_state(0) if partial else zeros
            model = Model(spec, architecture.layout, state, 0.0, seen)
            for layer, names in zip(layers_of(model), stored, strict=False):
                for name in names:
                    _read_tensor(path, file, layer, name, transposed)
    return model, len(stored)


def _read_header(path: Path, file: BinaryIO) -> tuple[int, bool]:
    """Returns the number of images seen, and whether connected weights are [in][out]."""
    try:
        major, minor, _ = struct.unpack("<3i", file.read(12))
        transposed = max(major, minor) > 1000
        count = struct.Struct("<q" if major * 10 + minor >= 2 and not transposed else "<i")
        return max(count.unpack(file.read(count.size))[0], 0), transposed
    except struct.error as error:
        raise UserError(f"{path} is too short for a Darknet .weights file.") from error


def _stored_names(layer: Layer, with_shift: bool) -> list[str]:
    if isinstance(layer, Connected):
        names = ["bias", "norm.bias", "weight", *STATISTICS]
    elif isinstance(layer, Conv2d):
        names = ["bias", "norm.bias", *STATISTICS, "weight"]
    else:
        names = ["norm.bias", *STATISTICS] if with_shift else STATISTICS
    return [name for name in names if name in layer.tensors]


def _contents(
    path: Path, layers: list[Layer], starts: list[int], partial: bool
) -> tuple[int, list[list[str]]]:
    """Infers from the file's size where the tensors start, and which ones each layer stores."""
    size, held = path.stat().st_size, None
    for start, with_shift in product(starts, (True, False)):  # forks differ on a [batchnorm]'s bias
        names = [_stored_names(layer, with_shift) for layer in layers]
        floats = (
            sum(math.prod(layer.tensors[name].shape) for name in each)
            for layer, each in zip(layers, names, strict=True)
        )
        ends = [start + 4 * total for total in accumulate(floats)]
        if size == ends[-1]:
            return start, names
        if size in ends and size > start:
            held = start, names[: ends.index(size) + 1]
    if held and partial:
        return held
    advice = "It is truncated, or belongs to another cfg."
    if held:
        advice = (
            f"It ends after layer {len(held[1]) - 1}: with --partial, the others start at random."
        )
    elif size > ends[-1]:
        advice = "It belongs to another cfg."
    raise UserError(f"{path} has {size:,} bytes, but the cfg needs {ends[-1]:,}. {advice}")


def _read_tensor(path: Path, file: BinaryIO, layer: Layer, name: str, transposed: bool) -> None:
    target = layer.tensors[name].value
    values = np.fromfile(file, "<f4", target.size)
    if not np.isfinite(values).all() or (name == "norm.running_var" and values.min() < 0):
        raise UserError(
            f"{path} has impossible values, such as NaN, in {layer.slot.key}.{name}. "
            "It is damaged, or its training diverged."
        )
    if name == "weight" and isinstance(layer, Conv2d):
        values = channels_last(values, target.shape[1:])
    elif name == "weight":
        values = values.reshape(target.shape, order="F" if transposed else "C")
        values = channels_last(values, image_of(layer.input_shape))
    target[...] = values.reshape(target.shape)

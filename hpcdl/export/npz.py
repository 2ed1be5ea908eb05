"""A PyTorch state dict as npz or safetensors, and the rest of the model as JSON."""

import io
from pathlib import Path

import msgspec
import numpy as np

from hpcdl.checkpoint.model import Model
from hpcdl.errors import import_extra
from hpcdl.export.folding import Tensors
from hpcdl.export.layout import channels_first
from hpcdl.native.backends.base import Shape
from hpcdl.native.layers.base import Layer
from hpcdl.native.layers.batchnorm import BatchNorm
from hpcdl.native.layers.chain import Block, Chain
from hpcdl.native.layers.connected import Connected
from hpcdl.native.layers.conv import Conv2d
from hpcdl.native.layers.lstm import Lstm
from hpcdl.native.layers.simple import Flatten
from hpcdl.native.layers.sliding import Sliding
from hpcdl.native.stored import layers_of


def npz_files(model: Model) -> tuple[bytes, bytes]:
    archive = io.BytesIO()
    np.savez(archive, **_state_dict(layers_of(model))[0])  # type: ignore[arg-type]
    return archive.getvalue(), msgspec.json.format(_spec_json(model)) + b"\n"


def save_safetensors(model: Model, path: Path) -> None:
    metadata = {"format": "pt", "hpcdl": _spec_json(model).decode()}
    if model.spec.module:
        from hpcdl.torch.streamed_export import write_safetensors

        write_safetensors(model, metadata, path)
    else:
        arrays = _state_dict(layers_of(model))[0]
        path.write_bytes(import_extra("safetensors.numpy", "torch").save(arrays, metadata))


def _spec_json(model: Model) -> bytes:
    fields = {name: value for name, value in vars(model.spec).items() if value is not None}
    return msgspec.json.encode(fields, enc_hook=np.ndarray.tolist)


def _state_dict(layers: list[Layer], image: Shape = ()) -> tuple[Tensors, Shape]:
    """Converts the layers' tensors to PyTorch's layout.

    `image` is the input's shape before any flattening, since PyTorch flattens with the channels
    first. The same is returned for the last layer's output.
    """
    state: Tensors = {}
    for index, layer in enumerate(layers):
        tensors = layer.values()
        if isinstance(layer, Chain):
            inner, image = _state_dict(layer.layers, image)
            tensors |= inner
        elif isinstance(layer, Block):
            branches = {k: _state_dict(v.layers, image) for k, v in layer.branches.items()}
            tensors = {
                f"{k}.{n}": t for k, (inner, _) in branches.items() for n, t in inner.items()
            }
            image, shortcut = branches["body"][1], branches.get("projection", (None, image))[1]
            if image[1:] != shortcut[1:] and not layer.output_shape[1:]:
                raise layer.slot.refusal("adds flattened channels, which PyTorch would reorder.")
        else:
            if image:
                tensors |= {
                    name: channels_first(tensors[name], image) for name in _input_tensors(layer)
                }
            if isinstance(layer, Conv2d):
                tensors["weight"] = np.moveaxis(tensors["weight"], -1, 1)
            if "norm.weight" in tensors:
                tensors["norm.num_batches_tracked"] = np.array(0)
            image = _image_after(layer, image)
        state |= {f"{index}.{name}": values.copy() for name, values in tensors.items()}
    return state, image


def _input_tensors(layer: Layer) -> list[str]:
    """Returns the names of the tensors whose last axis is the layer's flattened input."""
    if isinstance(layer, Connected | Lstm):
        return list({"weight", "weight_ih_l0", "weight_ih_l0_reverse"} & set(layer.tensors))
    return list(layer.tensors) if isinstance(layer, BatchNorm) and not layer.input_shape[1:] else []


def _image_after(layer: Layer, image: Shape) -> Shape:
    if isinstance(layer, Sliding):
        if image[1:] and not layer.input_shape[1:]:
            raise layer.slot.refusal("slides over flattened channels, which PyTorch would reorder.")
        return layer.output_shape
    keeps_order = isinstance(layer, Flatten) or layer.output_shape == layer.input_shape
    return image if keeps_order and not isinstance(layer, Connected | Lstm) else ()

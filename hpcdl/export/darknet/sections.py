"""Converts a cfg's sections to layers. Sizes are checked before any array is allocated."""

import math
from collections.abc import Callable, Sequence
from typing import Any, get_args

from hpcdl.config import SettingError
from hpcdl.errors import some
from hpcdl.export.darknet.cfg import Section
from hpcdl.native.backends.base import Activation, Shape
from hpcdl.native.layers.base import Slot
from hpcdl.native.layers.registry import build_layer

MOST_VALUES = 1 << 28  # in one sample, at the input and after any layer

# Unsupported options, with the value at which they have no effect. None marks an option that
# affects only training, so any value is allowed.
NEUTRAL: dict[str, float | None] = {
    **dict.fromkeys(["groups", "dilation", "temperature"], 1),
    **dict.fromkeys(["binary", "xnor", "flipped", "antialiasing", "maxpool_depth", "spatial"], 0),
    **dict.fromkeys(["dontload", "dontloadscales"], 0),
    **dict.fromkeys(["learning_rate", "stopbackward", "onlyforward", "dont_update", "noloss"]),
}


def image_of(shape: Shape) -> Shape:
    """Returns Darknet's height, width and channels for rows of `shape`."""
    return (*shape, 1) if len(shape) == 2 else (1, 1, *shape)[-3:]


def input_shape(net: Section) -> Shape:
    """Returns the shape that hpcdl's importers give a vector, a grey image or a colour image."""
    height, width, channels = (net.number(key, 0) for key in ("height", "width", "channels"))
    shape: Shape = (height, width) if channels == 1 else (height, width, channels)
    if not height * width * channels:
        shape = (net.number("inputs", 0),)
    elif height == width == 1:
        shape = (channels,)
    if not shape[0]:
        raise net.refusal("needs height, width and channels, or else inputs.")
    _check_size(net, shape)
    return shape


def layer_tables(sections: Sequence[Section], shape: Shape) -> tuple[list[dict[str, Any]], int]:
    """Converts the sections after [net]. Returns their tables, and the number of outputs."""
    tables: list[dict[str, Any]] = []
    softmax = None
    for section in (each for each in sections if each.name != "cost"):
        if section.name not in (*LAYERS, "softmax"):
            known = some(f"[{name}]" for name in (*LAYERS, "softmax", "cost"))
            raise section.refusal(f"is a section that hpcdl does not support. It reads {known}.")
        if softmax:
            raise softmax.refusal("is not the last layer, and hpcdl has a softmax only there.")
        if section.name == "softmax":
            softmax = section
        else:
            tables.append(LAYERS[section.name](section, shape))
            shape = _output_shape(section, tables[-1], shape)
        section.refuse_others(NEUTRAL)
    if math.prod(shape[:-1]) > 1:
        raise sections[-1].refusal(
            f"ends the network with an image of {list(shape)}, but hpcdl needs a vector. "
            "End with [avgpool] or [connected]."
        )
    if len(shape) > 1:
        tables.append({"type": "flatten"})
    return tables, shape[-1]


def _output_shape(section: Section, table: dict[str, Any], shape: Shape) -> Shape:
    try:
        shape = build_layer(table, Slot("it", shape, outputs=1)).output_shape
    except SettingError as error:
        raise section.refusal(f"does not fit: {error}") from error
    _check_size(section, shape)
    return shape


def _check_size(section: Section, shape: Shape) -> None:
    if math.prod(shape) > MOST_VALUES:
        raise section.refusal(f"gives {list(shape)} values, over the limit of {MOST_VALUES:,}.")


def _epilogue(section: Section) -> dict[str, Any]:
    activation, ours = section.text("activation", "logistic"), get_args(Activation)
    if activation not in ours:
        raise section.refusal(f"is not supported. hpcdl has {some(ours)}.", "activation")
    return {"batchnorm": section.number("batch_normalize", 0, 0) > 0, "activation": activation}


def _connected(section: Section, shape: Shape) -> dict[str, Any]:
    return {"type": "connected", "size": section.number("output", 1), **_epilogue(section)}


def _convolutional(section: Section, shape: Shape) -> dict[str, Any]:
    table = {key: section.number(key, 1) for key in ("filters", "size", "stride")}
    padding = section.number("padding", 0, least=0)
    table["padding"] = table["size"] // 2 if section.number("pad", 0, least=0) else padding
    return {"type": "conv2d", **table, **_epilogue(section)}


def _pool(section: Section, shape: Shape) -> dict[str, Any]:
    if len(shape) != 3:
        raise section.refusal(f"needs an input with channels, but it is {list(shape)}.")
    if section.name == "avgpool":
        return {"type": "avgpool"}
    stride = section.number("stride", 1)
    size = section.number("size", stride)
    padding = section.number("padding", size - 1, least=0)
    # Half of the padding goes in front, and the rest matters if it makes room for another window.
    if padding > 1 or any((side - size) % stride + padding >= stride for side in shape[:2]):
        raise section.refusal(
            f"has windows that reach past the edge of its {shape[0]} x {shape[1]} input, and "
            "hpcdl has no padded pooling. To train the network from scratch, set padding=0."
        )
    return {"type": section.name.removeprefix("local_"), "size": size, "stride": stride}


def _batchnorm(section: Section, shape: Shape) -> dict[str, Any]:
    if len(shape) == 2:
        raise section.refusal(f"needs an input with channels, but it is {list(shape)}.")
    return {"type": "batchnorm"}


def _dropout(section: Section, shape: Shape) -> dict[str, Any]:
    if (rate := section.number("probability", 0.5, least=0)) >= 1:
        raise section.refusal("must be below 1.", "probability")
    return {"type": "dropout", "rate": rate}


LAYERS: dict[str, Callable[[Section, Shape], dict[str, Any]]] = {
    "connected": _connected,
    "convolutional": _convolutional,
    "maxpool": _pool,
    "avgpool": _pool,
    "local_avgpool": _pool,
    "batchnorm": _batchnorm,
    "dropout": _dropout,
}

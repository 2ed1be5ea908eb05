"""The layers, by the names that a config gives them."""

from collections.abc import Mapping, Sequence
from typing import Any

from hpcdl.backends.base import Shape
from hpcdl.config import SettingError, parse_table
from hpcdl.errors import suggest
from hpcdl.nn.layers.base import Layer
from hpcdl.nn.layers.batchnorm import BatchNorm
from hpcdl.nn.layers.connected import Connected

LAYERS: dict[str, type[Layer]] = {"connected": Connected, "batchnorm": BatchNorm}


def build_layers(tables: Sequence[Mapping[str, Any]], shape: Shape, outputs: int) -> list[Layer]:
    """Layers that lead from inputs of `shape` to `outputs` numbers."""
    if not tables:
        raise SettingError("layers", "is missing. `hpcdl init mlp` shows how to list them.")
    layers = []
    for index, table in enumerate(tables):
        options = dict(table)
        kind = _layer_class(options.pop("type", None), f"layers.{index}.type")
        layers.append(kind(parse_table(kind.Options, options, f"layers.{index}."), shape, outputs))
        shape = layers[-1].output_shape
    if shape != (outputs,):
        raise SettingError(
            f"layers.{len(layers) - 1}",
            f"gives {list(shape)} outputs, but the dataset needs {outputs}. "
            'End with a "connected" layer that has no size.',
        )
    return layers


def _layer_class(name: object, key: str) -> type[Layer]:
    if name is None:
        raise SettingError(key, f"is missing. {suggest('', LAYERS)}")
    if str(name) not in LAYERS:
        raise SettingError(key, f"is {name!r}, which is no layer. {suggest(str(name), LAYERS)}")
    return LAYERS[str(name)]

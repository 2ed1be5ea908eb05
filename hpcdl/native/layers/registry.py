"""The layers, by the names that a config gives them."""

from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from hpcdl.config import SettingError, parse_table
from hpcdl.errors import suggest
from hpcdl.native.layers.base import Layer, Slot
from hpcdl.native.layers.batchnorm import BatchNorm
from hpcdl.native.layers.connected import Connected
from hpcdl.native.layers.conv import Conv1d, Conv2d
from hpcdl.native.layers.lstm import Lstm
from hpcdl.native.layers.pool import AveragePool, MaxPool
from hpcdl.native.layers.simple import Dropout, Flatten

L = TypeVar("L", bound=type[Layer])

LAYERS: dict[str, type[Layer]] = {
    "connected": Connected,
    "conv1d": Conv1d,
    "conv2d": Conv2d,
    "maxpool": MaxPool,
    "avgpool": AveragePool,
    "batchnorm": BatchNorm,
    "dropout": Dropout,
    "flatten": Flatten,
    "lstm": Lstm,
}
_BUILT_IN = frozenset(LAYERS)  # never add to these: a user's layer wins over any newer name


def register_layer(name: str) -> Callable[[L], L]:
    """A class decorator that lets configs use a layer of your own as `type = name`."""
    if name in _BUILT_IN:
        raise ValueError(f"{name!r} is a built-in layer")

    def register(kind: L) -> L:
        LAYERS[name] = kind
        return kind

    return register


def build_layer(table: Mapping[str, Any], slot: Slot) -> Layer:
    options = dict(table)
    name = options.pop("type", None)
    if name is None:
        raise SettingError(f"{slot.key}.type", f"is missing. {suggest('', LAYERS)}")
    if str(name) not in LAYERS:
        raise SettingError(
            f"{slot.key}.type",
            f"is {name!r}, which is no layer. {suggest(str(name), LAYERS)} "
            "A layer of your own needs --plugin.",
        )
    kind = LAYERS[name]
    return kind(parse_table(kind.Options, options, f"{slot.key}."), slot)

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
# Do not reserve the names of newer layers, such as "residual": users may already have them.
_RESERVED = frozenset(LAYERS)


def register_layer(name: str) -> Callable[[L], L]:
    """Lets configs use a layer of your own as `type = name`.

    Args:
        name: The layer's type in a config. It may be "residual", to replace the built-in block.

    Returns:
        A decorator for a subclass of `Layer`, which returns the class unchanged.

    Raises:
        ValueError: If `name` belongs to any other built-in layer.
    """
    if name in _RESERVED:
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
            f"is {name!r}, which is not a layer. {suggest(str(name), LAYERS)} "
            "A layer of your own needs --plugin.",
        )
    kind = LAYERS[name]
    return kind(parse_table(kind.Options, options, f"{slot.key}."), slot)

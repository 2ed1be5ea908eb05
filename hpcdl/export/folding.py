"""Batchnorm, folded into the layer before it. The arithmetic is in float64."""

from dataclasses import replace
from typing import Any, TypeAlias

import numpy as np

from hpcdl.checkpoint.model import Model
from hpcdl.native.backends.base import NORM_EPSILON, HostArray
from hpcdl.native.stored import architecture_of, layers_of

Tensors: TypeAlias = dict[str, HostArray]
PRODUCTS = ("connected", "conv1d", "conv2d")


def gain_and_offset(norm: Tensors) -> tuple[HostArray, HostArray]:
    """Returns a trained batchnorm as gain * x + offset."""
    deviation = np.sqrt(norm["norm.running_var"].astype(np.float64) + NORM_EPSILON)
    gain = norm["norm.weight"] / deviation
    return gain, norm["norm.bias"] - gain * norm["norm.running_mean"]


def scaled(product: Tensors, gain: HostArray, offset: HostArray) -> Tensors:
    """Returns the weight and bias that give gain * (x W^T + b) + offset."""
    bias = product.get("bias", 0) * gain + offset
    return {"weight": (product["weight"].T * gain).T, "bias": bias}


def fused(product: Tensors) -> Tensors:
    """Returns a layer's weight and bias, with its own batchnorm folded in."""
    return product if "bias" in product else scaled(product, *gain_and_offset(product))


def folded(model: Model) -> Model:
    """Returns an equivalent model, with each batchnorm folded into a linear layer before it."""
    kept: list[tuple[dict[str, Any], Tensors]] = []
    for table, layer in zip(architecture_of(model.spec).tables(), layers_of(model), strict=True):
        if table["type"] in PRODUCTS:
            kept.append((table | {"batchnorm": False}, fused(layer.values())))
        elif table["type"] == "batchnorm" and (product := _linear_product(kept)):
            product[0]["activation"] = table["activation"]
            product[1].update(scaled(product[1], *gain_and_offset(layer.values())))
        else:
            kept.append((table, layer.values()))
    spec = replace(model.spec, layers=tuple(table for table, _ in kept))
    layout = architecture_of(spec).layout
    result = replace(model, spec=spec, layout=layout, state=np.zeros(layout.size, np.float32))
    for layer, (_, tensors) in zip(layers_of(result), kept, strict=True):
        for name, values in tensors.items():
            layer.tensors[name].value[...] = values
    return result


def _linear_product(
    layers: list[tuple[dict[str, Any], Tensors]],
) -> tuple[dict[str, Any], Tensors] | None:
    """Returns the last layer other than dropout, if it is a product with no activation."""
    for table, tensors in reversed(layers):
        if table["type"] != "dropout":
            is_linear = table["type"] in PRODUCTS and table["activation"] == "linear"
            return (table, tensors) if is_linear else None
    return None

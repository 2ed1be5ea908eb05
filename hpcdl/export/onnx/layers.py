"""Each layer as ONNX operators."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from hpcdl.export.folding import fused, gain_and_offset
from hpcdl.export.onnx.graph import Graph, Lanes
from hpcdl.native.backends.base import HostArray
from hpcdl.native.layers.base import Layer
from hpcdl.native.layers.batchnorm import BatchNorm
from hpcdl.native.layers.chain import Chain
from hpcdl.native.layers.connected import Connected
from hpcdl.native.layers.conv import Conv2d
from hpcdl.native.layers.lstm import Lstm
from hpcdl.native.layers.pool import MaxPool
from hpcdl.native.layers.residual import Residual
from hpcdl.native.layers.simple import Dropout, Flatten
from hpcdl.native.layers.sliding import Sliding

ACTIVATIONS = {"relu": "Relu", "tanh": "Tanh", "logistic": "Sigmoid"}
GATE_ORDER = [0, 3, 1, 2]  # ONNX has input, output, forget, cell; PyTorch has the output last


class LayerGraph(Graph):
    """Between layers, as in `Layer.forward`, there is a row for each sample or step."""

    lanes: Lanes  # for sequences

    def chain(self, layers: Sequence[Layer], x: str) -> str:
        # Keyed by the forward method, since a subclass that overrides it computes something else.
        known: dict[Any, Callable[[Any, str], str]] = {
            Connected.forward: self._connected,
            Conv2d.forward: self._sliding,
            MaxPool.forward: self._sliding,
            BatchNorm.forward: self._batchnorm,
            Lstm.forward: self._lstm,
            Residual.forward: self._residual,
            Flatten.forward: self._flat,
            Dropout.forward: lambda layer, x: x,
            Chain.forward: lambda layer, x: self.chain(layer.layers, x),
        }
        for layer in layers:
            self.scope, translate = layer.slot.key, known.get(type(layer).forward)
            x = translate(layer, x) if translate else layer.to_onnx(self, x)
        return x

    def _flat(self, layer: Layer, x: str) -> str:
        return self.op("Flatten", x) if layer.input_shape[1:] else x

    def _activated(self, layer: Layer, x: str) -> str:
        if (name := layer.options.activation) == "leaky":
            return self.op("LeakyRelu", x, alpha=0.1)
        return x if name == "linear" else self.op(ACTIVATIONS[name], x)

    def _connected(self, layer: Connected, x: str) -> str:
        tensors = fused(layer.values())
        y = self.op("Gemm", self._flat(layer, x), tensors["weight"], tensors["bias"], transB=1)
        return self._activated(layer, y)

    def _batchnorm(self, layer: BatchNorm, x: str) -> str:
        gain, offset = gain_and_offset(layer.values())
        return self._activated(layer, self.op("Add", self.op("Mul", x, gain), offset))

    def _residual(self, layer: Residual, x: str) -> str:
        shortcut = x
        if layer.projection:
            lengths = self.lanes.lengths if layer.slot.kind != "samples" else None
            shortcut = self.chain(layer.projection.layers, x)
            if lengths:  # the body shortens them again
                self.lanes.lengths = lengths
        return self._activated(layer, self.op("Add", self.chain(layer.body.layers, x), shortcut))

    def _sliding(self, layer: Sliding, x: str) -> str:
        if not layer.along_time:
            has_channels = layer.input_shape != layer.sides
            return self._slide(layer, x if has_channels else self.op("Unsqueeze", x, [-1]))
        lanes, width = self.lanes, layer.output_shape[0]
        x = lanes.masked(lanes.split(x, layer.channels))
        y = lanes.by_window(x, width, lambda x, lengths: self._slide(layer, x))
        lanes.shorten(layer.added[0], layer.stride)
        return self.op("Reshape", y, [-1, width])

    def _slide(self, layer: Sliding, x: str) -> str:
        axes = len(layer.kernel)
        x = self.transpose(x, 0, axes + 1, *range(1, axes + 1))
        window = {"kernel_shape": layer.kernel, "strides": [layer.stride] * axes}
        if isinstance(layer, MaxPool):
            y = self.op("MaxPool" if layer.takes_maximum else "AveragePool", x, **window)
        else:
            tensors, pads = fused(layer.values()), [layer.front] * axes + [layer.back] * axes
            weight = np.moveaxis(tensors["weight"], -1, 1)
            y = self.op("Conv", x, weight, tensors["bias"], pads=pads, **window)
            y = self._activated(layer, y)
        return self.transpose(y, 0, *range(2, axes + 2), 1)

    def _lstm(self, layer: Lstm, x: str) -> str:
        lanes = self.lanes
        x = lanes.split(x, math.prod(layer.input_shape))
        for level in range(layer.options.levels):
            y = self._direction(layer, f"l{level}", x, lanes.lengths)
            if layer.options.bidirectional:
                reverse = partial(self._direction, layer, f"l{level}_reverse")
                y = self.op("Concat", y, lanes.by_window(x, layer.options.size, reverse), axis=2)
            x = y
        return self.op("Reshape", x, [-1, *layer.output_shape])

    def _direction(self, layer: Lstm, suffix: str, x: str, lengths: str) -> str:
        def gates(name: str) -> HostArray:
            values: HostArray = layer.tensors[f"{name}_{suffix}"].value
            return values.reshape(4, -1)[GATE_ORDER].reshape(1, *values.shape)

        is_reverse = suffix.endswith("reverse")
        y = self.op(
            "LSTM",
            self.transpose(x, 1, 0, 2),
            gates("weight_ih"),
            gates("weight_hh"),
            np.hstack([gates("bias_ih"), gates("bias_hh")]),
            self.cast(lengths, np.int32) if is_reverse else "",  # it starts at each lane's end
            hidden_size=layer.options.size,
            direction="reverse" if is_reverse else "forward",
        )
        return self.transpose(self.op("Squeeze", y, [1]), 1, 0, 2)

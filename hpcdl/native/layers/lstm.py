"""The LSTM: stacked, bidirectional and masked, with PyTorch's parameters."""

import math

from hpcdl.config import Count, Settings
from hpcdl.native.backends.base import Array, LstmArrays
from hpcdl.native.layers.base import Capacity, Layer, Pass, Slot, uniform


class _Direction:
    """One direction of one level. Only the recurrent product runs inside the loop over time."""

    def __init__(self, layer: Layer, inputs: int, size: int, level: int, reverse: bool) -> None:
        self._layer, self._size, self._reverse = layer, size, reverse
        suffix = "_reverse" if reverse else ""
        shapes = {"weight_ih": (inputs,), "weight_hh": (size,), "bias_ih": (), "bias_hh": ()}
        self._input_weight, self._hidden_weight, self._input_bias, self._hidden_bias = (
            layer.add(f"{name}_l{level}{suffix}", (4 * size, *shape), uniform(size))
            for name, shape in shapes.items()
        )

    def allocate(self, capacity: Capacity) -> None:
        zeros, size, dtype = self._layer.ops.zeros, self._size, self._layer.activation_dtype
        self._arrays = LstmArrays(
            weight=self._layer.operand(self._hidden_weight),
            input_bias=self._input_bias.value,
            hidden_bias=self._hidden_bias.value,
            gates=zeros((capacity.rows, 4 * size), dtype),
            old_hidden=zeros((capacity.rows, size), dtype),
            old_cell=zeros((capacity.rows, size)),
            hidden=zeros((capacity.lanes, size)),
            cell=zeros((capacity.lanes, size)),
            hidden_delta=zeros((capacity.lanes, size)),
            cell_delta=zeros((capacity.lanes, size)),
            recurrent=zeros((capacity.lanes, 4 * size)),
            transposed=zeros((size, 4 * size), dtype),
        )
        self._layer.carried += [self._arrays.hidden, self._arrays.cell]

    def forward(self, x: Array, y: Array, batch: Pass) -> None:
        assert batch.padding
        ops, weight = self._layer.ops, self._layer.operand(self._input_weight)
        ops.matmul(x, weight, self._arrays.gates[: len(x)], transpose_b=True)
        reset = None if self._reverse else batch.reset  # only the forward state carries over
        ops.lstm_forward(self._arrays, y, batch.padding, reset, self._reverse)

    def backward(self, x: Array, dy: Array, dx: Array | None, batch: Pass) -> None:
        assert batch.padding
        ops, gates = self._layer.ops, self._arrays.gates[: len(x)]
        ops.lstm_backward(self._arrays, dy, batch.padding, self._reverse)
        ops.bias_backward(gates, gates, self._input_bias.gradient, "linear")
        ops.copy(self._hidden_bias.gradient, self._input_bias.gradient)
        ops.matmul(gates, x, self._input_weight.gradient, transpose_a=True)
        old_hidden = self._arrays.old_hidden[: len(x)]
        ops.matmul(gates, old_hidden, self._hidden_weight.gradient, transpose_a=True)
        if dx is not None:
            ops.matmul(gates, self._layer.operand(self._input_weight), dx)


class Lstm(Layer):
    """An LSTM over flattened steps. The forward direction's state carries across windows."""

    class Options(Settings, frozen=True):
        size: Count
        levels: Count = 1
        bidirectional: bool = False

    def __init__(self, options: Options, slot: Slot) -> None:
        super().__init__(options, slot)
        if slot.kind == "samples":
            raise slot.refusal(
                "is an LSTM, but the dataset holds separate samples: import it with --sequence."
            )
        ways = (False, True) if options.bidirectional else (False,)
        self.output_shape = (options.size * len(ways),)
        self._widths = [math.prod(slot.input_shape), *self.output_shape * (options.levels - 1)]
        self._levels = [
            [_Direction(self, width, options.size, level, reverse) for reverse in ways]
            for level, width in enumerate(self._widths)
        ]

    def training_flops(self, steps: int, with_dx: bool) -> int:
        size = self.options.size
        inputs = 3 * sum(width + size for width in self._widths)
        if not with_dx:
            inputs -= self._widths[0]
        return int(2 * steps * inputs * 4 * self.output_shape[0])

    def allocate(self, capacity: Capacity) -> None:
        zeros, dtype = self.ops.zeros, self.activation_dtype
        for directions in self._levels:
            for direction in directions:
                direction.allocate(capacity)
        self._between, self._deltas = (
            [zeros((capacity.rows, width), dtype) for width in self._widths[1:]] for _ in range(2)
        )
        if self.options.bidirectional:
            self._reverse_delta = zeros((capacity.rows * max(self._widths),), dtype)

    def forward(self, x: Array, y: Array, batch: Pass) -> None:
        values = self._stack(x, self._between, y)
        for level, directions in enumerate(self._levels):
            for direction in directions:
                direction.forward(values[level], values[level + 1], batch)

    def backward(self, x: Array, y: Array, dy: Array, dx: Array | None, batch: Pass) -> None:
        values, deltas = self._stack(x, self._between, y), self._stack(dx, self._deltas, dy)
        for level, (first, *reverse) in reversed(list(enumerate(self._levels))):
            x, dy, dx = values[level], deltas[level + 1], deltas[level]
            first.backward(x, dy, dx, batch)
            for direction in reverse:
                more = None if dx is None else self._reverse_delta[: x.size].reshape(*x.shape)
                direction.backward(x, dy, more, batch)
                if dx is not None:
                    self.ops.add(dx, more)

    def _stack(self, bottom: Array | None, between: list[Array], top: Array) -> list[Array]:
        """Returns the input of each level as a matrix, and then the last level's output."""
        rows = len(top)
        flat = None if bottom is None else bottom.reshape(rows, -1)
        return [flat, *(each[:rows] for each in between), top]

"""What a graph does along time. Sequences are [lane][step][feature] here."""

from collections.abc import Callable

import numpy as np

from hpcdl.export.onnx.graph import Graph


class Lanes:
    """The sequences of a batch. Without `lengths` they all fill it, and nothing is masked."""

    def __init__(self, graph: Graph, x: str, lengths: str | None, window: int | None) -> None:
        self._graph, self._op, self._window = graph, graph.op, window
        self._count, self.padded = graph.op("Shape", x, end=1), lengths is not None
        self.lengths = lengths or graph.op("Expand", self._steps(x), self._count)

    def split(self, rows: str, width: int) -> str:
        """From a row for each step, as layers take them."""
        return self._op("Reshape", rows, self._op("Concat", self._count, [-1, width], axis=0))

    def masked(self, x: str) -> str:
        """With 0 for padding."""
        return self._op("Where", self._is_real(x), x, 0.0) if self.padded else x

    def shorten(self, added: int, stride: int) -> None:
        longer = self._op("Max", self._op("Add", self.lengths, added), 0)
        self.lengths = self._op("Div", longer, stride)

    def by_window(self, x: str, width: int, function: Callable[[str, str], str]) -> str:
        """Applies function(x, lengths), which gives `width` features, as far as hpcdl sees.

        That is all of an utterance, but a recording's windows one by one.
        """
        if not self._window:
            return function(x, self.lengths)
        op, steps, window = self._op, self._steps(x), self._window
        missing = op("Mod", op("Neg", steps), window)
        x = op("Pad", x, op("Concat", [0, 0, 0, 0], missing, [0], axis=0))
        left = op("Sub", op("Unsqueeze", self.lengths, [1]), self._positions(steps, window))
        lengths = op("Reshape", op("Clip", left, 1, window), [-1])
        y = function(op("Reshape", x, [-1, window, 0]), lengths)
        return op("Slice", self.split(y, width), [0], steps, [1])

    def moments(self, x: str, width: int) -> tuple[str, str]:
        """Each lane's mean and deviation along the last axis, in float64 as `Moments` has them."""
        graph, op = self._graph, self._op
        x = op("Reshape", x, [0, 0, -1])
        ones = self.masked(op("Expand", 1.0, op("Shape", x)))
        x, real = (
            graph.cast(self.split(each, width), np.float64) for each in (self.masked(x), ones)
        )

        def average(values: str) -> str:
            total = op("ReduceSum", op("Mul", values, real), [1])
            return op("Div", total, op("ReduceSum", real, [1]))

        mean = average(x)
        centred = op("Sub", x, mean)
        deviation = graph.cast(op("Sqrt", average(op("Mul", centred, centred))), np.float32)
        is_constant = op("Less", deviation, 1e-30)
        return graph.cast(mean, np.float32), op("Where", is_constant, 1.0, deviation)

    def _steps(self, x: str) -> str:
        return self._op("Shape", x, start=1, end=2)

    def _positions(self, steps: str, stride: int = 1) -> str:
        return self._op("Range", 0, self._op("Squeeze", steps), stride)

    def _is_real(self, x: str) -> str:
        positions = self._op("Unsqueeze", self._positions(self._steps(x)), [1])
        return self._op("Less", positions, self._op("Unsqueeze", self.lengths, [1, 2]))

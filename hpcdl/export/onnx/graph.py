"""An ONNX graph, built one operator at a time. A value in it is known by its name."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from hpcdl.data.scaling import QUIET_STEPS
from hpcdl.errors import import_extra

OPSET = 17
NEVER_QUIET = 1e4  # more change than any step has, in deviations


class Port(NamedTuple):
    """An input or output of the graph."""

    value: str
    shape: Sequence[int | str]  # a free axis has a name
    dtype: type[np.generic] = np.float32


class Graph:
    def __init__(self) -> None:
        self.scope = "inputs"  # starts each name, so that a viewer shows a node's layer
        self._onnx = import_extra("onnx", "onnx")
        self._nodes: dict[str, Any] = {}  # by output
        self._constants: dict[str, Any] = {}

    def op(self, kind: str, *inputs: Any, **attributes: Any) -> str:
        """Adds an operator.

        Each input is a value's name, or numbers for a float32 or int64 constant.
        """
        names = [each if isinstance(each, str) else self._constant(each) for each in inputs]
        output = f"{self.scope}/{kind}_{len(self._nodes)}"
        self._nodes[output] = self._onnx.helper.make_node(
            kind, names, [output], output, **attributes
        )
        return output

    def cast(self, x: str, dtype: type[np.generic]) -> str:
        return self.op("Cast", x, to=self._element_type(dtype))

    def transpose(self, x: str, *order: int) -> str:
        """Adds a transpose, or cancels the previous one.

        Channels stay first between convolutions.
        """
        node = self._nodes.get(x)
        if node and node.op_type == "Transpose" and node.attribute[0].ints == [*np.argsort(order)]:
            return str(node.input[0])
        return self.op("Transpose", x, perm=order)

    def model(self, inputs: Sequence[Port], outputs: Mapping[str, Port]) -> Any:
        """Returns the ModelProto, without the nodes that no output needs."""
        helper, needed, nodes = self._onnx.helper, set(outputs), []
        named = [helper.make_node("Identity", [port.value], [n]) for n, port in outputs.items()]
        for node in reversed([*self._nodes.values(), *named]):
            if node.output[0] in needed:
                nodes.append(node)
                needed.update(node.input)
        graph = helper.make_graph(
            nodes[::-1],
            "hpcdl",
            [self._described(port.value, port) for port in inputs],
            [self._described(name, port) for name, port in outputs.items()],
            [tensor for name, tensor in self._constants.items() if name in needed],
        )
        # The oldest file version that has the opset, since runtimes refuse newer ones than theirs.
        return helper.make_model_gen_version(graph, opset_imports=[helper.make_opsetid("", OPSET)])

    def _constant(self, numbers: Any) -> str:
        array = np.asarray(numbers)
        return self.exact(array.astype(np.float32 if array.dtype.kind == "f" else np.int64))

    def exact(self, array: Any) -> str:
        """Adds a constant that keeps its type."""
        name = f"{self.scope}/constant_{len(self._constants)}"
        self._constants[name] = self._onnx.numpy_helper.from_array(array, name)
        return name

    def _described(self, name: str, port: Port) -> Any:
        element_type = self._element_type(port.dtype)
        return self._onnx.helper.make_tensor_value_info(name, element_type, port.shape)

    def _element_type(self, dtype: type[np.generic]) -> int:
        return int(self._onnx.helper.np_dtype_to_tensor_dtype(np.dtype(dtype)))


class Lanes:
    """A batch of sequences, as [lane][step][feature]. Without `lengths` nothing is masked."""

    def __init__(self, graph: Graph, x: str, lengths: str | None, window: int | None) -> None:
        self._graph, self._op, self._window = graph, graph.op, window
        self._count, self.padded = graph.op("Shape", x, end=1), lengths is not None
        self.lengths = lengths or graph.op("Expand", self._steps(x), self._count)

    def split(self, rows: str, width: int) -> str:
        """Reshapes one row per step, as layers take them, to [lane][step][feature]."""
        return self._op("Reshape", rows, self._op("Concat", self._count, [-1, width], axis=0))

    def masked(self, x: str) -> str:
        """Sets the padding to 0."""
        return self._op("Where", self._is_real(x), x, 0.0) if self.padded else x

    def shorten(self, added: int, stride: int) -> None:
        longer = self._op("Max", self._op("Add", self.lengths, added), 0)
        self.lengths = self._op("Div", longer, stride)

    def by_window(self, x: str, width: int, function: Callable[[str, str], str]) -> str:
        """Applies function(x, lengths), which gives `width` features, to the spans that hpcdl uses.

        A span is a whole utterance, or one window of a recording.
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

    def moments(self, x: str, width: int, quiet: bool = False) -> tuple[str, str]:
        """Returns each lane's mean and deviation per feature, in float64 like `Moments`."""
        graph, op = self._graph, self._op
        x = op("Reshape", x, [0, 0, -1])
        ones = self.masked(op("Expand", 1.0, op("Shape", x)))
        x, real = (
            graph.cast(self.split(each, width), np.float64) for each in (self.masked(x), ones)
        )
        return self._moments(x, self._quietest(x, real) if quiet else real)

    def _quietest(self, x: str, real: str) -> str:
        """Returns 1 for each real value in the stretch that `quiet_moments` takes, and else 0."""
        graph, op, end = self._graph, self._op, np.iinfo(np.int64).max
        never = graph.exact(np.array(NEVER_QUIET))
        steps = op("Div", x, graph.cast(self._moments(x, real)[1], np.float64))
        changes = op("Sub", op("Slice", steps, [1], [end], [1]), op("Slice", steps, [0], [-1], [1]))
        padding = op("Sub", graph.exact(np.array(1.0)), op("Slice", real, [1], [end], [1]))
        changes = op("ReduceSum", op("Add", op("Abs", changes), op("Mul", padding, never)), [2])
        sums = op(
            "CumSum",
            op("Pad", changes, [0, 0, 0, 0, QUIET_STEPS + 1, 0], op("Mul", never, never)),
            1,
            exclusive=1,
        )
        later = op("Slice", sums, [QUIET_STEPS], [end], [1])
        start = op("ArgMin", op("Sub", later, op("Slice", sums, [0], [-QUIET_STEPS], [1])), axis=1)
        places = op("Range", 0, op("Squeeze", self._steps(x)), 1)
        since = op("Sub", op("Reshape", places, [1, -1, 1]), start)
        is_within = op("And", op("Greater", since, -1), op("Less", since, QUIET_STEPS))
        return op("Mul", real, graph.cast(is_within, np.float64))

    def _moments(self, x: str, real: str) -> tuple[str, str]:
        graph, op = self._graph, self._op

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

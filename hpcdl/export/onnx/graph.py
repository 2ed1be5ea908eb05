"""An ONNX graph, built one operator at a time. A value in it is known by its name."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from hpcdl.errors import import_extra

OPSET = 17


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
        """An input is a value's name, or numbers, which become float32 or int64 constants."""
        names = [each if isinstance(each, str) else self._constant(each) for each in inputs]
        output = f"{self.scope}/{kind}_{len(self._nodes)}"
        self._nodes[output] = self._onnx.helper.make_node(
            kind, names, [output], output, **attributes
        )
        return output

    def cast(self, x: str, dtype: type[np.generic]) -> str:
        return self.op("Cast", x, to=self._element_type(dtype))

    def transpose(self, x: str, *order: int) -> str:
        """One that undoes the last is left out, so channels stay first between convolutions."""
        node = self._nodes.get(x)
        if node and node.op_type == "Transpose" and node.attribute[0].ints == [*np.argsort(order)]:
            return str(node.input[0])
        return self.op("Transpose", x, perm=order)

    def model(self, inputs: Sequence[Port], outputs: Mapping[str, Port]) -> Any:
        """The ModelProto, with only what the outputs need."""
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
        array, name = np.asarray(numbers), f"{self.scope}/constant_{len(self._constants)}"
        array = array.astype(np.float32 if array.dtype.kind == "f" else np.int64)
        self._constants[name] = self._onnx.numpy_helper.from_array(array, name)
        return name

    def _described(self, name: str, port: Port) -> Any:
        element_type = self._element_type(port.dtype)
        return self._onnx.helper.make_tensor_value_info(name, element_type, port.shape)

    def _element_type(self, dtype: type[np.generic]) -> int:
        return int(self._onnx.helper.np_dtype_to_tensor_dtype(np.dtype(dtype)))

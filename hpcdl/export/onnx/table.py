"""The start of a table's ONNX graph: it subtracts offsets, and fills and marks missing inputs."""

from typing import Any

import numpy as np

from hpcdl.data.manifest import Schema
from hpcdl.export.onnx.graph import Graph, Port

COMPLETED = "table/completed"


def prepend_completion(proto: Any, schema: Schema) -> None:
    """Makes the graph take the table's own values. With offsets, those must be float64."""
    graph, x = Graph(), "x"
    graph.scope = "table"
    sources, is_mark = schema.feature_sources()
    if schema.gaps:
        x = graph.op("Gather", x, sources, axis=1)
    if schema.offsets:
        x = graph.cast(graph.op("Sub", x, graph.exact(np.array(schema.offsets))), np.float32)
    if schema.medians:
        is_missing = graph.op("IsNaN", x)
        x = graph.op("Where", is_missing, np.array(schema.medians), x)
        if schema.gaps:
            x = graph.op("Where", graph.exact(is_mark), graph.cast(is_missing, np.float32), x)
    (width,), dtype = schema.shape, np.float64 if schema.offsets else np.float32
    given = Port("x", ["batch", width - len(schema.gaps)], dtype)
    start = graph.model([given], {COMPLETED: Port(x, ["batch", width])}).graph

    for node in proto.graph.node:
        node.input[:] = [COMPLETED if each == "x" else each for each in node.input]
    for node in reversed(start.node):
        proto.graph.node.insert(0, node)
    proto.graph.initializer.extend(start.initializer)
    proto.graph.input[0].CopyFrom(start.input[0])

"""A model as an ONNX file, from inputs as they were imported to scores or targets."""

from importlib.metadata import version
from typing import Any

import msgspec
import numpy as np

from hpcdl.checkpoint.model import Model, ModelSpec
from hpcdl.config import SettingError
from hpcdl.export.onnx.graph import Lanes, Port
from hpcdl.export.onnx.layers import LayerGraph
from hpcdl.export.onnx.table import prepend_completion
from hpcdl.native.stored import layers_of

MOST_BYTES = 2_000_000_000  # a protobuf message holds 2 GiB


def onnx_file(model: Model, padded: bool = False) -> bytes:
    """Returns the file. With `padded`, sequences may differ in length, given as a second input."""
    if model.state.nbytes > MOST_BYTES:
        raise SettingError("layers", "hold over 2 GB, the limit of ONNX. Use --format npz.")
    if model.spec.module:
        from hpcdl.torch.export import onnx_model

        proto = onnx_model(model)
    else:
        proto = _of_layers(model, padded)
    if model.spec.schema.offsets or model.spec.schema.medians:
        prepend_completion(proto, model.spec.schema)
    proto.producer_name, proto.producer_version = "hpcdl", version("hpcdl")
    for key, value in _metadata(model.spec).items():
        proto.metadata_props.add(key=key, value=value)
    return bytes(proto.SerializeToString())


def _of_layers(model: Model, padded: bool) -> Any:
    spec, schema, graph = model.spec, model.spec.schema, LayerGraph()
    width, is_sequences = spec.task().outputs, schema.kind != "samples"
    axes: list[int | str] = ["batch", "steps"] if is_sequences else ["batch"]
    inputs = [Port("x", [*axes, *schema.shape])]
    if padded:
        inputs.append(Port("lengths", ["batch"], np.int64))
    if is_sequences:
        window = spec.window if schema.kind == "recordings" else None
        graph.lanes = Lanes(graph, "x", "lengths" if padded else None, window)

    y = graph.chain(layers_of(model), _normalised(graph, spec, "x"))
    graph.scope, dtype = "outputs", np.float64 if schema.target_offsets else np.float32
    if schema.task == "regress":
        scaling = spec.target_scaling
        y = graph.op("Mul", y, scaling.deviation)
        y = graph.cast(y, dtype) if schema.target_offsets else y
        y = graph.op("Add", y, graph.exact(scaling.mean.astype(dtype)))
    if is_sequences:
        y = graph.lanes.masked(graph.lanes.split(y, width))
    shape = ("batch", "frames", width) if schema.kind == "utterances" else (*axes, width)
    if schema.task == "segment":
        shape = "batch", *schema.target_shape, len(schema.classes)
        y = graph.op("Reshape", y, [-1, *schema.target_shape, len(schema.classes)])
    outputs = {"targets": Port(y, shape, dtype)}
    if schema.task != "regress":
        probabilities = graph.op("Sigmoid" if schema.task == "multilabel" else "Softmax", y)
        outputs = {"scores": Port(y, shape), "probabilities": Port(probabilities, shape)}
    if padded:
        outputs["output_lengths"] = Port(graph.lanes.lengths, ["batch"], np.int64)
    return graph.model(inputs, outputs)


def _normalised(graph: LayerGraph, spec: ModelSpec, x: str) -> str:
    """Normalises the input into one row per sample or step, rounding just as `Scaling` does."""
    scaling, shape = spec.input_scaling, spec.schema.shape
    if scaling.per_sequence:
        mean, deviation = graph.lanes.moments(x, shape[-1], scaling.quiet)
        x = graph.op("Div", graph.op("Sub", graph.lanes.split(x, shape[-1]), mean), deviation)
    elif scaling.mean.any() or (scaling.deviation != 1).any():
        x = graph.op("Div", graph.op("Sub", x, scaling.mean), scaling.deviation)
    if scaling.clip:
        x = graph.op("Clip", x, -float(scaling.clip), float(scaling.clip))
    return x if spec.schema.kind == "samples" else graph.op("Reshape", x, [-1, *shape])


def _metadata(spec: ModelSpec) -> dict[str, str]:
    """Returns the schema's fields, as plain strings or JSON."""
    fields = msgspec.structs.asdict(spec.schema)
    if spec.schema.task == "transcribe":
        fields["alphabet"], fields["classes"] = "".join(fields["classes"]), ["", *fields["classes"]]
    return {
        key: value if isinstance(value, str) else msgspec.json.encode(value).decode()
        for key, value in fields.items()
        if value
    }

"""A stored PyTorch model as a state dict, and as ONNX."""

import logging
import warnings
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from hpcdl.checkpoint.model import Model, ModelSpec
from hpcdl.errors import UserError, import_extra
from hpcdl.torch.batches import as_stored, channels_first
from hpcdl.torch.definition import ModuleDefinition
from hpcdl.torch.forward import Forward
from hpcdl.torch.tensors import as_tensor
from hpcdl.training.definitions import definition_of


def state_dict(model: Model) -> dict[str, Tensor]:
    """It runs none of the user's code. A tied tensor is there under each of its names."""
    assert model.spec.module
    dtypes, aliases = model.spec.module.dtypes, model.spec.module.aliases
    arrays = dict(model.tensors())
    return {k: as_tensor(np.array(arrays[aliases.get(k, k)]), dtype) for k, dtype in dtypes.items()}


def onnx_model(model: Model) -> Any:
    """The ModelProto. It is run once, on inputs of another size than it was exported with."""
    import_extra("onnxscript", "onnx")
    runtime = import_extra("onnxruntime", "onnx")
    definition, spec = definition_of(model.spec), model.spec
    assert isinstance(definition, ModuleDefinition)
    whole = _Whole(definition.trained(model).float().cpu(), spec).eval()
    axes = ["batch"] if spec.schema.kind == "samples" else ["batch", "steps"]
    steps = max(2 * spec.window, 100 * (spec.schema.kind == "utterances")) + 1
    example, other = (_inputs(spec, sizes[: len(axes)]) for sizes in ([2, steps], [3, steps + 9]))
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"):
            program = torch.onnx.export(
                whole,
                (example,),
                input_names=["x"],
                output_names=whole.names,
                dynamic_shapes=(dict(enumerate(axes)),),
                dynamo=True,
                verbose=False,
            )
        assert program
        proto = program.model_proto
        for output in proto.graph.output:  # the exporter leaves some of its example's sizes there
            for axis, name in zip(output.type.tensor_type.shape.dim, whole.axes, strict=False):
                axis.dim_param = name
        del proto.graph.value_info[:]
        session = runtime.InferenceSession(proto.SerializeToString())
        actual = session.run(None, {"x": other.numpy()})[0]
    except Exception as error:
        cause = str(error.__cause__ or error).strip().splitlines()[0]
        raise UserError(
            f"PyTorch cannot export this model to ONNX ({cause:.300}). Use --format safetensors."
        ) from error
    expected = whole(other)[0].detach().numpy()
    if (
        actual.shape != expected.shape
        or not abs(actual - expected).max() <= 1e-3 * abs(expected).max()
    ):
        raise UserError(
            "PyTorch's ONNX of this model gives other results. Use --format safetensors."
        )
    return proto


def _inputs(spec: ModelSpec, sizes: list[int]) -> Tensor:
    noise = np.random.default_rng(0).normal(size=(*sizes, *spec.schema.shape))
    return torch.tensor(spec.input_scaling.undo(noise), dtype=torch.float32)


class _Whole(nn.Module):
    """From inputs as they were imported to scores or targets, as for hpcdl's own layers."""

    def __init__(self, module: nn.Module, spec: ModelSpec) -> None:
        super().__init__()
        self.module, self._spec, kind = module, spec, spec.schema.kind
        self.names = ["targets"] if spec.schema.task == "regress" else ["scores", "probabilities"]
        self.axes = ["batch", *{"recordings": ["steps"], "utterances": ["frames"]}.get(kind, [])]
        scalings = spec.input_scaling, spec.target_scaling
        self._inputs, self._targets = (
            [*map(torch.tensor, (s.mean, s.deviation))] for s in scalings
        )

    def forward(self, x: Tensor) -> tuple[Tensor, ...]:
        spec, x, call = self._spec, self._normalised(x), Forward(self.module, self._spec)
        if spec.schema.kind == "samples":
            y = as_stored(call(channels_first(x))[0], spec.schema)
        elif spec.schema.kind == "utterances" or call.takes_state:
            y = call(x, torch.full((x.shape[0],), x.shape[1]))[0]
            y = y.reshape(y.shape[0], y.shape[1], -1)
        else:
            y = self._by_window(call, x)
        if spec.schema.task == "regress":
            return (y * self._targets[1] + self._targets[0],)
        if spec.schema.task == "segment":
            y = y.reshape(y.shape[0], *spec.schema.target_shape, -1)
        return y, y.sigmoid() if spec.schema.task == "multilabel" else y.softmax(-1)

    def _normalised(self, x: Tensor) -> Tensor:
        scaling, (mean, deviation) = self._spec.input_scaling, self._inputs
        if scaling.per_sequence:
            axes = [*range(1, x.ndim - 1)]
            mean = x.double().mean(axes, keepdim=True)
            deviation = (x - mean).square().mean(axes, keepdim=True).sqrt().float()
            mean, deviation = mean.float(), deviation.where(deviation >= 1e-30, 1)
        x = (x - mean) / deviation
        return x.clamp(-scaling.clip, scaling.clip) if scaling.clip else x

    def _by_window(self, call: Forward, x: Tensor) -> Tensor:
        """A module with no state sees a recording one window at a time."""
        window, (lanes, steps) = self._spec.window, x.shape[:2]
        starts = torch.arange(0, steps, window)
        places = (starts[:, None] + torch.arange(window)).clamp(max=steps)
        windows = torch.cat([x, torch.zeros_like(x[:, :1])], 1)[:, places].flatten(0, 1)
        y = call(windows, (steps - starts).clamp(max=window).repeat(lanes))[0]
        return y.reshape(lanes, -1, self._spec.task().outputs)[:, torch.arange(steps)]

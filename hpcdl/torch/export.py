"""A stored PyTorch model as a state dict, as a PEFT adapter, and as ONNX."""

import json
import logging
import warnings
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from hpcdl.checkpoint.model import Model, ModelSpec
from hpcdl.checkpoint.run_dir import find_model
from hpcdl.errors import UserError, import_extra, some
from hpcdl.files import PathLike
from hpcdl.native.stored import load_model
from hpcdl.torch.batches import as_stored, channels_first
from hpcdl.torch.definition import ModuleDefinition
from hpcdl.torch.forward import Forward
from hpcdl.torch.state_dicts import OTHER_STATE
from hpcdl.torch.trees import as_tensor, from_bytes
from hpcdl.training.definitions import definition_of


def load(run: PathLike, which: str = "best") -> dict[str, Any]:
    """Reads a PyTorch model's state dict, for `load_state_dict`. It runs none of the user's code.

    Args:
        run: A run's folder, a model's file, or a checkpoint. The run may still be training.
        which: The "best" or "final" model, if `run` is a folder.

    Raises:
        UserError: If there is no such model, or it is not PyTorch's.
    """
    model = load_model(path := find_model(Path(run), which))
    if not model.spec.module:
        raise UserError(f"{path} has hpcdl's own layers. Use hpcdl.load, or export it as npz.")
    return state_dict(model)


def state_dict(model: Model) -> dict[str, Any]:
    """As the module's own method gave it. A tied tensor is there under each of its names."""
    module, arrays = model.spec.module, dict(model.tensors())
    assert module
    keys = module.state_keys().items()
    state: dict[str, Any] = {k: as_tensor(np.array(arrays[name]), kind) for k, (name, kind) in keys}
    return state | (from_bytes(arrays[OTHER_STATE].tobytes()) if OTHER_STATE in arrays else {})


def adapter_files(model: Model) -> dict[str, bytes]:
    """By their names in the folder that `PeftModel.from_pretrained` reads."""
    if not (module := model.spec.module) or not (adapter := module.adapter):
        raise UserError("this model has no PEFT adapter. Use --format safetensors.")
    names = {*adapter.tensors.values()}
    if left_out := [name for name in model.layout.parameters if name not in names]:
        raise UserError(
            f"the adapter does not hold {some(left_out, 4)}, which was trained too. Use --format "
            "safetensors, or list such layers in `modules_to_save`."
        )
    model = replace(model, frozen=tuple) if names <= model.layout.tensors.keys() else model
    arrays = {name: values for name, values in model.tensors() if name in names}
    if computed := [key for key, name in adapter.tensors.items() if name not in arrays]:
        raise UserError(f"only PEFT itself can compute {some(computed, 4)}. Use save_pretrained.")
    state = {
        k: as_tensor(np.array(arrays[v]), module.dtypes[v]) for k, v in adapter.tensors.items()
    }
    save = import_extra("safetensors.torch", "torch").save
    return {
        "adapter_model.safetensors": bytes(save(state, {"format": "pt"})),
        "adapter_config.json": json.dumps(adapter.config, indent=2, sort_keys=True).encode(),
    }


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
        if scaling.quiet:
            raise ValueError('it cannot express data.normalise = "quiet"')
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

"""A registered model's loss, and the user's own metrics."""

import inspect
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from hpcdl.backends.base import HostArray, Shape
from hpcdl.checkpoint.model import ModelSpec
from hpcdl.config import LossSettings, SettingError
from hpcdl.data.manifest import Kind, TaskName
from hpcdl.errors import UserError, suggest
from hpcdl.torch.batches import Tensors, module_shape
from hpcdl.training.evaluator import OwnMetric

LOSSES: dict[str, Callable[..., Any]] = {}
METRICS: dict[str, Callable[..., Any]] = {}

_REGRESSION = {
    "mse": functional.mse_loss,
    "mae": functional.l1_loss,
    "huber": functional.huber_loss,
}
BUILT_IN_LOSSES = ("cross_entropy", "mse", "ctc")  # a user's "mae" or "huber" replaces hpcdl's
BUILT_IN_METRICS = (
    *("samples", "loss", "accuracy", "macro_f1", "kappa", "classes", "f1", "confusion"),
    *("mse", "r2", "cer", "wer"),
)
PROBE_SAMPLES = 30


class ModuleSchema(NamedTuple):
    """What the function that makes a model is told of the data."""

    shape: Shape  # of one sample or step, as the module gets it
    classes: tuple[str, ...]  # for speech, the alphabet
    outputs: int  # numbers that the module gives for one sample or step
    task: TaskName | None
    kind: Kind
    targets: tuple[str, ...]
    features: tuple[str, ...]

    @classmethod
    def of(cls, spec: ModelSpec) -> "ModuleSchema":
        own = spec.schema
        names = own.targets, own.features
        return cls(module_shape(own), own.classes, spec.task().outputs, own.task, own.kind, *names)


def with_options(
    function: Callable[..., Any], arguments: int, options: Mapping[str, Any] | None, key: str
) -> Callable[..., Any]:
    """Refuses options that the function does not take, after so many other `arguments`."""
    try:
        inspect.signature(function).bind(*[None] * arguments, **options or {})
    except TypeError as error:
        name = getattr(function, "__name__", "the function")
        raise SettingError(key, f"do not fit {name}: {error}.") from error
    return partial(function, **options or {})


class Loss:
    """Padding, and steps that are not scored, never reach the loss itself."""

    def __init__(self, settings: LossSettings, spec: ModelSpec) -> None:
        self._spec, task = spec, spec.task()
        name = settings.name or task.loss_name
        usual: dict[str, Callable[..., Tensor]] = {
            "classify": {"cross_entropy": self._cross_entropy},
            "transcribe": {"ctc": _ctc},
        }.get(str(spec.schema.task), _REGRESSION)  # type: ignore[assignment]
        if name not in usual | LOSSES:
            raise SettingError(
                "loss.name",
                f"is {name!r}, which is no loss for this dataset. {suggest(name, usual | LOSSES)}",
            )
        if name in LOSSES and spec.class_weights:
            raise SettingError("loss.class_weights", f"is set, but the loss {name!r} is your own.")
        arguments = 4 if spec.schema.task == "transcribe" else 2
        self._function: Callable[..., Tensor] = _bound(
            (usual | LOSSES)[name], arguments, spec, settings.options, "loss"
        )
        self._weights, self._smoothing = torch.tensor(spec.class_weights), settings.label_smoothing

    def __call__(self, outputs: Tensor, frames: Tensor | None, batch: Tensors) -> Tensor:
        """`frames` is how many outputs each utterance has. The batch is on the host."""
        outputs, y = outputs.float(), batch.y
        if self._spec.schema.task == "transcribe":
            targets = y.to(outputs.device, non_blocking=True)
            return self._function(outputs, targets, frames, y.count_nonzero(1)).mean()
        if batch.lengths is not None:
            is_real = torch.arange(y.shape[1]) < batch.lengths[:, None]
            rows = (is_real if y.is_floating_point() else y >= 0).flatten().nonzero()[:, 0]
            outputs = outputs.flatten(0, 1)[rows.to(outputs.device, non_blocking=True)]
            y = y.flatten(0, 1)[rows]
        if not len(y):
            return outputs.sum()
        if y.is_floating_point():
            y = torch.from_numpy(self._spec.target_scaling.apply(y.numpy())).reshape(outputs.shape)
        return self._function(outputs, y.to(outputs.device, non_blocking=True)).mean()

    def _cross_entropy(self, outputs: Tensor, targets: Tensor) -> Tensor:
        losses = functional.cross_entropy(
            outputs, targets, reduction="none", label_smoothing=self._smoothing
        )
        if not len(self._weights):
            return losses
        self._weights = self._weights.to(outputs.device)
        weights = self._weights[targets]
        return (losses * weights).sum() / weights.sum().clamp(min=1e-30)


def own_metrics(spec: ModelSpec, output_shape: Shape) -> tuple[list[OwnMetric], dict[str, str]]:
    """The registered metrics, and for each whether perfect outputs give its "min" or its "max"."""
    metrics, modes = [], {}
    labels, perfect, noise = _probes(spec)
    for name, registered in METRICS.items():
        function = partial(_measure, _bound(registered, 2, spec, None, name), spec, output_shape)
        best, worse = function(perfect, labels), function(noise, labels)
        if best.size != 1 and len(best) != len(labels):
            raise UserError(
                f"the metric {name!r} gave {list(best.shape)} numbers for {len(labels)} samples. "
                "It must give one for each, or one for all."
            )
        metrics.append(OwnMetric(name, function, is_per_sample=best.size > 1))
        modes[name] = "max" if best.mean() > worse.mean() else "min"
    return metrics, modes


def _bound(
    function: Callable[..., Any],
    arguments: int,
    spec: ModelSpec,
    options: Mapping[str, Any] | None,
    name: str,
) -> Callable[..., Any]:
    """A function whose first parameter is the schema makes the one to call."""
    if next(iter(inspect.signature(function).parameters), "") != "schema":
        return with_options(function, arguments, options, f"{name}.options")
    make = with_options(function, 1, options, f"{name}.options")
    made: Callable[..., Any] = make(ModuleSchema.of(spec))
    return made


def _measure(
    function: Callable[..., Any], spec: ModelSpec, shape: Shape, outputs: Any, labels: Any
) -> HostArray:
    """It sees scores and class numbers, targets in the user's units, or texts."""
    if spec.schema.task == "transcribe":
        pair = [spec.task().decode(outputs).tolist(), labels]
    elif spec.schema.task == "classify":
        pair = [torch.tensor(outputs[labels >= 0]), torch.tensor(labels[labels >= 0]).long()]
    else:
        values = spec.target_scaling.undo(outputs), labels
        pair = [torch.tensor(each).reshape(-1, *shape) for each in values]
    return np.asarray(function(*pair) if len(pair[1]) else [], np.float64)


def _probes(spec: ModelSpec) -> tuple[Any, Any, Any]:
    """Made-up labels, perfect outputs for them, and random ones."""
    random, width = np.random.default_rng(0), spec.task().outputs
    count = max(PROBE_SAMPLES, min(2 * width, 2000) * (spec.schema.task == "classify"))
    noise = random.normal(size=(count, width)).astype(np.float32)
    if spec.schema.task == "regress":
        return spec.target_scaling.undo(noise), noise, noise[::-1].copy()
    numbers = np.arange(count) % width
    perfect = np.where(numbers[:, None] == np.arange(width), 10, 0).astype(np.float32)
    if spec.schema.task == "classify":
        return numbers, perfect, noise
    return spec.task().decode([perfect] * 2).tolist(), [perfect] * 2, [noise] * 2


def _ctc(outputs: Tensor, targets: Tensor, frames: Tensor, characters: Tensor) -> Tensor:
    return functional.ctc_loss(outputs.log_softmax(-1).transpose(0, 1), targets, frames, characters)

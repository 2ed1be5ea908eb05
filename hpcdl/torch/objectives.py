"""A registered model's loss, and the user's own metrics."""

import inspect
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from hpcdl.checkpoint.model import ModelSpec
from hpcdl.config import LossSettings, SettingError
from hpcdl.data.manifest import Kind, TaskName
from hpcdl.errors import UserError, suggest
from hpcdl.native.backends.base import HostArray, Shape
from hpcdl.torch.batches import Tensors, as_given, as_labels, module_shape, output_shape
from hpcdl.training.evaluator import OwnMetric

LOSSES: dict[str, Callable[..., Any]] = {}
METRICS: dict[str, Callable[..., Any]] = {}

_POINTWISE: dict[str, Callable[..., Tensor]] = {
    "mse": functional.mse_loss,
    "mae": functional.l1_loss,
    "huber": functional.huber_loss,
    "binary": functional.binary_cross_entropy_with_logits,
}
# A user's loss or metric replaces any of hpcdl's that is not among these.
BUILT_IN_LOSSES = ("cross_entropy", "mse", "ctc")
BUILT_IN_METRICS = (
    *("samples", "loss", "accuracy", "macro_f1", "kappa", "classes", "f1", "confusion"),
    *("mse", "r2", "cer", "wer"),
)
PROBE_SAMPLES = 30


class ModuleSchema(NamedTuple):
    """What the function that makes a model is told of the data."""

    shape: Shape  # of one sample or step, as the module gets it
    classes: tuple[str, ...]  # for speech, the alphabet
    outputs: int  # numbers that the module gives for one sample or step; for a mask, one pixel
    task: TaskName | None
    kind: Kind
    targets: tuple[str, ...]
    features: tuple[str, ...]
    output_shape: Shape  # of one sample or step, with a field's channels or a mask's classes first

    @classmethod
    def of(cls, spec: ModelSpec) -> "ModuleSchema":
        own, shape = spec.schema, output_shape(spec.schema, spec.task().outputs)
        outputs = shape[0] if own.task == "segment" else spec.task().outputs
        names = own.targets, own.features
        return cls(module_shape(own), own.classes, outputs, own.task, own.kind, *names, shape)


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
    """Padding, and samples or steps with no class, never reach the loss itself."""

    def __init__(self, settings: LossSettings, spec: ModelSpec) -> None:
        self._spec, task = spec, spec.task()
        self._name = name = settings.name or task.losses[0]
        self._is_own, self._class_weights = name in LOSSES, torch.tensor(spec.class_weights)
        if name not in (known := [*task.losses, *LOSSES]):
            raise SettingError(
                "loss.name",
                f"is {name!r}, which is not a loss for this dataset. {suggest(name, known)}",
            )
        if self._is_own and spec.class_weights:
            raise SettingError("loss.class_weights", f"is set, but the loss {name!r} is your own.")
        self._function: Callable[..., Tensor] = _ctc
        if self._is_own:
            arguments = 4 if spec.schema.task == "transcribe" else 2
            self._function = _bound(LOSSES[name], arguments, spec, settings.options, "loss")
            return
        task.configure(settings)
        if spec.schema.has_classes:
            smoothing = settings.label_smoothing
            self._function = partial(
                functional.cross_entropy, reduction="none", label_smoothing=smoothing
            )
        elif spec.schema.has_targets:
            self._function = partial(_POINTWISE[name], reduction="none", **settings.options or {})

    def __call__(self, outputs: Tensor, frames: Tensor | None, batch: Tensors) -> Tensor:
        """`frames` is how many outputs each utterance has. The batch is on the host."""
        outputs, y, weights, schema = outputs.float(), batch.y, batch.weights, self._spec.schema
        there = partial(Tensor.to, device=outputs.device, non_blocking=True)
        if schema.task == "transcribe":
            return self._function(outputs, there(y), frames, y.count_nonzero(1)).mean()
        kept = y >= 0 if schema.task == "classify" else None
        if kept is None and batch.lengths is not None:
            kept = torch.arange(y.shape[1]) < batch.lengths[:, None]
        if kept is not None and not (kept.ndim == 1 and kept.all()):
            rows = kept.flatten().nonzero()[:, 0]
            outputs, y = outputs.flatten(0, kept.ndim - 1)[there(rows)], y[kept]
            weights = None if weights is None else weights[kept]
        if not len(y):
            return outputs.sum()
        y, counts, factors = self._targets(y, tuple(outputs.shape[1:]))
        targets, is_whole = there(y), bool(counts.all())
        if schema.has_targets and not is_whole:  # each becomes its own output, and so has no error
            guesses = outputs.sigmoid() if schema.task == "multilabel" else outputs
            targets = targets.where(~targets.isnan(), guesses.detach())
        losses = self._function(outputs, targets)
        if weights is None and (self._is_own or (is_whole and not len(self._class_weights))):
            return losses.mean()
        if losses.shape[:1] != y.shape[:1]:
            raise SettingError(
                "loss.name",
                f"is {self._name!r}, which must give a value for each sample that has a weight.",
            )
        if losses.shape != counts.shape:
            losses, counts = losses.reshape(len(y), -1).mean(1), torch.ones(len(y))
        if weights is not None:
            counts = counts * weights.reshape(-1, *[1] * (counts.ndim - 1))
        return (losses * there(counts * factors / counts.sum().clamp(min=1e-30))).sum()

    def check_weighable(self, shape: Shape) -> None:
        """Tries it on two made-up samples, for a module whose outputs have that shape."""
        labels, _, noise = (torch.tensor(each[:2]) for each in _probes(self._spec))
        y = labels if labels.is_floating_point() else labels.long()
        batch = Tensors(y, y, weights=torch.ones(2))
        self(as_given(noise, self._spec.schema, shape), None, batch)

    def _targets(self, y: Tensor, shape: Shape) -> tuple[Tensor, Tensor, Tensor | float]:
        """As the function takes them, how much each counts in the mean, and its loss's factor."""
        schema, weights = self._spec.schema, self._class_weights
        if schema.has_classes:
            return y, (y >= 0) * (weights[y.clamp(min=0)] if len(weights) else 1.0), 1.0
        factors: Tensor | float = 1.0
        if schema.task == "regress":
            y = torch.from_numpy(self._spec.target_scaling.apply(y.numpy()))
        elif len(weights):
            factors = as_given(weights.where(y.reshape(-1, len(weights)) == 1, 1), schema, shape)
        y = as_given(y, schema, shape)
        return y, (~y.isnan()).float(), factors


def own_metrics(spec: ModelSpec, shape: Shape) -> tuple[list[OwnMetric], dict[str, str]]:
    """The registered metrics, and for each whether perfect outputs give its "min" or its "max"."""
    metrics, modes = [], {}
    labels, perfect, noise = _probes(spec)
    for name, registered in METRICS.items():
        function = partial(_measure, _bound(registered, 2, spec, None, name), spec, shape)
        best, worse = function(perfect, labels), function(noise, labels)
        if best.size != 1 and len(best) != len(labels):
            raise UserError(
                f"the metric {name!r} gave {list(best.shape)} numbers for {len(labels)} samples. "
                "It must give one for each, or one for all."
            )
        metrics.append(OwnMetric(name, function, is_per_sample=best.size > 1))
        if abs(gain := best.mean() - worse.mean()) > 0:
            modes[name] = "max" if gain > 0 else "min"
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
    elif spec.schema.task == "segment":
        pair = [as_given(torch.tensor(outputs), spec.schema, shape), as_labels(labels)]
    else:
        values = spec.target_scaling.undo(outputs), labels
        pair = [as_given(torch.tensor(each), spec.schema, shape) for each in values]
    return np.asarray(function(*pair) if len(pair[1]) else [], np.float64)


def _probes(spec: ModelSpec) -> tuple[Any, Any, Any]:
    """Made-up labels, perfect outputs for them, and random ones."""
    random, width = np.random.default_rng(0), spec.task().outputs
    count = max(PROBE_SAMPLES, min(2 * width, 2000) * (spec.schema.task == "classify"))
    noise = random.normal(size=(count, width)).astype(np.float32)
    if spec.schema.task == "regress":
        return spec.target_scaling.undo(noise), noise, noise[::-1].copy()
    if spec.schema.task == "multilabel":
        return (noise > 0).astype(np.float32), 10 * np.sign(noise), noise[::-1].copy()
    if spec.schema.task == "segment":
        scores = noise.reshape(count, *spec.schema.target_shape, -1)
        return scores.argmax(axis=-1), 100 * noise, noise[::-1].copy()
    numbers = np.arange(count) % width
    perfect = np.where(numbers[:, None] == np.arange(width), 10, 0).astype(np.float32)
    if spec.schema.task == "classify":
        return numbers, perfect, noise
    return spec.task().decode([perfect] * 2).tolist(), [perfect] * 2, [noise] * 2


def _ctc(outputs: Tensor, targets: Tensor, frames: Tensor, characters: Tensor) -> Tensor:
    scores = outputs.log_softmax(-1).transpose(0, 1)
    if torch.are_deterministic_algorithms_enabled():  # it has no deterministic form on a GPU
        scores, targets = scores.cpu(), targets.cpu()
    return functional.ctc_loss(scores, targets, frames, characters).to(outputs.device)

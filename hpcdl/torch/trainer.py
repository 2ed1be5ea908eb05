"""Training a registered module in hpcdl's own loop."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn

from hpcdl.config import OptimizerSettings
from hpcdl.data.batchers import Batch
from hpcdl.engine.job import Job
from hpcdl.engine.program import LocalRank
from hpcdl.engine.protocol.messages import Split
from hpcdl.engine.protocol.worker import BatchResult, Step, Tally
from hpcdl.native.backends.base import HostArray
from hpcdl.torch.batches import as_tensors
from hpcdl.torch.devices import choose_device, generator_of, has_bfloat16, read_later, scalar
from hpcdl.torch.forward import Forward, ModuleInference
from hpcdl.torch.freezing import fix_statistics
from hpcdl.torch.learner import ModuleLearner
from hpcdl.torch.muon import Muon
from hpcdl.torch.numerics import float32_products, recurrent_layers_outside_autocast
from hpcdl.torch.objectives import Loss
from hpcdl.torch.state.optimizers import OptimizerState
from hpcdl.torch.tensors import ModuleTensors
from hpcdl.torch.trees import from_arrays
from hpcdl.training.evaluator import Evaluator, OwnMetric
from hpcdl.training.feed import ConfigLearner, Feed, shares


class ModuleTrainer(ModuleLearner, ConfigLearner):
    def __init__(
        self,
        tensors: ModuleTensors,
        metrics: Sequence[OwnMetric],
        job: Job,
        local: LocalRank,
        cleanup: ExitStack,
    ) -> None:
        config, spec, module = job.config, job.spec, tensors.module
        self._device = device = choose_device(config.train.device, local.number)
        torch.set_num_threads(local.threads)
        if device.type == "cuda":
            cleanup.enter_context(float32_products(config.train.tf32))
            cleanup.enter_context(recurrent_layers_outside_autocast(module))
        module.to(device).train()  # a pretrained one may come in eval mode
        fix_statistics(module, spec.module.frozen if spec.module else ())
        self._parameters = [each for each in module.parameters() if each.requires_grad]
        wanted = config.train.precision if local.trains else "float32"
        is_narrow = wanted == "bfloat16" or (wanted == "auto" and has_bfloat16(device))
        self.precision = "bfloat16" if is_narrow else "float32"
        self._optimizer = _new_optimizer(config.optimizer, module, getattr(torch, self.precision))
        ModuleLearner.__init__(self, tensors, [self._optimizer], job, cleanup)
        ConfigLearner.__init__(self, job)
        self._state = OptimizerState([self._optimizer], tensors)
        self._taken: list[BatchResult] = []
        self._losses: list[Tensor | float] = []  # of those, and perhaps still on a GPU
        self._schema, self._clip = spec.schema, config.optimizer.clip_norm
        self._forward, self._loss = Forward(module, spec), Loss(config.loss, spec)
        self._generator = generator_of(device)
        cleanup.callback(self._generator.set_state, self._generator.get_state())
        self._scored, self._must_rank = job.open_scored(cleanup), job.must_rank
        self._evaluator = Evaluator(spec, ModuleInference(module, spec), metrics)
        if local.trains:
            self._feed = Feed(job, cleanup)
            self._batcher = self._feed.batcher

    def train(self, step: Step) -> None:
        self._optimizer.zero_grad()
        losses = []
        for batch, share in zip(step.batches, shares(step.batches), strict=True):
            self.arm(ends_step=batch is step.batches[-1])
            losses.append(self._backward(batch, share))
        if self._averager and not step.batches:
            self._averager.average_now()
        if self._clip:
            torch.nn.utils.clip_grad_norm_(self._parameters, self._clip)
        self._optimizer.param_groups[0]["lr"] = rate = self._rate(step)
        self._optimizer.step()
        self._taken += [BatchResult(each.samples, None, rate) for each in step.batches]
        self._losses += losses

    def results(self) -> Iterator[BatchResult]:
        taken, read = self._taken, read_later(self._losses)
        self._taken, self._losses = [], []

        def with_losses() -> Iterator[BatchResult]:
            for result, loss in zip(taken, read(), strict=True):
                yield result._replace(loss=loss)

        return with_losses()

    def score(self, split: Split, start: int, stop: int) -> Tally:
        with self._replica.showing():
            return self._evaluator.score(self._scored[split], start, stop, self._must_rank)

    def _backward(self, batch: Batch, share: float) -> Tensor | float:
        tensors = as_tensors(batch, self._schema)
        x = tensors.x.pin_memory() if self._device.type == "cuda" else tensors.x
        self._generator.manual_seed(batch.key)  # so dropout is the same on any rank
        with torch.autocast(self._device.type, torch.bfloat16, self.precision == "bfloat16"):
            outputs, frames = self._forward(x, tensors.lengths, tensors.reset)
        loss = self._loss(outputs, frames, tensors)
        (loss if share == 1 else share * loss).backward()
        return scalar(loss)

    def restore_private_state(self, state: dict[str, HostArray]) -> None:
        tree = from_arrays(state)
        self._state.restore(tree["optimizers"])
        self._forward.state, self._batcher.last_served = tree["state"], tuple(tree["last_served"])

    def _tree(self) -> dict[str, Any]:
        own = {"state": self._forward.state, "last_served": self._batcher.last_served}
        return {"optimizers": self._state.tree(), **own}


def _new_optimizer(
    settings: OptimizerSettings, module: nn.Module, dtype: torch.dtype
) -> torch.optim.Optimizer:
    lr, decay = settings.lr, settings.weight_decay
    if settings.name == "muon":
        return Muon(module, lr, settings.momentum, decay, settings.betas, settings.epsilon, dtype)
    parameters = [each for each in module.parameters() if each.requires_grad]
    if settings.name == "sgd":
        nesterov = settings.nesterov and settings.momentum > 0
        return torch.optim.SGD(parameters, lr, settings.momentum, 0, decay, nesterov)
    kind = torch.optim.AdamW if settings.name == "adamw" else torch.optim.Adam
    fused = all(each.is_floating_point() for each in parameters)
    return kind(parameters, lr, settings.betas, settings.epsilon, decay, fused=fused)

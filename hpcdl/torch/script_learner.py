"""A worker's learner for a script. It does all but the steps, which the script's loop takes."""

import math
import zlib
from collections.abc import Iterator
from contextlib import ExitStack
from typing import Any

import numpy as np
import torch

from hpcdl.checkpoint.fingerprint import first_difference
from hpcdl.data.plans import SamplePlan
from hpcdl.engine.job import Job
from hpcdl.engine.protocol.messages import Lease, Split
from hpcdl.engine.protocol.worker import BatchResult, Tally
from hpcdl.errors import UserError, some
from hpcdl.torch.batches import Portion, as_tensors, in_portions
from hpcdl.torch.devices import generator_of
from hpcdl.torch.learner import ModuleLearner, check_same
from hpcdl.torch.loader import Loader, Order
from hpcdl.torch.script import Script
from hpcdl.torch.steps import StepLog
from hpcdl.training.feed import Feed


class ScriptLearner(ModuleLearner):
    precision = "script"

    def __init__(self, script: Script, job: Job, loader: Loader | None, cleanup: ExitStack) -> None:
        """`loader` reads a PyTorch dataset. One of hpcdl's needs none."""
        check_same(script.fingerprint(), job)
        super().__init__(script.tensors, script.optimizers, job, cleanup)
        self._script, self.job, self._loader, self._leases = script, job, loader, 0
        wanted, device = job.config.train.device, script.tensors.device
        if wanted not in ("auto", device.type):
            raise UserError(
                f'train.device is "{wanted}", but the script has put its model on the '
                f"{device.type} device. hpcdl.torch.device() gives each rank its own."
            )
        self._generators = {"cpu": torch.default_generator, device.type: generator_of(device)}
        self.log = StepLog(script.tensors, script.optimizers, cleanup)
        if loader:
            plan = job.plan()
            assert isinstance(plan, SamplePlan)
            loader.follow(Order(plan, script.accumulate, bool(job.config.batch.total)))
        else:
            self._feed = Feed(job, cleanup)

    def batches(self, lease: Lease, step: int) -> list[Portion]:
        """In a shared step the loop must run, so a worker with no samples repeats another's."""
        if step == lease.start:
            self._begin_lease(lease)
        if self._loader:
            return self._loader.portions(lease, step)
        # Each batch is cut up among the workers that it falls to.
        indices, parts = self._feed.indices(lease, step), lease.parts or 1
        place, number = divmod(lease.part, len(indices))
        sharers = len(range(number, parts, len(indices)))
        batch = self._feed.batcher.batch(lease.epoch, indices[number])
        self._feed.read_ahead(lease, step)
        tensors = as_tensors(batch, self.job.spec.schema)
        portions = in_portions(tensors, sharers * self._script.accumulate)
        return portions[place::sharers] or [portions[0]._replace(samples=0)]

    def cut_step_short(self) -> bool:
        return self.log.cut_step_short()

    def results(self) -> Iterator[BatchResult]:
        return self.log.results()

    def score(self, split: Split, start: int, stop: int) -> Tally:
        assert self._script.validate
        with self._replica.showing():
            metrics = _as_metrics(self._script.validate(self._script.model))
        if (wanted := self.job.config.validation.metric) not in (None, *metrics):
            raise UserError(f"validation.metric is {wanted!r}, but validate gave: {some(metrics)}.")
        return Tally(np.zeros(0), [], {name: (value, 1.0) for name, value in metrics.items()})

    def _begin_lease(self, lease: Lease) -> None:
        self._leases += 1
        if self._leases == 1 and len(self.job.workers) > 1:
            # Each rank has most likely set the same seed, and would draw the same noise.
            for generator in self._generators.values():
                self._cleanup.callback(generator.set_state, generator.get_state())
                generator.manual_seed(_seed_for(lease))
        self._check_frozen()

    def _check_frozen(self) -> None:
        tensors = self._tensors
        for name in (name for name in tensors.frozen_names if tensors[name].requires_grad):
            raise UserError(
                f"the model's {name} was frozen when the run began, and so is not exchanged. To "
                "unfreeze it later, freeze it inside the `with` block."
            )
        # The values are compared ever more rarely, as that reads them all.
        if tensors.frozen_names and self._leases > 1 and math.log2(self._leases).is_integer():
            now = tensors.fingerprint()
            if change := first_difference(now, {key: self.job.fingerprint[key] for key in now}):
                raise UserError(
                    f"{change} than when the run began, but frozen parameters are not exchanged. "
                    "If the loop changes it, freeze it only inside the `with` block."
                )

    def _more_state(self) -> dict[str, Any]:
        return {"random": {name: each.get_state() for name, each in self._generators.items()}}

    def _restore_more(self, tree: dict[str, Any]) -> None:
        for name in self._generators.keys() & tree["random"] if len(self.job.workers) == 1 else ():
            self._generators[name].set_state(tree["random"][name])


def _seed_for(lease: Lease) -> int:
    """From the script's seed and a worker's first lease, which no other worker has."""
    place = lease.epoch, lease.start, lease.part
    return zlib.crc32(f"{torch.initial_seed()} {place}".encode())


def _as_metrics(result: Any) -> dict[str, float]:
    try:
        if metrics := {str(name): float(value) for name, value in result.items()}:
            return metrics
    except (AttributeError, TypeError, ValueError, RuntimeError):
        pass
    raise UserError(
        f"validate must return numbers by name, as {{'accuracy': 0.9}}, but gave {result!r:.200}."
    )

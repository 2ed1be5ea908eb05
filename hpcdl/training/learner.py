"""What a worker works with: its back end, data, trainer and scorer."""

import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack

import numpy as np
from msgspec.structs import replace as changed

from hpcdl.backends import choose_precision
from hpcdl.backends.base import Array, Backend, HostArray
from hpcdl.data.batchers import BATCHERS
from hpcdl.easgd.messages import Examples, Lease, Split
from hpcdl.easgd.worker import Step
from hpcdl.nn.layers.base import Capacity
from hpcdl.nn.schedule import rate_factor
from hpcdl.training.evaluator import SCORERS
from hpcdl.training.job import Job
from hpcdl.training.trainer import Trainer


class JobLearner:
    """All memory is taken here, so that a job too large for its device fails at the start."""

    def __init__(self, job: Job, ops: Backend, trains: bool, cleanup: ExitStack) -> None:
        self.ops = ops
        config, pace = job.config, job.pace()
        # Scores are always computed in float32, so that they do not depend on the hardware.
        self.precision = choose_precision(config.train.precision if trains else "float32", ops)
        self._lr, self._schedule = pace.lr, changed(config.schedule, warmup=pace.warmup)
        design, schema = job.design, job.design.schema
        self._architecture = design.architecture()
        self.parameter_size = self._architecture.parameter_size
        self._scored = {s: cleanup.enter_context(p.open(schema)) for s, p in job.scored.items()}
        if self._scored:
            longest = max(int(part.lengths.max(initial=1)) for part in job.scored.values())
            self._scorer = SCORERS[schema.kind](design, ops, longest)
            self.state = self._scorer.network.state
        if trains:
            plan, dataset = job.plan(), cleanup.enter_context(job.train.open(schema))
            batcher = BATCHERS[config.batch.batcher]
            self._batcher = batcher(
                dataset, plan, design.input_scaling, config.augment, gathers=False
            )
            cleanup.callback(self._batcher.close)
            steps = min(pace.longest_tau, plan.longest_span)
            capacity = Capacity(plan.lanes, plan.steps)
            self._trainer = Trainer(design, config.optimizer, ops, capacity, steps, self.precision)
            self.state = self._trainer.network.state

    def train(self, lease: Lease, between_steps: Callable[[], bool]) -> Iterable[Step]:
        sizes, rates, waits = [], [], []
        for done, index in enumerate(range(lease.start, lease.stop)):
            if between_steps() or not done:
                self._trainer.network.round_parameters()
            # Taken in mid-batch, so that neither the first rate nor the last is 0.
            progress = lease.progress + (done + 0.5) * lease.progress_per_batch
            rates.append(self._lr * rate_factor(self._schedule, progress))
            asked = time.perf_counter()
            batch = self._batcher.batch(lease.epoch, index)
            waits.append(time.perf_counter() - asked)
            sizes.append(batch.samples)
            self._trainer.step(batch, rates[-1])
        results = self._trainer.flush()
        if lease.upcoming:
            self._batcher.prefetch(*lease.upcoming)

        def steps() -> Iterator[Step]:
            losses, seconds = results()
            yield from map(Step, sizes, losses, rates, waits, [seconds / len(sizes)] * len(sizes))

        return steps()

    def private_state(self) -> dict[str, HostArray]:
        """What a worker has beyond the centre. One process needs it to resume bit for bit."""
        counters = np.array([self._trainer.optimizer.steps, *self._batcher.last_served])
        arrays = {k: self.ops.mirror(v).read().copy() for k, v in self._private_arrays().items()}
        return {"counters": counters, **arrays}

    def restore_private_state(self, state: dict[str, HostArray]) -> None:
        self._trainer.optimizer.steps, epoch, batch = state["counters"].tolist()
        self._batcher.last_served = epoch, batch
        for name, array in self._private_arrays().items():
            self.ops.mirror(array).write(state[name])

    def _private_arrays(self) -> dict[str, Array]:
        arrays = {f"carried/{i}": each for i, each in enumerate(self._trainer.network.carried)}
        for index, moment in enumerate(self._trainer.optimizer.moments):
            names = (name for name, each in self._architecture.tensors.items() if each.trainable)
            arrays |= {f"moment{index}/{n}": self._architecture.view(moment, n) for n in names}
        return arrays

    def load_snapshot(self, state: Array) -> None:
        self.ops.copy(self._scorer.network.state, state)

    def score(self, split: Split, start: int, stop: int) -> tuple[HostArray, Examples]:
        return self._scorer.score(self._scored[split], start, stop)

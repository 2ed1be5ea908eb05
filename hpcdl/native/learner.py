"""What a worker trains and scores, when the model is of hpcdl's own layers."""

from collections.abc import Iterator
from contextlib import ExitStack

import numpy as np

from hpcdl.checkpoint.model import NamedArrays
from hpcdl.easgd.gradients import GradientMember
from hpcdl.engine.job import Job
from hpcdl.engine.program import Hardware, LocalRank
from hpcdl.engine.protocol.messages import Split
from hpcdl.engine.protocol.pacing import MOST_STRETCH
from hpcdl.engine.protocol.worker import BatchResult, Step, Tally
from hpcdl.native.averaging import NativeAverager
from hpcdl.native.backends import choose_precision, open_backend
from hpcdl.native.backends.base import Array, HostArray
from hpcdl.native.inference import NativeInference
from hpcdl.native.layers.base import Capacity
from hpcdl.native.replica import ArrayReplica
from hpcdl.native.trainer import Trainer
from hpcdl.training.evaluator import Evaluator
from hpcdl.training.feed import ConfigLearner, Feed, shares


class NativeLearner(ConfigLearner):
    """All memory is taken here, so that a job too large for its device fails at the start."""

    def __init__(self, job: Job, local: LocalRank, cleanup: ExitStack) -> None:
        super().__init__(job)
        config, spec, self._layout = job.config, job.spec, job.layout
        self.ops = ops = open_backend(config.train.device, local.number)
        cleanup.callback(ops.close)
        self._trains_in_tf32 = config.train.tf32
        self.hardware = Hardware(ops.device, ops.description, ops.hardware_id, local.threads)
        self.notices = ops.notices
        self._averager: NativeAverager | None = None
        self._taken: list[BatchResult] = []  # whose losses are yet to come
        # Scores are always computed in float32, so that they do not depend on the hardware.
        precision = choose_precision(config.train.precision if local.trains else "float32", ops)
        self.precision: str = precision
        self._scored, self._must_rank = job.open_scored(cleanup), job.must_rank
        if self._scored:
            longest = max(int(part.lengths.max(initial=1)) for part in job.scored.values())
            self._inference = NativeInference(spec, ops, longest)
            self._evaluator = Evaluator(spec, self._inference)
            self.state = self._inference.network.state
        if local.trains:
            plan, self._feed = job.plan(), Feed(job, cleanup, gathers=False)
            self._batcher, count = self._feed.batcher, config.batch.per_step
            in_run = 2 * config.train.epochs * plan.spans(0)[-1].stop  # epochs may differ a little
            in_run = MOST_STRETCH * (config.train.steps or 0) * count or in_run
            batches = min(MOST_STRETCH * job.scaled_settings().longest_tau * count, in_run)
            arguments = spec, config.optimizer, ops, Capacity(plan.lanes, plan.steps), batches
            self._trainer = Trainer(
                *arguments, precision, config.loss, config.train.freeze, count > 1
            )
            self.state = self._trainer.network.state
            if config.batch.total:
                self._averager = NativeAverager(self._trainer.network, None)

    def replica(self, outbox: HostArray) -> ArrayReplica:
        self._replica = ArrayReplica(self.ops, self.state, self._layout.parameter_size)
        return self._replica

    def averager(self, member: GradientMember) -> NativeAverager:
        self._averager = NativeAverager(self._trainer.network, member)
        return self._averager

    def train(self, step: Step) -> None:
        trainer, rate = self._trainer, self._rate(step)
        self.ops.allows_tf32 = self._trains_in_tf32
        with np.errstate(all="ignore"):  # NaN is reported once, with its step
            if step.has_new_weights:
                trainer.network.round_parameters()
            if trainer.accumulates or self._averager:
                trainer.step_over(step.batches, shares(step.batches), rate, self._averager)
            else:
                trainer.step(step.batches[0], rate)
        self._taken += [BatchResult(each.samples, None, rate) for each in step.batches]

    def results(self) -> Iterator[BatchResult]:
        taken, self._taken, read = self._taken, [], self._trainer.flush()

        def with_losses() -> Iterator[BatchResult]:
            losses, seconds = read()
            for result, loss in zip(taken, losses, strict=False):  # a failed step may add a loss
                yield result._replace(loss=loss, gpu_seconds=seconds / len(taken))

        return with_losses()

    def private_state(self) -> NamedArrays:
        yield "counters", np.array([self._trainer.optimizer.steps, *self._batcher.last_served])
        yield from ((k, self.ops.mirror(v).read()) for k, v in self._private_arrays().items())

    def restore_private_state(self, state: dict[str, HostArray]) -> None:
        self._trainer.optimizer.steps, epoch, batch = state["counters"].tolist()
        self._batcher.last_served = epoch, batch
        for name, array in self._private_arrays().items():
            self.ops.mirror(array).write(state[name])

    def _private_arrays(self) -> dict[str, Array]:
        arrays = {f"carried/{i}": each for i, each in enumerate(self._trainer.network.carried)}
        names = self._layout.parameters
        for index, moment in enumerate(self._trainer.optimizer.moments):
            arrays |= {f"moment{index}/{name}": self._layout.view(moment, name) for name in names}
        return arrays

    def load_snapshot(self, state: HostArray) -> None:
        self.ops.copy(self._inference.network.state, self._replica.on_device(state))

    def score(self, split: Split, start: int, stop: int) -> Tally:
        self.ops.allows_tf32 = False
        return self._evaluator.score(self._scored[split], start, stop, self._must_rank)

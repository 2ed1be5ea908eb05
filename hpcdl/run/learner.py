"""What a worker works with: its back end, data, trainer and scorer."""

from contextlib import ExitStack

from hpcdl.backends.base import Array, Backend, HostArray
from hpcdl.data.batcher import SampleBatcher
from hpcdl.easgd.messages import Lease, Split
from hpcdl.easgd.worker import Step
from hpcdl.nn.schedule import rate_factor
from hpcdl.run.job import Job
from hpcdl.run.scorer import Scorer
from hpcdl.run.trainer import Trainer


class JobLearner:
    """All memory is taken here, so that a job too large for its device fails at the start."""

    def __init__(self, job: Job, ops: Backend, trains: bool, cleanup: ExitStack) -> None:
        self.ops, self._config = ops, job.config
        self.parameter_size = job.design.architecture().parameter_size
        schema = job.design.schema
        self._scored = {s: cleanup.enter_context(p.open(schema)) for s, p in job.scored.items()}
        if self._scored:
            self._scorer = Scorer(job.design, ops)
            self.state = self._scorer.network.state
        if trains:
            plan = job.plan()
            self._batcher = SampleBatcher(cleanup.enter_context(job.train.open(schema)), plan)
            cleanup.callback(self._batcher.close)
            steps = min(job.config.easgd.tau, plan.batches)
            self._trainer = Trainer(job.design, job.config.optimizer, ops, plan.batch_size, steps)
            self.state = self._trainer.network.state

    def train(self, lease: Lease) -> list[Step]:
        rates = []
        for index, batch in enumerate(range(lease.start, lease.stop)):
            # Taken in mid-batch, so that neither the first rate nor the last is 0.
            progress = lease.progress + (index + 0.5) * lease.progress_per_batch
            rates.append(self._config.optimizer.lr * rate_factor(self._config.schedule, progress))
            self._trainer.step(self._batcher.batch(lease.epoch, batch), rates[-1])
        if lease.upcoming:
            self._batcher.prefetch(*lease.upcoming)
        results = zip(self._trainer.take_losses(), rates, strict=True)
        return [Step(len(losses), float(losses.mean()), rate) for losses, rate in results]

    def load_snapshot(self, state: Array) -> None:
        self.ops.copy(self._scorer.network.state, state)

    def score(self, split: Split, start: int, stop: int) -> HostArray:
        return self._scorer.tally(self._scored[split], start, stop)

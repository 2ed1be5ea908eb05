"""Training with hpcdl's own layers, from a lease down to one step.

`NativeLearner.train` takes a lease's batches. `Trainer.step` queues each one, and `Trainer._steps`
is what the device then does: forward, loss, backward and update.
"""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from itertools import accumulate, cycle

import numpy as np

from hpcdl.checkpoint.model import ModelSpec, NamedArrays
from hpcdl.config import LossSettings, OptimizerSettings, Precision
from hpcdl.data.batchers import Batch, Picks
from hpcdl.data.scaling import Scaling
from hpcdl.easgd.replica import ArrayReplica
from hpcdl.engine.feed import Feed
from hpcdl.engine.job import Hardware, Job, Seat
from hpcdl.engine.protocol.messages import Lease, Split
from hpcdl.engine.protocol.worker import Step, Tally
from hpcdl.native.backends import choose_precision, open_backend
from hpcdl.native.backends.base import Array, Backend, HostArray, Pick, StepScalars
from hpcdl.native.inference import NativeInference
from hpcdl.native.layers.base import Capacity
from hpcdl.native.network import Network
from hpcdl.native.optimizer import Optimizer
from hpcdl.native.stored import architecture_of
from hpcdl.training.evaluator import Evaluator

ALIGNMENT = 64  # bytes
UPLOADS_IN_FLIGHT = 4  # how far the host may run ahead of a GPU


class NativeLearner:
    """All memory is taken here, so that a job too large for its device fails at the start."""

    def __init__(self, job: Job, seat: Seat, cleanup: ExitStack) -> None:
        config, spec, self._layout = job.config, job.spec, job.layout
        self.ops = ops = open_backend(config.train.device, seat.number)
        cleanup.callback(ops.close)
        self._trains_in_tf32 = config.train.tf32
        self.hardware = Hardware(ops.device, ops.description, ops.hardware_id, seat.threads)
        self.notices = ops.notices
        # Scores are always computed in float32, so that they do not depend on the hardware.
        precision = choose_precision(config.train.precision if seat.trains else "float32", ops)
        self.precision: str = precision
        self._scored, self._must_rank = job.open_scored(cleanup), job.must_rank
        if self._scored:
            longest = max(int(part.lengths.max(initial=1)) for part in job.scored.values())
            self._inference = NativeInference(spec, ops, longest)
            self._evaluator = Evaluator(spec, self._inference)
            self.state = self._inference.network.state
        if seat.trains:
            plan, self._feed = job.plan(), Feed(job, cleanup, gathers=False)
            self._batcher, count = self._feed.batcher, config.batch.accumulate
            batches = min(job.scaled_settings().longest_tau * count, plan.longest_span)
            arguments = spec, config.optimizer, ops, Capacity(plan.lanes, plan.steps), batches
            self._trainer = Trainer(
                *arguments, precision, config.loss, config.train.freeze, count > 1
            )
            self.state = self._trainer.network.state

    def replica(self, outbox: HostArray) -> ArrayReplica:
        self._replica = ArrayReplica(self.ops, self.state, self._layout.parameter_size)
        return self._replica

    def train(self, lease: Lease, between_steps: Callable[[], bool]) -> Iterable[Step]:
        self.ops.allows_tf32 = self._trains_in_tf32
        records: list[Step] = []
        for work in self._feed.work(lease):
            if between_steps() or not records:
                self._trainer.network.round_parameters()
            if self._trainer.accumulates:
                self._trainer.step_over(work.batches, work.shares(), work.rate)
            else:
                self._trainer.step(work.batches[0], work.rate)
            records += work.records()
        results = self._trainer.flush()
        self._feed.read_ahead(lease)

        def steps() -> Iterator[Step]:
            losses, seconds = results()
            for record, loss in zip(records, losses, strict=True):
                yield record._replace(loss=loss, gpu_seconds=seconds / len(records))

        return steps()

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


class Trainer:
    """Queues steps, a few to a launch, without waiting for them.

    Their losses stay on the device until they are asked for, at least every `most_steps`.
    """

    def __init__(
        self,
        spec: ModelSpec,
        settings: OptimizerSettings,
        ops: Backend,
        capacity: Capacity,
        most_steps: int,
        precision: Precision = "float32",
        loss: LossSettings | None = None,
        freeze: Sequence[int | str] = (),
        accumulates: bool = False,
    ) -> None:
        self._ops, self._settings, self._task = ops, settings, spec.task()
        self._task.configure(loss or LossSettings())
        architecture, self.accumulates = architecture_of(spec), accumulates
        batches = 1 if accumulates else min(ops.steps_per_replay, most_steps)
        frozen = architecture.frozen_layers(freeze)
        self.network = network = Network(architecture, ops, capacity, precision, batches, frozen)
        arrays = network.parameters, network.gradients, network.rounded
        matrices, fixed = architecture.hidden_matrices(), architecture.parameters_of(frozen)
        self.optimizer = Optimizer(settings, ops, *arrays, matrices, fixed)
        self._total = ops.zeros(network.parameters.shape) if accumulates else None
        targets = self._task.new_targets(ops, network.output_capacity)
        scaling_size = max(spec.input_scaling.mean.size, *spec.schema.shape[-1:], 1)
        self._queue = InputQueue(network, scaling_size, [self.optimizer.scalars, *targets])
        self._in_order = Picks.of(np.empty(0), np.arange(capacity.rows), [Scaling.identity()])
        self._most_losses = len(targets[-1])
        self._losses = ops.zeros((batches, self._most_losses))
        self._history = ops.zeros((most_steps, self._most_losses))
        # One may still be unread while the next steps are taken.
        self._history_mirrors = cycle([ops.mirror(self._history) for _ in range(2)])
        self._loss_counts: list[int] = []
        self._replays: dict[tuple[int, int], Callable[[], None]] = {}
        # On a CPU only the full batch is worth a replay. And a user's layer may compute on the
        # arrays itself, which a replay would leave out.
        if ops.device == "cpu" and architecture.is_built_in:
            self._add_replay(network.capacity.rows, 1)

    def step(self, batch: Batch, rate: float) -> None:
        self._add(batch, self.optimizer.next_scalars(rate))

    def step_over(self, batches: Sequence[Batch], shares: Sequence[float], rate: float) -> None:
        """In place of `step`, if it `accumulates`. Each batch has a loss of its own."""
        ops, gradients, scalars = (
            self._ops,
            self.network.gradients,
            self.optimizer.next_scalars(rate),
        )
        for batch, share in zip(batches, shares, strict=True):
            self._add(batch, scalars)
            ops.add(self._total, gradients, share)
        ops.copy(gradients, self._total)
        ops.add(self._total, gradients, -1)
        self.optimizer.step(self._queue.slots[0][1])

    def _add(self, batch: Batch, step: StepScalars) -> None:
        picks, rows = batch.x, self.network.padded_rows(len(batch.x))
        if not isinstance(picks, Picks):
            pool = np.ascontiguousarray(picks, np.float32).view()  # a view counts as a new pool
            picks = replace(self._in_order, pool=pool, table=self._in_order.table[: len(pool)])
        if not self._queue.admits(picks, rows):
            self._launch()
        scalars, *targets = self._queue.add(batch, picks, rows)
        scalars[:] = step
        self._task.encode(batch, targets)
        if self._queue.count == self._queue.batches:
            self._launch()

    def flush(self) -> Callable[[], tuple[list[float], float]]:
        """Queues all steps so far. The function waits, and gives their losses and a GPU's time."""
        if self._queue.count:
            self._launch()
        mirror, counts, self._loss_counts = next(self._history_mirrors), self._loss_counts, []
        seconds = self._ops.replay_seconds()
        mirror.download()

        def results() -> tuple[list[float], float]:
            mirror.wait()
            steps = zip(mirror.host, counts, strict=False)
            return [float(losses[:count].sum()) for losses, count in steps], seconds()

        return results

    def take_losses(self) -> list[float]:
        """Waits for the steps since the last call, and gives each one's loss."""
        return self.flush()()[0]

    def _launch(self) -> None:
        rows, count, done = self._queue.rows, self._queue.count, len(self._loss_counts)
        if (rows, count) not in self._replays and self._ops.device == "cuda":
            self._add_replay(rows, count)
        self._queue.send()
        self._replays.get((rows, count), partial(self._steps, rows, count))()
        self._ops.copy(self._history[done : done + count], self._losses[:count])
        self._loss_counts += [min(rows, self._most_losses)] * count

    def _add_replay(self, rows: int, count: int) -> None:
        self._replays[rows, count] = self._ops.replayable(partial(self._steps, rows, count))

    def _steps(self, rows: int, count: int) -> None:
        network = self.network
        # The deltas are of the batch's mean loss, and the limit is on one sample's.
        limit = self._settings.clip_delta / min(rows, self._most_losses)
        for index, (control, scalars, *targets) in enumerate(self._queue.slots[:count]):
            batch = network.input_pass(rows, True, limit, control)
            result = network.forward(batch, index)
            outputs, delta = network.outputs[: result.rows], network.output_delta[: result.rows]
            losses = self._losses[index : index + 1].reshape(-1)
            self._task.loss(self._ops, outputs, result, targets, losses, delta)
            network.backward(batch, index)
            if not self.accumulates:
                self.optimizer.step(scalars)


class InputQueue:
    """For a few batches of one pool and size, whose inputs the device makes.

    All that they need goes up in one copy: their picks and, for each, the network's control and
    an array like each of `extras`. `slots` has those on the device.
    """

    def __init__(self, network: Network, scaling_size: int, extras: Sequence[Array]) -> None:
        self._network, self._ops = network, network.ops
        self.batches = len(network.inputs) // network.capacity.rows
        self._scalings = network.capacity.lanes if network.is_sequences else 1  # in a batch
        self._layout = [
            ((len(network.inputs), len(Pick)), np.dtype(np.int32)),
            *[((self.batches * self._scalings * scaling_size,), np.dtype(np.float32))] * 2,
            *[(each.shape, each.dtype) for each in (network.control, *extras)] * self.batches,
        ]
        self._sizes = [math.prod(shape) * dtype.itemsize for shape, dtype in self._layout]
        self._starts = [0, *accumulate(size + -size % ALIGNMENT for size in self._sizes)]
        buffer = self._ops.zeros((self._starts[-1],), np.uint8)
        self._on_device, self.slots = self._views(buffer)
        mirrors = (self._ops.mirror(buffer) for _ in range(UPLOADS_IN_FLIGHT))
        self._stagings = cycle([(each, *self._views(each.host)) for each in mirrors])
        self._stored: HostArray | None = None
        self.count = self.rows = 0  # of the batches that wait for `send`

    def _views(self, buffer: Array) -> tuple[list[Array], list[list[Array]]]:
        views = [
            buffer[start : start + size].view(dtype).reshape(*shape)
            for start, size, (shape, dtype) in zip(
                self._starts, self._sizes, self._layout, strict=False
            )
        ]
        width = (len(views) - 3) // self.batches
        return views[:3], [views[first : first + width] for first in range(3, len(views), width)]

    def admits(self, picks: Picks, rows: int) -> bool:
        return not self.count or (rows == self.rows and picks.pool is self._stored)

    def add(self, batch: Batch, picks: Picks, rows: int) -> list[HostArray]:
        """Returns the batch's `extras`, for the caller to fill."""
        if not self.count:
            self._mirror, self._on_host, self._host_slots = next(self._stagings)
            self._mirror.wait()
        if picks.pool is not self._stored:
            self._stored, self._pool = picks.pool, self._ops.load_pool(picks.pool)
        self.rows, self._period, self._clip = rows, picks.mean.shape[1], picks.clip
        table, mean, deviation = self._shaped(self._on_host)
        own, first = table[self.count * rows :][:rows], self.count * self._scalings
        own[: len(picks)], own[len(picks) :] = picks.table, (-1, *[0] * (len(Pick) - 1))
        own[:, Pick.SCALING] += first
        mean[first : first + len(picks.mean)] = picks.mean
        deviation[first : first + len(picks.mean)] = picks.deviation
        control, *extras = self._host_slots[self.count]
        batch.write_control(control)
        self.count += 1
        return extras

    def send(self) -> None:
        """Queues the copy, and the op that fills the network's inputs."""
        self._mirror.upload()
        (table, mean, deviation), rows = self._shaped(self._on_device), self.count * self.rows
        inputs = self._network.inputs[:rows]
        self._ops.gather(self._pool, table[:rows], mean, deviation, self._clip, inputs)
        self.count = 0

    def _shaped(self, arrays: list[Array]) -> list[Array]:
        table, *scaling = arrays
        shape = self.batches * self._scalings, self._period
        return [table, *(each[: math.prod(shape)].reshape(*shape) for each in scaling)]

"""One training step of hpcdl's own layers.

`Trainer.step` queues a batch, and `Trainer._steps` is what the device then does: forward, loss,
backward and update.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from itertools import accumulate, cycle

import numpy as np

from hpcdl.checkpoint.model import ModelSpec
from hpcdl.config import LossSettings, OptimizerSettings, Precision
from hpcdl.data.batchers import Batch, Picks
from hpcdl.data.scaling import Scaling
from hpcdl.native.averaging import NativeAverager
from hpcdl.native.backends.base import Array, Backend, HostArray, Pick, StepScalars
from hpcdl.native.layers.base import Capacity
from hpcdl.native.network import Network
from hpcdl.native.optimizer import Optimizer
from hpcdl.native.stored import architecture_of

ALIGNMENT = 64  # bytes
UPLOADS_IN_FLIGHT = 4  # how far the host may run ahead of a GPU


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
        self._scalars = ops.mirror(self.optimizer.scalars)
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
        self._replays: dict[tuple[int, int, bool], Callable[[], None]] = {}
        self._replays_on_cpu = architecture.is_built_in
        if ops.device == "cpu":  # now, so that its working memory is taken at the start
            self._replay(network.capacity.rows, 1, not accumulates)

    def step(self, batch: Batch, rate: float) -> None:
        self._add(batch, self.optimizer.next_scalars(rate))
        if self._queue.count == self._queue.batches:
            self._launch()

    def step_over(
        self,
        batches: Sequence[Batch],
        shares: Sequence[float],
        rate: float,
        averager: NativeAverager | None = None,
    ) -> None:
        """Like `step`, but with the update apart from the backward passes, and the average between.

        There may be several batches if it `accumulates`, each with a loss of its own. With an
        `averager` there may be none.
        """
        ops, gradients = self._ops, self.network.gradients
        scalars = self.optimizer.next_scalars(rate)
        if averager:
            averager.begin_step()
        for batch, share in zip(batches, shares, strict=True):
            self._add(batch, scalars)
            self._launch(updates=False)
            if len(batches) > 1:
                ops.add(self._total, gradients, share)
            if averager:
                averager.end_batch(share)
        if len(batches) > 1:
            ops.copy(gradients, self._total)
            ops.add(self._total, gradients, -1)
        if averager:
            averager.average()
        if not batches:  # the scalars go to the device with a batch
            self._scalars.write(np.array(scalars))
        self.optimizer.step(self._queue.slots[0][1] if batches else None)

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

    def _launch(self, updates: bool = True) -> None:
        rows, count, done = self._queue.rows, self._queue.count, len(self._loss_counts)
        steps = self._replay(rows, count, updates)
        self._queue.send()
        steps()
        self._ops.copy(self._history[done : done + count], self._losses[:count])
        self._loss_counts += [min(rows, self._most_losses)] * count

    def _replay(self, rows: int, count: int, updates: bool) -> Callable[[], None]:
        """`_steps`, as a replay where that is safe and pays.

        On a CPU only the full batch is worth one. And a user's layer may compute on the arrays
        itself, which a replay would leave out.
        """
        steps, key = partial(self._steps, rows, count, updates), (rows, count, updates)
        pays_on_cpu = self._replays_on_cpu and rows == self.network.capacity.rows
        if key not in self._replays and (self._ops.device == "cuda" or pays_on_cpu):
            self._replays[key] = self._ops.replayable(steps)
        return self._replays.get(key, steps)

    def _steps(self, rows: int, count: int, updates: bool) -> None:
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
            if updates:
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

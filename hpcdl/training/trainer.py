"""The training step."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from itertools import cycle

import numpy as np

from hpcdl.backends.base import Backend
from hpcdl.checkpoint.model import Design
from hpcdl.config import OptimizerSettings, Precision
from hpcdl.data.batchers import Batch
from hpcdl.data.picks import Picks
from hpcdl.data.scaling import Scaling
from hpcdl.nn.layers.base import Capacity
from hpcdl.nn.network import Network
from hpcdl.nn.optimizer import Optimizer
from hpcdl.training.inlet import GatheringInlet, network_rows


class Trainer:
    """Queues steps, a few to a launch, without waiting for them.

    Their losses stay on the device until they are asked for, at least every `most_steps`.
    """

    def __init__(
        self,
        design: Design,
        settings: OptimizerSettings,
        ops: Backend,
        capacity: Capacity,
        most_steps: int,
        precision: Precision = "float32",
    ) -> None:
        self._ops, self._settings, self._task = ops, settings, design.task()
        architecture, batches = design.architecture(), min(ops.steps_per_replay, most_steps)
        self.network = network = Network(architecture, ops, capacity, precision, batches)
        arrays = network.parameters, network.gradients, network.rounded
        self.optimizer = Optimizer(settings, ops, *arrays)
        targets = self._task.new_targets(ops, network.output_capacity)
        scaling_size = max(design.input_scaling.mean.size, *design.schema.shape[-1:], 1)
        self._inlet = GatheringInlet(network, scaling_size, [self.optimizer.scalars, *targets])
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
        picks, rows = batch.x, network_rows(self.network, batch)
        if not isinstance(picks, Picks):
            pool = np.ascontiguousarray(picks, np.float32).view()  # a view counts as a new pool
            picks = replace(self._in_order, pool=pool, table=self._in_order.table[: len(pool)])
        if not self._inlet.admits(picks, rows):
            self._launch()
        scalars, *targets = self._inlet.add(batch, picks, rows)
        scalars[:] = self.optimizer.next_scalars(rate)
        self._task.encode(batch, targets)
        if self._inlet.count == self._inlet.batches:
            self._launch()

    def flush(self) -> Callable[[], tuple[list[float], float]]:
        """Queues all steps so far. The function waits, and gives their losses and a GPU's time."""
        if self._inlet.count:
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
        rows, count, done = self._inlet.rows, self._inlet.count, len(self._loss_counts)
        if (rows, count) not in self._replays and self._ops.device == "cuda":
            self._add_replay(rows, count)
        self._inlet.send()
        self._replays.get((rows, count), partial(self._steps, rows, count))()
        self._ops.copy(self._history[done : done + count], self._losses[:count])
        self._loss_counts += [min(rows, self._most_losses)] * count

    def _add_replay(self, rows: int, count: int) -> None:
        self._replays[rows, count] = self._ops.replayable(partial(self._steps, rows, count))

    def _steps(self, rows: int, count: int) -> None:
        network = self.network
        # The deltas are of the batch's mean loss, and the limit is on one sample's.
        limit = self._settings.clip_delta / min(rows, self._most_losses)
        for index, (control, scalars, *targets) in enumerate(self._inlet.slots[:count]):
            batch = network.input_pass(rows, True, limit, control)
            result = network.forward(batch, index)
            outputs, delta = network.outputs[: result.rows], network.output_delta[: result.rows]
            losses = self._losses[index : index + 1].reshape(-1)
            self._task.loss(self._ops, outputs, result, targets, losses, delta)
            network.backward(batch, index)
            self.optimizer.step(scalars)

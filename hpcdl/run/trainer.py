"""The training step."""

from functools import partial
from itertools import cycle
from typing import NamedTuple

from hpcdl.backends.base import Backend, HostArray, Mirror
from hpcdl.config import OptimizerSettings
from hpcdl.data.batcher import Batch
from hpcdl.nn.network import Network
from hpcdl.nn.optimizer import Optimizer
from hpcdl.run.model import Design

STEPS_IN_FLIGHT = 4  # how far the host may run ahead of a GPU


class _Staging(NamedTuple):
    inputs: Mirror
    targets: Mirror
    scalars: Mirror


class Trainer:
    """Queues steps without waiting for them. Their losses stay on the device until asked for."""

    def __init__(
        self, design: Design, settings: OptimizerSettings, ops: Backend, rows: int, most_steps: int
    ) -> None:
        self._ops, self._settings = ops, settings
        self._scaling, self._task = design.input_scaling, design.task()
        self.network = network = Network(design.architecture(), ops, rows)
        self._optimizer = Optimizer(settings, ops, network.parameters, network.gradients)
        self._targets = self._task.new_targets(ops, rows)
        self._losses = ops.zeros((rows,))
        self._history = ops.zeros((most_steps, rows))
        self._history_mirror = ops.mirror(self._history)
        self._step_rows: list[int] = []
        staged = network.inputs, self._targets, self._optimizer.scalars
        self._stagings = cycle([_Staging(*map(ops.mirror, staged)) for _ in range(STEPS_IN_FLIGHT)])
        self._replays = {rows: ops.replayable(partial(self._step_ops, rows))}

    def step(self, batch: Batch, rate: float) -> None:
        rows, staging = len(batch.x), next(self._stagings)
        staging.scalars.wait()  # it was uploaded last, so the other two are free as well
        self._scaling.apply(batch.x, staging.inputs.host[:rows])
        self._task.encode(batch.y, staging.targets.host[:rows])
        staging.scalars.host[:] = self._optimizer.next_scalars(rate)
        for mirror in staging:
            mirror.upload()
        if rows not in self._replays:
            self._replays[rows] = self._ops.replayable(partial(self._step_ops, rows))
        self._replays[rows]()
        done = len(self._step_rows)
        self._ops.copy(self._history[done : done + 1], self._losses)
        self._step_rows.append(rows)

    def take_losses(self) -> list[HostArray]:
        """Waits for the steps since the last call, and gives each one's loss for each sample."""
        history, step_rows, self._step_rows = self._history_mirror.read(), self._step_rows, []
        return [losses[:rows] for losses, rows in zip(history, step_rows, strict=False)]

    def _step_ops(self, rows: int) -> None:
        network = self.network
        outputs = network.forward(rows, training=True)
        delta = network.output_delta[:rows]
        self._task.loss(self._ops, outputs, self._targets[:rows], self._losses[:rows], delta)
        # The deltas are of the batch's mean loss, and the limit is on one sample's.
        network.backward(rows, delta_limit=self._settings.clip_delta / rows)
        self._optimizer.step()

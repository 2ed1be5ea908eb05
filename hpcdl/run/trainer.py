"""The training step."""

from collections.abc import Callable
from functools import partial
from itertools import cycle
from typing import NamedTuple

from hpcdl.backends.base import Backend, Mirror
from hpcdl.config import OptimizerSettings
from hpcdl.data.batchers import Batch
from hpcdl.nn.layers.base import Capacity
from hpcdl.nn.network import Network
from hpcdl.nn.optimizer import Optimizer
from hpcdl.run.inlet import Inlet
from hpcdl.run.model import Design

STEPS_IN_FLIGHT = 4  # how far the host may run ahead of a GPU


class _Staging(NamedTuple):
    targets: list[Mirror]
    scalars: Mirror
    inlet: Inlet


class Trainer:
    """Queues steps without waiting for them. Their losses stay on the device until asked for."""

    def __init__(
        self,
        design: Design,
        settings: OptimizerSettings,
        ops: Backend,
        capacity: Capacity,
        most_steps: int,
    ) -> None:
        self._ops, self._settings, self._task = ops, settings, design.task()
        self.network = network = Network(design.architecture(), ops, capacity)
        self.optimizer = Optimizer(settings, ops, network.parameters, network.gradients)
        self._targets = self._task.new_targets(ops, network.output_capacity)
        self._losses = ops.zeros(self._targets[-1].shape)
        self._history = ops.zeros((most_steps, len(self._losses)))
        self._history_mirror = ops.mirror(self._history)
        self._loss_counts: list[int] = []
        self._stagings = cycle([self._new_staging() for _ in range(STEPS_IN_FLIGHT)])
        self._replays: dict[int, Callable[[], None]] = {}
        # On a CPU only the full batch is worth a replay. And a user's layer may compute on the
        # arrays itself, which a replay would leave out.
        if ops.device == "cpu" and design.architecture().is_built_in:
            self._add_replay(network.capacity.rows)

    def _add_replay(self, rows: int) -> None:
        self._replays[rows] = self._ops.replayable(partial(self._step_ops, rows))

    def _new_staging(self) -> _Staging:
        targets = [self._ops.mirror(each) for each in self._targets]
        return _Staging(targets, self._ops.mirror(self.optimizer.scalars), Inlet(self.network))

    def step(self, batch: Batch, rate: float) -> None:
        staging = next(self._stagings)
        rows = staging.inlet.send(batch)
        staging.scalars.wait()  # it is uploaded last, so the targets' memory is free as well
        self._task.encode(batch, [mirror.host for mirror in staging.targets])
        staging.scalars.host[:] = self.optimizer.next_scalars(rate)
        for mirror in *staging.targets, staging.scalars:
            mirror.upload()
        if rows not in self._replays and self._ops.device == "cuda":
            self._add_replay(rows)
        self._replays.get(rows, partial(self._step_ops, rows))()
        done = len(self._loss_counts)
        self._ops.copy(self._history[done : done + 1], self._losses)
        self._loss_counts.append(min(rows, len(self._losses)))

    def take_losses(self) -> list[float]:
        """Waits for the steps since the last call, and gives each one's loss."""
        history, counts, self._loss_counts = self._history_mirror.read(), self._loss_counts, []
        return [float(losses[:count].sum()) for losses, count in zip(history, counts, strict=False)]

    def _step_ops(self, rows: int) -> None:
        network = self.network
        # The deltas are of the batch's mean loss, and the limit is on one sample's.
        limit = self._settings.clip_delta / min(rows, len(self._losses))
        batch = network.input_pass(rows, training=True, delta_limit=limit)
        result = network.forward(batch)
        outputs, delta = network.outputs[: result.rows], network.output_delta[: result.rows]
        self._task.loss(self._ops, outputs, result, self._targets, self._losses, delta)
        network.backward(batch)
        self.optimizer.step()

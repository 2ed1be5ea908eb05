"""Takes batches from the host into a network."""

import math
from collections.abc import Sequence
from itertools import accumulate, cycle

import numpy as np

from hpcdl.backends.base import Array, HostArray, Pick
from hpcdl.data.batchers import Batch
from hpcdl.data.picks import Picks
from hpcdl.nn.network import Network

ALIGNMENT = 64  # bytes
UPLOADS_IN_FLIGHT = 4  # how far the host may run ahead of a GPU


def network_rows(network: Network, batch: Batch) -> int:
    """How many rows the network takes for a batch. Those beyond the batch's own are padding."""
    if batch.lengths is None:
        return len(batch.x)
    lanes, most_steps, _ = network.capacity
    steps = network.ops.padded_steps(max(len(batch.x) // lanes, network.least_steps))
    return lanes * min(steps, most_steps)


def _write_control(control: HostArray, batch: Batch) -> None:
    control[0] = batch.key
    if batch.lengths is not None:
        lanes = len(control) // 2
        control[1 : 1 + lanes] = batch.lengths
        control[1 + lanes :] = True if batch.reset is None else batch.reset


class Inlet:
    """For a batch whose inputs the host has made."""

    def __init__(self, network: Network) -> None:
        self._network = network
        self._inputs = network.ops.mirror(network.inputs)
        self._control = network.ops.mirror(network.control)

    def send(self, batch: Batch) -> int:
        """Queues the copies, and returns how many rows the network should take."""
        self._control.wait()  # it is uploaded last, so the inputs' memory is free as well
        self._inputs.host[: len(batch.x)] = batch.x
        self._inputs.upload(len(batch.x))
        _write_control(self._control.host, batch)
        self._control.upload()
        return network_rows(self._network, batch)


class GatheringInlet:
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
        _write_control(control, batch)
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

"""MPI's collectives among the workers, which sleep while they wait and can be called off."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from mpi4py import MPI

from hpcdl.errors import PeersLeft
from hpcdl.mpi.link import ANSWER_SECONDS, TransportError, give_up, give_way
from hpcdl.mpi.tree import split_levels
from hpcdl.mpi.world import World
from hpcdl.native.backends.base import HostArray

LONG_WAIT = 0.25  # of faults.silent_seconds


class Peers:
    """A message from the server calls a collective off. MPI may still write its result later, so
    results lie in memory of this object's own, which is never used again after that.
    """

    def __init__(self, world: World, comm: MPI.Comm, on_long_wait: Callable[[], None]) -> None:
        self._world, self._comm, self.tell_server = world, comm, on_long_wait
        self.rank, self.size, self.allows_threads = comm.rank, comm.size, world.allows_threads
        self._server, self._memory = world.link(0), np.empty(0, np.uint8)
        self._family = [self]  # with its levels
        self._is_closed = False

    @classmethod
    def of(cls, world: World, ranks: Sequence[int], on_long_wait: Callable[[], None]) -> "Peers":
        """Only these ranks call it, so it works without those that are lost."""
        return cls(world, world.subset(ranks), on_long_wait)

    def levels(self) -> tuple["Peers | None", "Peers | None"]:
        *across, node = self._world.keep(split_levels(MPI.Intracomm(self._comm)))
        if node.size == self.size:
            return None, self
        own, *others = (Peers(self._world, each, self.tell_server) for each in (node, *across))
        self._family += [own, *others]
        return own if own.size > 1 else None, others[0] if others else None

    def close(self) -> None:
        """Ends any wait, also one on another thread."""
        for each in self._family:
            each._is_closed = True

    def is_called_off(self) -> bool:
        return self._server.has_header()

    def sum(self, values: HostArray) -> HostArray:
        return self._run(self._comm.Iallreduce, values, self._room(values))

    def gather(self, row: HostArray) -> HostArray:
        return self._run(self._comm.Iallgather, row, self._room(row, self.size))

    def transpose(self, rows: HostArray) -> HostArray:
        return self._run(self._comm.Ialltoall, rows, self._room(rows))

    def broadcast(self, values: HostArray, root: int) -> HostArray:
        result = values if self.rank == root else self._room(values)
        return self._run(lambda _, result: self._comm.Ibcast(result, root), values, result)

    def _room(self, like: HostArray, *rows: int) -> HostArray:
        if (size := like.nbytes * math.prod(rows)) > len(self._memory):
            self._memory = np.empty(size, np.uint8)
        return self._memory[:size].view(like.dtype).reshape(*rows, *like.shape)

    def _run(self, start: Callable[..., Any], values: HostArray, result: HostArray) -> HostArray:
        request, has_told = None, False

        def pause(waited: float) -> None:
            nonlocal has_told
            if self._is_closed or (waited > ANSWER_SECONDS and self.is_called_off()):
                raise PeersLeft
            if not has_told and waited > LONG_WAIT * self._world.watchdog.silent_seconds:
                has_told = True
                self.tell_server()
            give_way(waited)

        try:
            request = start(values, result)
            self._server.wait_until(request.Test, pause)
        except (PeersLeft, TransportError) as error:  # the second under ULFM, if a peer has died
            give_up(request, values, result)
            World.has_lost_ranks = True
            raise PeersLeft from error
        return result

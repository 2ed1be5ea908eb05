"""When a wait has gone on too long. The server judges the workers, and they judge only it."""

import math

from mpi4py import MPI

from hpcdl.mpi.link import PING, Link, next_caller, probe
from hpcdl.mpi.waiting import Stopwatch, Unreachable

# The server may itself be waiting that long for a worker, and then saves before it ends the job.
SERVER_GRACE = 2


class Watchdog:
    """Has no limit during start-up, when ranks compile and rank 0 reads the data."""

    def __init__(self, comm: MPI.Comm) -> None:
        self.silent_seconds = math.inf
        self._comm = comm
        self._since_ping, self._pinged = Stopwatch(), False

    def __call__(self, waited: float, link: Link) -> None:
        if waited <= self.silent_seconds:
            return
        if self._comm.rank:
            self._check_server()
        else:
            below = "" if link.comm is self._comm else ", or one below it in the tree,"
            raise Unreachable(
                f"rank {link.world_rank}{below} was silent for {self.silent_seconds:g} s"
            )

    def answer_pings(self) -> None:
        while rank := next_caller(self._comm, PING):
            self._comm.Recv(bytearray(), rank, PING)
            self._comm.Send(b"", rank, PING)

    def _check_server(self) -> None:
        """A long wait is in order as long as the server lives, so this asks it now and then."""
        seconds = self._since_ping.total()
        if self._pinged and probe(self._comm, 0, PING):
            self._comm.Recv(bytearray(), 0, PING)
            self._since_ping, self._pinged = Stopwatch(), False
        elif self._pinged and seconds > SERVER_GRACE * self.silent_seconds:
            raise Unreachable(f"the server was silent for {seconds:.0f} s")
        elif not self._pinged and seconds > self.silent_seconds / 2:
            self._comm.Send(b"", 0, PING)
            self._since_ping, self._pinged = Stopwatch(), True

"""The job's ranks, and its end when one of them crashes."""

import os
import socket
import sys
import time
import traceback
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NoReturn

import numpy as np
from mpi4py import MPI

from hpcdl.errors import HpcdlError, UserError
from hpcdl.mpi.launcher import Launch
from hpcdl.mpi.link import wait_until
from hpcdl.mpi.tree import Tree, split_levels

OUTPUT_SECONDS = 0.3  # for the launcher to forward a last message before an abort


def _initialise(launch: Launch) -> None:
    """Under another MPI's launcher, each process would train alone, or abort with no cure given."""
    vendor, _ = MPI.get_vendor()
    lacks_pmix = vendor == "MPICH" and "pmix" not in MPI.Get_library_version().lower()
    matches = not (lacks_pmix and "OMPI_COMM_WORLD_SIZE" in os.environ)
    if matches and not MPI.Is_initialized():
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "suspicious MPI")  # mpi4py's, once for each process
            MPI.Init_thread(MPI.THREAD_FUNNELED)  # only the main thread calls MPI
    if not matches or (MPI.COMM_WORLD.size == 1 and (launch.rank or launch.size)):
        plugin = "pmix" if vendor == "Open MPI" else "pmi2"
        raise UserError(
            f"the launcher started {launch.size or 'several'} processes, but they cannot find each "
            f"other, as it does not match the MPI library ({vendor}). Use that library's mpiexec "
            f"(`hpcdl train -n N` finds it), or `srun --mpi={plugin}`."
        )


class World:
    def __init__(self, launch: Launch) -> None:
        _initialise(launch)
        self.rank, self.size = MPI.COMM_WORLD.rank, MPI.COMM_WORLD.size
        self.name = f"rank {self.rank} on {socket.gethostname()}"
        self.exchanges = MPI.COMM_WORLD.Dup()
        self._levels = split_levels(self.exchanges)
        self._communicators: list[MPI.Comm] = [self.exchanges, *self._levels]

    def close(self) -> None:
        for comm in self._communicators:
            comm.Free()

    def share(self, number: int = 0) -> int:
        """Rank 0's number. The others sleep until it comes."""
        value = np.array([number])
        wait_until(self.exchanges.Ibcast(value).Test)
        return int(value[0])

    def on_this_node(self, value: Any) -> list[Any]:
        """Each local rank's small `value`, in the order of their ranks."""
        return self._levels[-1].allgather(value)

    def tree(self, base: int) -> Tree:
        return Tree(self._levels, base)

    def tree_without(self, outsider: int, base: int) -> Tree | None:
        """A tree of all other ranks. Every rank calls this, and the outsider gets None."""
        members = self.exchanges.Split(MPI.UNDEFINED if self.rank == outsider else 0, self.rank)
        if self.rank == outsider:
            return None
        levels = split_levels(MPI.Intracomm(members))
        self._communicators += [members, *levels]
        return Tree(levels, base)

    @contextmanager
    def ending_on_crash(self) -> Iterator[None]:
        """An exception that simply left one rank would leave the others waiting for ever."""
        try:
            yield
        except KeyboardInterrupt:
            self.abort()
        except HpcdlError as error:
            print(f"Error: {error}", file=sys.stderr, flush=True)
            self.abort()
        except BaseException:
            print(self.crash_report(), file=sys.stderr, flush=True)
            self.abort()

    def crash_report(self) -> str:
        """Of the exception being handled."""
        return f"{self.name} crashed.\n{traceback.format_exc()}"

    def abort(self) -> NoReturn:
        time.sleep(OUTPUT_SECONDS)
        MPI.COMM_WORLD.Abort(1)

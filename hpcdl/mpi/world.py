"""The job's ranks, and its end when one of them crashes or is lost."""

import atexit
import ctypes
import math
import os
import signal
import socket
import sys
import time
import traceback
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NoReturn

import numpy as np
from mpi4py import MPI

from hpcdl.errors import HpcdlError, Interrupted, UserError
from hpcdl.mpi.grouping import current_grouping
from hpcdl.mpi.heartbeat import ABORTING, AFTER, ENDING, JOINING, heartbeat
from hpcdl.mpi.launcher import Launch, current_run_group, srun_plugin, under_ulfm
from hpcdl.mpi.link import Link, Watchdog
from hpcdl.mpi.liveness import monitor_here
from hpcdl.mpi.mailbox import Address, new_mailbox, open_mailbox
from hpcdl.mpi.tree import Tree, split_levels
from hpcdl.mpi.waiting import Stopwatch, Unreachable, nap, wait_until
from hpcdl.native.backends.base import HostArray

ABORT_SECONDS = 2.0
NEWS_SECONDS, GROUP_NEWS_SECONDS = 1.0, 3.0  # for the news of a death to reach every rank
LEAVING_TAG, STATUS_TAG = 32001, 32002
PROBE_FLOATS, PROBE_SECONDS = (1 << 16, 1 << 18, 1 << 20, 1 << 22), 0.02
OUTPUT_SECONDS = 0.3  # for the launcher to forward a last message before an abort
# mpi4py's own start and end keep the GIL while they wait, which would stop the heartbeat.
_library = ctypes.CDLL(MPI.__file__)


def _initialise(launch: Launch) -> None:
    """Under another MPI's launcher, each process would train alone, or abort with no cure given."""
    heartbeat.report(phase="waiting for the others" if MPI.Is_initialized() else JOINING)
    vendor, _ = MPI.get_vendor()
    lacks_pmix = vendor == "MPICH" and "pmix" not in MPI.Get_library_version().lower()
    matches = not (lacks_pmix and "OMPI_COMM_WORLD_SIZE" in os.environ)
    if matches and not MPI.Is_initialized():
        if under_ulfm():  # across hosts, MPI_Finalize would wait for the dead
            os.environ.setdefault("OMPI_MCA_async_mpi_finalize", "1")
        level = MPI.THREAD_SERIALIZED  # a worker's two threads take turns
        _library.MPI_Init_thread(None, None, level, ctypes.byref(ctypes.c_int()))
        for comm in MPI.COMM_WORLD, MPI.COMM_SELF:
            comm.Set_errhandler(MPI.ERRORS_RETURN)
        atexit.register(_finalise)
    if not matches or (MPI.COMM_WORLD.size == 1 and (launch.rank or launch.size)):
        raise UserError(
            f"the launcher started {launch.size or 'several'} processes, but they cannot find each "
            f"other, as it does not match the MPI library ({vendor}). Use that library's mpiexec "
            f"(`hpcdl train -n N` finds it), or `srun --mpi={srun_plugin()}`."
        )


def _finalise() -> None:
    """mpi4py would do it once Python has ended, when no thread could watch that wait."""
    heartbeat.report(phase=ENDING)
    heartbeat.report_exit()
    if not MPI.Is_finalized():
        _library.MPI_Finalize()


def _unlink_shared_memory() -> None:
    """MPICH 5 under srun fails on the segments that a killed attempt of the same job left."""
    with suppress(OSError):
        for line in Path("/proc/self/maps").read_text(errors="replace").splitlines():
            if (path := line.split()[-1]).startswith("/dev/shm/mpich_shm_"):
                Path(path).unlink(missing_ok=True)


def abort(status: int, is_at_exit: bool = False) -> NoReturn:
    sys.stdout.flush()
    heartbeat.report(phase=ABORTING)
    heartbeat.leave(None if is_at_exit and not status else status)
    time.sleep(OUTPUT_SECONDS)
    if under_ulfm():  # there an abort spares a rank that is stuck, and can hang the launcher
        os.kill(os.getppid(), signal.SIGTERM)
    try:
        MPI.COMM_WORLD.Abort(status)
    finally:  # MPICH's can return before the launcher has killed this rank
        time.sleep(ABORT_SECONDS)
        os._exit(status)


def _has_lost_a_rank() -> bool:
    """Under ULFM a collective that a death cuts short may give garbage, and no error."""
    waited = Stopwatch()
    try:
        while under_ulfm() and waited.total() < NEWS_SECONDS:
            MPI.COMM_WORLD.Iprobe()
            if MPI.COMM_WORLD.Get_failed().size:
                return True
            nap(waited.total())
    except MPI.Exception:
        return True
    return False


def has_lost_a_groupmate() -> bool:
    """After an exception, as PyTorch raises one when a rank of its group has died.

    Without ULFM, the launcher kills this rank during the wait.
    """
    waited = Stopwatch()
    while (grouping := current_grouping.get()) and grouping.rank:
        if under_ulfm():
            with suppress(MPI.Exception):
                MPI.COMM_WORLD.Iprobe()
            dead = MPI.COMM_WORLD.Get_failed().Translate_ranks(None, MPI.COMM_WORLD.group)
            if {*dead} & {*grouping.own}:
                return True
        if waited.total() > GROUP_NEWS_SECONDS:
            break
        nap(waited.total())
    return False


def end_job(launch: Launch, status: int) -> None:
    """From outside a run. A launcher may not notice a rank that ends before it has joined MPI."""
    if not MPI.Is_finalized():
        if has_lost_a_groupmate():
            heartbeat.report(fault=f"a rank in the group of {own_name()} died")
        heartbeat.report_exit(status)
        _initialise(launch)
        abort(status)


def leave_after(main: int) -> None:
    """At their exit the other ranks sleep until this one's, where MPI_Finalize would spin."""
    atexit.unregister(_wait_for)
    atexit.register(_wait_for, main)  # last, so that it runs before an abort


def report_at_exit() -> None:
    """Rank 0 must abort the job, and waits for this rank's exit status before it does."""

    def report() -> None:
        status = np.array([heartbeat.exit_status()])
        with suppress(MPI.Exception):
            wait_until(MPI.COMM_WORLD.Isend(status, 0, STATUS_TAG).Test)

    atexit.register(report)


def _abort_after(ranks: Collection[int], status: int) -> NoReturn:
    """Waits until these ranks have ended their scripts, and aborts with the first failure."""
    statuses = [status, heartbeat.exit_status() if ranks else 0]
    for rank in sorted(ranks):
        with suppress(MPI.Exception):  # under ULFM, it has died
            wait_until(MPI.COMM_WORLD.Irecv(own := np.zeros(1, int), rank, STATUS_TAG).Test)
            statuses.append(int(own[0]))
    abort(next(filter(None, statuses), 0), is_at_exit=True)


def _wait_for(main: int) -> None:
    if MPI.Is_finalized():
        return
    comm = MPI.COMM_WORLD
    others = [rank for rank in range(comm.size) if rank != main]
    for rank in others if comm.rank == main else [main]:
        with suppress(MPI.Exception):  # under ULFM, it has died
            post = comm.Isend if comm.rank == main else comm.Irecv
            wait_until(post(bytearray(), rank, LEAVING_TAG).Test)


def meet_other_ranks(launch: Launch) -> None:
    """A barrier for a script, before its run."""
    _initialise(launch)
    wait_until(MPI.COMM_WORLD.Ibarrier().Test)


def abandon(status: int, awaited: Collection[int] = ()) -> None:
    """Ends the job with an abort at this rank's exit, as MPI_Finalize would wait for a stuck one.

    The `awaited` ranks call `report_at_exit`, and may first finish their work.
    """
    World.has_lost_ranks = True
    atexit.unregister(_abort_after)
    atexit.register(_abort_after, awaited, status)


@contextmanager
def ending_on_crash() -> Iterator[None]:
    """An exception that simply left one rank would leave the others waiting for ever."""
    try:
        yield
    except KeyboardInterrupt:
        abort(1)
    except (Unreachable, MPI.Exception) as error:
        is_ours = isinstance(error, Unreachable)
        fault = str(error).rstrip(".") if is_ours else f"MPI failed on {own_name()} ({error})"
        heartbeat.report(fault=fault)
        print(f"Error: {fault}.", file=sys.stderr, flush=True)
        abort(1)
    except HpcdlError as error:
        print(f"Error: {error}", file=sys.stderr, flush=True)
        abort(1)
    except BaseException:
        if _has_lost_a_rank():
            heartbeat.report(fault=f"a rank died, and {own_name()} could not continue")
        print(crash_report(), file=sys.stderr, flush=True)
        abort(1)


def crash_report() -> str:
    """Of the exception being handled."""
    return f"{own_name()} crashed.\n{traceback.format_exc()}"


def own_name() -> str:
    return f"rank {MPI.COMM_WORLD.rank} on {socket.gethostname()}"


def job_link(rank: int) -> Link:
    """For messages between runs."""
    return Link(MPI.COMM_WORLD, rank)


class World:
    has_lost_ranks = False  # for the rest of this process

    def __init__(self, launch: Launch) -> None:
        if World.has_lost_ranks:
            abandon(Interrupted.exit_status)
            heartbeat.report(fault="the run before has lost ranks")
            raise Interrupted("stopped, as this job has lost ranks. Run it again to resume.")
        if not (group := current_run_group.get()):
            _initialise(launch)
        ranks = group.communicator if group else MPI.COMM_WORLD
        self.rank, self.size = ranks.rank, ranks.size
        self.name = own_name()
        with ending_on_crash():
            if not group:
                self._find_monitor()
            self._join(ranks)
        heartbeat.report(phase="waiting for rank 0" if self.rank else "checking config and data")

    def _find_monitor(self) -> None:
        heartbeat.report(rank=self.rank, size=self.size)
        if self.size > 1:
            # With no supervisor, rank 0 is the monitor, and the others watch it in turn.
            is_monitor = not (self.rank or heartbeat.address)
            is_local = len({*MPI.COMM_WORLD.allgather(heartbeat.beat.host)}) == 1
            own = (
                (monitor_here(is_local), heartbeat.beat)
                if is_monitor
                else (heartbeat.address, None)
            )
            heartbeat.connect(*MPI.COMM_WORLD.bcast(own))

    def _join(self, ranks: MPI.Intracomm) -> None:
        self.exchanges = ranks.Dup()
        self._levels = split_levels(self.exchanges)
        self._communicators: list[MPI.Comm] = [self.exchanges, *self._levels]
        self.watchdog = Watchdog(self.exchanges)
        self.allows_threads = MPI.Query_thread() >= MPI.THREAD_SERIALIZED
        self._mailboxes: dict[int, HostArray] = {}
        node = self.on_this_node(self.rank)  # each of them has mapped MPI's segments by now
        _unlink_shared_memory()
        # Each node's ranks, which only rank 0 is told.
        self.nodes: list[list[int]] = (node[0] == self.rank and self._levels[0].gather(node)) or []

    def close(self) -> None:
        while self._communicators and not World.has_lost_ranks:
            self._communicators.pop().Free()
        heartbeat.report(phase=AFTER, survives_losses=World.has_lost_ranks)

    def dead_ranks(self) -> set[int]:
        """Only Open MPI's ULFM knows of any. Once they are noted, receiving works again."""
        try:
            self.exchanges.Ack_failed()
            dead = self.exchanges.Get_failed()
        except (NotImplementedError, MPI.Exception):
            return set()
        World.has_lost_ranks |= dead.size > 0
        return set(dead.Translate_ranks(None, self.exchanges.group))

    def link_gigabits(self) -> float:
        """On rank 0, the speed of its link to the last node. Every rank calls this."""
        firsts = self._levels[0]
        if len(self._levels) == 1 or firsts.size == 1 or 0 < firsts.rank < firsts.size - 1:
            return math.inf
        link = Link(firsts, firsts.size - 1 - firsts.rank)
        probe = np.zeros(PROBE_FLOATS[-1], np.float32)
        if firsts.rank:
            while link.receive(probe)[0]:
                link.send(b"")
            return math.inf

        def timed(floats: int) -> float:
            began = time.perf_counter()
            link.send(b"probe", probe[:floats])
            link.receive_header()
            return time.perf_counter() - began

        for floats in PROBE_FLOATS:
            # One try may also open the connection, or find the other rank off its core.
            if (seconds := min(timed(floats) for _ in range(3))) > PROBE_SECONDS:
                break
        link.send(b"")
        return 32 * floats / seconds / 1e9

    def subset(self, ranks: Sequence[int]) -> MPI.Comm:
        """A communicator of these, in this order. Only they call it."""
        group = self.exchanges.group.Incl(ranks)
        if not under_ulfm():
            return self.keep([self.exchanges.Create_group(group)])[0]
        # There a communicator with a dead rank can make no other, so this one has no parent.
        name = f"hpcdl{hash(tuple(group.Translate_ranks(None, MPI.COMM_WORLD.group)))}"
        made = MPI.Intracomm.Create_from_group(group, name, errhandler=MPI.ERRORS_RETURN)
        return self.keep([made])[0]

    def keep(self, communicators: list[MPI.Comm]) -> list[MPI.Comm]:
        """Has `close` free them."""
        self._communicators += communicators
        return communicators

    def link(self, rank: int) -> Link:
        return Link(self.exchanges, rank, self.watchdog, self._mailboxes.get(rank))

    def open_mailboxes(self, hub: int | None, floats: int) -> None:
        """All ranks call this, each with the rank that it pushes to."""
        with new_mailbox() as own:
            for rank, its_hub, address in self.on_this_node((self.rank, hub, own)):
                if its_hub == self.rank:
                    self._open_mailbox(rank, address, floats)
            accepted = self.on_this_node(set(self._mailboxes))
            if hub is not None and any(self.rank in each for each in accepted):
                self._open_mailbox(hub, own, floats)

    def _open_mailbox(self, peer: int, address: Address | None, floats: int) -> None:
        if (mailbox := open_mailbox(address, floats)) is not None:
            self._mailboxes[peer] = mailbox

    def share(self, number: int = 0) -> int:
        """Rank 0's number. The others sleep until it comes."""
        value = np.array([number])
        wait_until(self.exchanges.Ibcast(value).Test)
        return int(value[0])

    def on_this_node(self, value: Any) -> list[Any]:
        """Each local rank's small `value`, in the order of their ranks."""
        return self._levels[-1].allgather(value)

    def everyones(self, value: Any) -> list[Any]:
        """Each rank's small `value`. They sleep until all have come."""
        wait_until(self.exchanges.Ibarrier().Test)
        return self.exchanges.allgather(value)

    def part(self, ranks: Sequence[int]) -> MPI.Comm:
        """A communicator of these, in this order. Every rank calls it, with its own part."""
        self._communicators.append(self.exchanges.Split(ranks[0], ranks.index(self.rank)))
        return self._communicators[-1]

    def tree(self, base: int) -> Tree:
        return Tree(self._levels, base, self.watchdog)

    def tree_without(self, outsider: int, base: int) -> Tree | None:
        """A tree of all other ranks. Every rank calls this, and the outsider gets None."""
        members = self.exchanges.Split(MPI.UNDEFINED if self.rank == outsider else 0, self.rank)
        if self.rank == outsider:
            return None
        levels = split_levels(MPI.Intracomm(members))
        self._communicators += [members, *levels]
        return Tree(levels, base, self.watchdog)

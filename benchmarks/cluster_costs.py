"""What exchanges cost in the simulator: the real code's measured time, and bytes over links."""

import statistics
import sys
import time
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from hpcdl.data.plans import SamplePlan
from hpcdl.easgd.compression import CODECS
from hpcdl.easgd.rounds import Rounds
from hpcdl.engine.protocol.messages import (
    Lease,
    Pull,
    Push,
    Relayed,
    Round,
    Sum,
    Summed,
    replies_in,
)
from hpcdl.native.backends import host_backend

sys.path.append(str(Path(__file__).parents[1]))
from tests.simulator import SERVER, Simulation

BITS = {"float32": 32, "int8": 8.125, "int4": 4.125}
Seconds = dict[tuple[str, type], float]  # that a role takes over a kind of message


class Mode(NamedTuple):
    name: str  # as in the config
    wire: str = "float32"
    has_outer: bool = False

    def simulation(self, plan: Any, workers: int, per_node: int, **options: Any) -> Simulation:
        """Its workers' steps do nothing."""
        options |= {"per_node": 0 if self.name == "async" else per_node, "wire": CODECS[self.wire]}
        options["rounds"] = Rounds() if self.name == "rounds" else None
        options = {"start": np.ones(16), "ops": host_backend()} | options
        options["outer"] = (1.0, 0.5) if self.has_outer else None
        return Simulation(plan, workers, lambda *batch: None, **options)


def handling_seconds(mode: Mode, floats: int, workers: int, per_node: int) -> Seconds:
    """Times the real server, leaders and workers, over ten exchanges each."""
    plan, samples = SamplePlan(10 * workers, 1, 1, seed=0, pool_bytes=10), defaultdict(list)
    cluster = mode.simulation(plan, workers, per_node, start=np.ones(floats, np.float32))

    def time_hub(role: str, rank: Any) -> None:
        def timed(message: object, *rest: object, handle: Any = rank.handle) -> object:
            began = time.perf_counter()
            result = handle(message, *rest)
            samples[role, type(message)].append(time.perf_counter() - began)
            return result

        rank.handle = timed

    def time_worker(worker: Any) -> None:
        """An order's time runs from `receive` to the end of `answer`."""
        receive, answer, received = worker.receive, worker.answer, []

        def timed_receive(order: object, payload: object) -> None:
            received.append((type(order), time.perf_counter()))
            receive(order, payload)

        def timed_answer() -> object:
            result, (kind, began) = answer(), received.pop()
            samples["worker", kind].append(time.perf_counter() - began)
            return result

        worker.receive, worker.answer = timed_receive, timed_answer

    time_hub("server", cluster.server)
    for leader in cluster.leaders.values():
        time_hub("leader", leader)
    for worker in cluster.workers.values():
        time_worker(worker)
    cluster.run()
    # The later half, as the first touch of a buffer is slow.
    return {key: statistics.mean(each[len(each) // 2 :]) for key, each in samples.items()}


@dataclass(frozen=True)
class Measured:
    floats: int
    seconds: dict[Mode, Seconds]
    bookkeeping: float  # the server's, for each lease

    @classmethod
    def here(cls, floats: int, modes: list[Mode]) -> "Measured":
        seconds = {mode: handling_seconds(mode, floats, 16, 8) for mode in {Mode("async"), *modes}}
        return cls(floats, seconds, handling_seconds(Mode("async"), 16, 256, 8)["server", Push])


@dataclass(frozen=True)
class Costs:
    """A hub handles one exchange at a time, and waits for its bytes both ways, as it really does.

    The server is on the first node. The fabric limits each node's link, and nothing else.
    """

    measured: Measured
    mode: Mode
    workers: int
    per_node: int
    gigabits: float

    def serving(self, hub: int, message: Any) -> float:
        seconds = self.measured.seconds[self.mode]
        if hub != SERVER:
            own = seconds.get(("leader", type(message)), 0.0)
            return own + self._round_trip(hub) * isinstance(message, Pull)
        own = seconds.get(("server", type(message)), 0.0)
        own += self.measured.bookkeeping * (len(replies_in(message)) - 1)
        if self.mode.name == "rounds":
            return own + (self.sending(message.rank, hub) if isinstance(message, Summed) else 0)
        return own + (self._round_trip(message.rank) if isinstance(message, Push | Relayed) else 0)

    def exchanging(self, rank: int, order: Any) -> float:
        """What a worker does at a lease's start and end is counted with the order that follows."""
        seconds, kinds = self.measured.seconds[self.mode], {Pull: Lease, Sum: Round}
        return seconds["worker", type(order)] + seconds.get(("worker", kinds.get(type(order))), 0)

    def sending(self, sender: int, receiver: int) -> float:
        """Within a node it costs a copy, as a push to the mailbox does."""
        nodes = {max(rank - 1, 0) // self.per_node for rank in (sender, receiver)}
        copying = self.measured.seconds[Mode("async")]["worker", Lease] * BITS[self.mode.wire] / 32
        return self._link_seconds() / 2 if len(nodes) > 1 else copying

    def _round_trip(self, rank: int) -> float:
        """To the server. Within its node a push lies in shared memory."""
        is_leader = rank > self.workers
        node = rank - self.workers - 1 if is_leader else (rank - 1) // self.per_node
        return self._link_seconds() if node else 0.0

    def _link_seconds(self) -> float:
        bits = BITS[self.mode.wire] * self.measured.floats
        return 2 * bits / (self.gigabits * 1e9)

"""What exchanges cost in the simulator: the real code's measured time, and bytes over links."""

import math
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
from hpcdl.engine.protocol.messages import Lease, Pull, Push, Relayed, Round, replies_in
from hpcdl.mpi.link import CHUNK_BYTES
from hpcdl.native.backends import host_backend

sys.path.append(str(Path(__file__).parents[1]))
from tests.simulator import SERVER, Simulation

Seconds = dict[tuple[str, type], float]  # that a role takes over a kind of message


class Mode(NamedTuple):
    name: str  # as in the config
    wire: str = "float32"
    has_outer: bool = False

    def simulation(self, plan: Any, workers: int, per_node: int, **options: Any) -> Simulation:
        """Its workers' steps do nothing."""
        team = per_node if self.name == "hierarchical" else 0
        options |= {"team": team, "synchronous": self.name == "sync", "wire": CODECS[self.wire]}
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
    base: int

    def serving(self, hub: int, message: Any) -> float:
        seconds = self.measured.seconds[self.mode]
        if hub != SERVER:
            own = seconds.get(("leader", type(message)), 0.0)
            return own + self._round_trip(hub) * isinstance(message, Pull)
        own = seconds.get(("server", type(message)), 0.0)
        own += self.measured.bookkeeping * (len(replies_in(message)) - 1)
        return own + (self._round_trip(message.rank) if isinstance(message, Push | Relayed) else 0)

    def pulling(self, rank: int) -> float:
        seconds = self.measured.seconds[self.mode]
        return seconds["worker", Lease] + seconds["worker", Pull]

    def broadcasting(self, order: Any) -> float:
        """The root is the busiest. Chunks are pipelined, so each further level adds only one."""
        if not isinstance(order, Round):
            return 0.0
        plain = self.measured.seconds[Mode("async")]
        copying, adding = plain["worker", Lease], plain["worker", Pull]
        nodes, neighbours = (
            math.ceil(self.workers / self.per_node),
            min(self.workers, self.per_node),
        )
        remote, local = min(nodes - 1, self.base), min(neighbours, self.base)
        root = remote * (self._link_seconds() + adding) + local * (2 * copying + adding)
        levels = self._depth(nodes) + self._depth(1 + neighbours)
        chunks = math.ceil(4 * self.measured.floats / CHUNK_BYTES)
        return (
            root * (1 + (levels - 1) / chunks) + self.measured.seconds[self.mode]["worker", Round]
        )

    def _depth(self, size: int) -> int:
        return 0 if size <= 1 else 1 + self._depth((size - 2) // self.base + 1)

    def _round_trip(self, rank: int) -> float:
        """To the server. Within its node a push lies in shared memory."""
        is_leader = rank > self.workers
        node = rank - self.workers - 1 if is_leader else (rank - 1) // self.per_node
        return self._link_seconds() if node else 0.0

    def _link_seconds(self) -> float:
        bits = {"float32": 32, "int8": 8.125, "int4": 4.125}[self.mode.wire] * self.measured.floats
        return 2 * bits / (self.gigabits * 1e9)

"""Where each rank runs, and where its time goes."""

import time
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Any

from hpcdl.engine.protocol.messages import Incoming, Message, Push, Scored, replies_in
from hpcdl.errors import some


class Placement(Message, frozen=True):
    rank: int
    host: str
    device: str
    description: str
    hardware_id: str
    threads: int
    notices: list[str]
    precision: str = "float32"


def describe_placements(placements: Sequence[Placement]) -> list[str]:
    """One line for each kind of worker, then one for each thing that the user should know."""
    kinds = Counter(
        (each.description, each.device, each.precision, each.threads) for each in placements
    )
    lines = []
    for (description, device, precision, threads), count in kinds.items():
        details = [description] if precision == "script" else [description, precision]
        details.append("1 thread" if threads == 1 else f"{threads} threads")
        lines.append(f"{count} x {device} ({'; '.join(details)})")
    notices = list(dict.fromkeys(notice for each in placements for notice in each.notices))
    gpu_users = defaultdict(list)
    for each in placements:
        if each.hardware_id:
            gpu_users[each.host, each.hardware_id].append(str(each.rank))
    for (host, gpu), ranks in gpu_users.items():
        if len(ranks) > 1:
            notices.append(f"Ranks {some(ranks)} share one GPU, at {gpu} on {host}.")
    return lines + [f"Note: {notice}" for notice in notices]


@dataclass
class _WorkerTime:
    rank: int
    samples: int = 0
    compute_seconds: float = 0.0
    data_seconds: float = 0.0
    score_seconds: float = 0.0
    distance: float | None = None


class Utilization:
    def __init__(self, ranks: list[int]) -> None:
        self._began = time.monotonic()
        self._workers = {rank: _WorkerTime(rank) for rank in ranks}
        self.server_waited = 0.0

    @property
    def seconds(self) -> float:
        return time.monotonic() - self._began

    def add(self, message: Incoming) -> None:
        for reply in replies_in(message):
            worker = self._workers[reply.rank]
            if isinstance(reply, Scored):
                worker.score_seconds += reply.seconds
            elif isinstance(reply, Push):
                worker.samples += reply.samples
                worker.compute_seconds += reply.compute_seconds
                worker.data_seconds += reply.data_seconds
                worker.distance = reply.distance

    def fields(self) -> dict[str, Any]:
        seconds = self.seconds
        return {
            "interval": seconds,
            "server_busy": max(0.0, 1 - self.server_waited / seconds),
            "workers": [asdict(each) for each in self._workers.values()],
        }


def server_busy(loads: list[dict[str, Any]]) -> float:
    """Its share of all the time that these load events cover."""
    busy = sum(each["server_busy"] * each["interval"] for each in loads)
    return float(busy / (sum(each["interval"] for each in loads) or 1))

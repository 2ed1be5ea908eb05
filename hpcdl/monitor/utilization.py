"""Where the server's and each worker's time goes, over a few seconds at a time."""

import time
from dataclasses import asdict, dataclass
from typing import Any

from hpcdl.easgd.messages import Incoming, Push, Scored, replies_in


@dataclass
class _WorkerLoad:
    rank: int
    samples: int = 0
    compute_seconds: float = 0.0
    data_seconds: float = 0.0
    score_seconds: float = 0.0
    distance: float | None = None


class Load:
    def __init__(self, ranks: list[int]) -> None:
        self._began = time.monotonic()
        self._workers = {rank: _WorkerLoad(rank) for rank in ranks}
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

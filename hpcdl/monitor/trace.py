"""A timeline of all ranks, in the Chrome trace format that Perfetto opens.

The server draws all of it by its own clock, so hosts need not agree on the time: it knows when it
gave each order, and the reply says how long the rank was idle before the work, and busy with it.
"""

import time
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import msgspec

from hpcdl.engine.protocol.actions import Action, Lost, Send
from hpcdl.engine.protocol.messages import (
    Incoming,
    Lease,
    NodeLeases,
    Push,
    Round,
    Score,
    Scored,
    replies_in,
)
from hpcdl.files import explained
from hpcdl.monitor.utilization import Placement
from hpcdl.monitor.writer import Writer

TRACE, EARLIER_TRACE = "trace.json", "trace-before.json"
MOST_BYTES = 64 << 20
SERVER = 0  # a worker's track is its rank


class Trace:
    """After each `flush` the file is whole, so a run that is killed leaves one that opens."""

    def __init__(
        self, run: Path, placements: Sequence[Placement], say: Callable[[str], None], writer: Writer
    ) -> None:
        self._path, self._say, self._file_writer = run / TRACE, say, writer
        self._began = time.monotonic()
        self._asked: dict[int, deque[float]] = defaultdict(deque)
        self._idle_since: dict[int, float] = {}
        self._events: deque[dict[str, Any]] = deque()  # the checkpoints' thread appends too
        self._size, self._submitted, self._has_ended, self._has_begun = 0, 0, False, False
        names = {SERVER: "server"} | {p.rank: f"rank {p.rank} on {p.host}" for p in placements}
        self._writer = max(names) + 1
        for track, name in (names | {self._writer: "checkpoint writer"}).items():
            self._add("M", track, "thread_name", args={"name": name})

    def note(self, action: Action) -> None:
        """Just before it is performed."""
        match action:
            case Send(rank, Lease() | Round() | Score()):
                self._ask([rank])
            case Send(_, NodeLeases(leases)):
                self._ask(rank for rank, _ in leases)
            case Lost(rank, how):
                self._asked[rank].clear()
                self._add("i", rank, how, ts=self._microseconds(time.monotonic()))

    @contextmanager
    def handling(self, message: Incoming, called: float) -> Iterator[None]:
        """`called` is when the server turned to the message."""
        for reply in replies_in(message):
            if isinstance(reply, Push | Scored) and (asked := self._asked[reply.rank]):
                self._draw_work(reply, asked.popleft(), called)
        yield
        sender = {"rank": message.rank} if hasattr(message, "rank") else {}
        self._draw(SERVER, type(message).__name__.lower(), called, time.monotonic(), args=sender)

    @contextmanager
    def checkpointing(self, in_background: bool) -> Iterator[None]:
        began = time.monotonic()
        yield
        self._draw(self._writer if in_background else SERVER, "checkpoint", began, time.monotonic())

    def flush(self) -> None:
        events = [self._events.popleft() for _ in range(len(self._events))]
        if self._has_ended or not events:
            return
        self._submitted += len(array := msgspec.json.encode(events))
        if self._submitted <= MOST_BYTES:
            self._file_writer.submit(partial(self._append, array))
            self._file_writer.catch_up()
        else:
            self._has_ended, limit = True, f"{MOST_BYTES >> 20} MiB"
            self._say(
                f"Warning: {self._path} has reached its limit of {limit}. The trace ends here."
            )

    def _append(self, array: bytes) -> None:
        with explained("write", self._path):
            if self._size:
                with self._path.open("r+b") as file:
                    file.seek(self._size)
                    file.write(b"," + array[1:])
            else:
                if not self._has_begun and self._path.exists():  # it shows what led to this restart
                    self._path.replace(self._path.with_name(EARLIER_TRACE))
                self._has_begun = True
                self._path.write_bytes(array)
        self._size += len(array) - 1  # the next events overwrite the closing bracket

    def _ask(self, ranks: Iterable[int]) -> None:
        now = time.monotonic()
        for rank in ranks:
            self._asked[rank].append(now)

    def _draw_work(self, answer: Push | Scored, asked: float, called: float) -> None:
        idle_since = self._idle_since.get(answer.rank, asked)
        began = max(asked, idle_since)
        if isinstance(answer, Push):
            name, seconds = "train", answer.compute_seconds + answer.data_seconds
            facts = {"samples": answer.samples, "loss": answer.loss}
            facts["data_seconds"] = answer.data_seconds
            if answer.rank in self._idle_since:
                began = max(began, min(idle_since + answer.idle_seconds, called - seconds))
        else:
            name, seconds, facts = "score", answer.seconds, {}
        # The worker's clock may run a little fast.
        done = self._idle_since[answer.rank] = min(began + seconds, called)
        self._draw(answer.rank, "wait", idle_since, began)
        self._draw(answer.rank, name, began, done, args=facts)

    def _draw(self, track: int, name: str, start: float, stop: float, **more: Any) -> None:
        first, last = self._microseconds(start), self._microseconds(stop)
        self._add("X", track, name, ts=first, dur=last - first, **more)

    def _add(self, phase: str, track: int, name: str, **more: Any) -> None:
        # Perfetto takes thread 0 for the kernel's idle task.
        self._events.append({"ph": phase, "pid": 1, "tid": track + 1, "name": name, **more})

    def _microseconds(self, moment: float) -> int:
        return round((moment - self._began) * 1e6)

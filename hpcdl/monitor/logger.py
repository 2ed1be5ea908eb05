"""Turns what the server does into the console's lines, the log, the events and the summary."""

import os
import time
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import Any

import msgspec

from hpcdl.config import TrainSettings
from hpcdl.engine.protocol.actions import Committed, Late, Lost, Report, Returned
from hpcdl.engine.protocol.messages import Failed, Incoming, Push, Scored, replies_in
from hpcdl.engine.protocol.scoring import Evaluated, Metrics, Total
from hpcdl.engine.protocol.server import Server
from hpcdl.errors import Interrupted, WriteError
from hpcdl.files import SEAL, checksum_of, explained, written_whole
from hpcdl.monitor.console import (
    Console,
    detail_lines,
    duration,
    figure,
    flop_rate,
    metrics_line,
)
from hpcdl.monitor.records import EVENTS, LOG, SUMMARY, VERSION
from hpcdl.monitor.tensorboard import TensorBoardLog
from hpcdl.monitor.utilization import Placement, Utilization
from hpcdl.monitor.writer import Patience, Writer
from hpcdl.text import printable

EVENT_SECONDS = 1.0
LOAD_SECONDS = 5.0
LINE_SECONDS = 30.0  # and one at each epoch's end


class _Interval:
    """The speed since it began, and the means of the loss and of whatever else is logged."""

    def __init__(self, seconds: float = 0.0) -> None:
        self.began, self.samples, self._logged = seconds, 0, Total()

    def add(self, commit: Committed) -> None:
        push = commit.push
        self._logged.add_push(push)
        self.samples += push.samples
        self.seconds = max(commit.seconds - self.began, 1e-9)

    def means(self) -> dict[str, float]:
        return self._logged.metrics(lambda *_: {})


def _common(values: set[str]) -> str:
    return values.pop() if len(values) == 1 else "mixed"


def _is_no_better_than_constant(metrics: Metrics) -> bool:
    rows = metrics.get("confusion", [])
    is_one_class = sum(map(any, zip(*rows, strict=True))) == 1 < sum(map(any, rows))
    # A rare class may be ranked well and never predicted, and a field's still pixels spoil its R2.
    is_guessing = is_one_class and (len(rows) > 2 or metrics.get("auroc", 0) < 0.6)
    is_far = metrics.get("r2", 1) < 0 and metrics["loss"] > 0.1
    return bool(is_guessing or is_far or metrics.get("cer", 0) >= 1)


class Logger:
    def __init__(
        self,
        run: Path,
        console: Console,
        settings: TrainSettings,
        placements: Sequence[Placement],
        workers: Sequence[int],
        flops_per_sample: float,
        patience: Patience,
        has_groups: bool = False,
    ) -> None:
        self.writer = Writer(console.line, patience)
        self._summary_writer = Writer(self.say, patience)
        self._run, self._console, self._all_steps = run, console, settings.steps
        self._placements, self._workers = placements, workers
        self._board = TensorBoardLog(run) if settings.tensorboard else None
        self._worker_samples: Counter[int] = Counter()
        self._hosts = {each.rank: each.host for each in placements}
        self._speakers = list(workers if has_groups else self._hosts)
        self.utilization = Utilization(self._speakers)
        trainers = [each for each in placements if each.rank in workers]
        self._device = _common({each.device for each in trainers})
        self._precision = _common({each.precision for each in trainers})
        self._flops_per_sample = flops_per_sample
        self._gpu_seconds, self._steps = 0.0, 0
        self._notices: set[str] = set()
        self._warnings: list[str] = []

    def say(self, *lines: str) -> None:
        for line in lines:
            self._console.line(line)
            self._log(line)

    def event(self, kind: str, **fields: Any) -> None:
        self._append(EVENTS, msgspec.json.encode({"event": kind, "time": time.time(), **fields}))
        if self._board:
            self.writer.submit(partial(self._board.event, kind, fields))

    def start(self, server: Server, epochs: float, **fields: Any) -> None:
        self._epochs, self._all_epochs = int(server.ledger.epochs_committed), epochs
        self._warnings, self._criterion = [*fields["warnings"]], fields["metric"]
        self._exchange = {key: fields[key] for key in ("mode", "wire")}
        self._earlier_seconds = server.train_seconds
        self._since_event = _Interval(server.train_seconds)
        self._since_line = _Interval(server.train_seconds)
        with suppress(OSError), (self._run / EVENTS).open("r+b") as file:
            file.seek(-1, os.SEEK_END)
            if file.read() != b"\n":  # a killed job's half line would spoil the next event
                file.write(b"\n")
        self.event(
            "start",
            version=VERSION,
            hpcdl=version("hpcdl"),
            epochs=self._all_epochs,
            slurm_job=os.environ.get("SLURM_JOB_ID"),
            from_epoch=float(server.ledger.epochs_committed),
            ranks=[msgspec.structs.asdict(each) for each in self._placements],
            **fields,
        )
        self.writer.catch_up()

    def close(self) -> None:
        if self._board:
            self.writer.submit(self._board.close)
        try:
            self.writer.finish()
        except WriteError as error:
            self._console.line(f"Warning: {error}. The logs lack their last lines.")

    def report(self, report: Report) -> None:
        match report:
            case Committed():
                self._committed(report)
            case Evaluated():
                self._evaluated(report)
            case Lost(rank, how):
                self.event("lost", rank=rank, how=how)
                self.say(f"Warning: {self._name(rank)} {how}. What it was leased is taken back.")
            case Late(rank):
                self.event("late", rank=rank)
                self.say(f"Note: {self._name(rank)} missed a round. Its batches are leased again.")
            case Returned(rank):
                self.event("returned", rank=rank)
                self.say(f"{self._name(rank)} is back. Its late work is dropped, and it goes on.")

    def heard(self, message: Incoming) -> None:
        self.utilization.add(message)
        for reply in replies_in(message):
            for notice in reply.notices if isinstance(reply, Push | Scored) else ():
                if notice not in self._notices:
                    self._notices.add(notice)
                    self.say(f"Note: on {self._name(reply.rank)}, {notice}")

    def _log(self, line: str) -> None:
        self._append(LOG, f"{time.strftime('%Y-%m-%d %H:%M:%S')}  {line}".encode(errors="replace"))

    def _append(self, name: str, line: bytes) -> None:
        left = bytearray(line + b"\n")

        def write() -> None:
            with explained("write", self._run / name), (self._run / name).open("ab", 0) as file:
                while left:
                    del left[: file.write(left)]

        self.writer.submit(write)

    def _name(self, rank: int) -> str:
        return f"rank {rank} on {self._hosts[rank]}"

    def tick(self, server: Server) -> None:
        if self.utilization.seconds >= LOAD_SECONDS:
            self._write_load(server)

    def _write_load(self, server: Server) -> None:
        in_force = {"tau": server.ledger.tau, "overlap": server.overlaps}
        self.event("load", seconds=server.train_seconds, **in_force, **self.utilization.fields())
        self.utilization = Utilization(self._speakers)

    def _committed(self, commit: Committed) -> None:
        self._worker_samples[commit.push.rank] += commit.push.samples
        self._gpu_seconds += commit.push.gpu_seconds
        if not commit.push.samples + commit.push.skipped:  # its loop has been left
            return
        recent, whole = self._since_event, self._since_line
        recent.add(commit)
        whole.add(commit)
        ends_epoch, self._epochs = int(commit.epochs) > self._epochs, int(commit.epochs)
        ends_epoch |= commit.steps == self._all_steps and commit.steps > self._steps
        is_first, self._steps = self._worker_samples.total() == commit.push.samples, commit.steps
        if ends_epoch or is_first or recent.seconds >= EVENT_SECONDS:
            self._since_event = _Interval(commit.seconds)
            title, loss, *_, left = self._state(commit, recent)  # all would leave the bar no room
            logged = recent.means()
            self._console.bar(self._share(commit), title, f"{loss}  {left}")
            self.event(
                "progress",
                epochs=commit.epochs,
                step=commit.steps,
                samples=commit.samples,
                seconds=commit.seconds,
                loss=logged.pop("loss", None),
                lr=commit.push.rate,
                samples_per_second=recent.samples / recent.seconds,
                **({"logged": logged} if logged else {}),
            )
        if ends_epoch or whole.seconds >= LINE_SECONDS:
            self._since_line = _Interval(commit.seconds)
            self.say("  ".join(self._state(commit, whole)))

    def _share(self, commit: Committed) -> float:
        steps = self._all_steps
        return commit.steps / steps if steps else commit.epochs / self._all_epochs

    def _state(self, commit: Committed, interval: _Interval) -> tuple[str, ...]:
        left = commit.seconds * (1 / (self._share(commit) or 1) - 1)
        speed = interval.samples / interval.seconds
        means = interval.means()
        loss = f"loss {figure(means.pop('loss'))}  " if "loss" in means else ""
        return (
            f"step {commit.steps:,}/{self._all_steps:,}"
            if self._all_steps
            else f"epoch {commit.epochs:.1f}/{self._all_epochs}",
            f"{loss}{speed:,.0f} samples/s",
            *(printable(f"{name} {value:.4g}") for name, value in means.items()),
            *self._arithmetic(speed),
            f"{duration(left)} left",
        )

    def _arithmetic(self, samples_per_second: float) -> list[str]:
        """Of a user's own loop it is not known."""
        rate = samples_per_second * self._flops_per_sample
        return [f"{flop_rate(rate)} {self._precision}"] if self._flops_per_sample else []

    def _evaluated(self, result: Evaluated) -> None:
        snapshot = result.snapshot
        self.event(
            "evaluation",
            split=result.split,
            exchanges=snapshot.number,
            epochs=snapshot.epochs,
            step=snapshot.steps,
            best=result.is_best,
            metrics=result.metrics,
            examples=[{"true": truth, "decoded": guess} for truth, guess in result.examples],
        )
        when = f"step {snapshot.steps:,}" if self._all_steps else f"epoch {snapshot.epochs:.1f}"
        title = f"{result.split} at {when}"
        self.say(
            f"{title}  {metrics_line(result.metrics, self._criterion)}{'  best' * result.is_best}"
        )
        for truth, guess in result.examples:
            self.say(printable(f"    true     {truth}"), printable(f"    decoded  {guess}"))
        for line in detail_lines(result.metrics):
            self._log(line)

    def finish(self, server: Server, script: dict[str, Any]) -> dict[str, Any]:
        """`script` is what the summary says of a user's own loop."""
        stopped_early, more = not server.ledger.is_complete, dict(script)
        if stopped_early and server.left_by:
            more["left_by"] = server.left_by
            self.say(f"stopped early: {self._name(server.left_by)} left its loop")
        elif stopped_early and server.scoring.is_stopped:
            self.say("stopped early, as was asked after a validation")
        elif stopped_early:
            self.say(f"stopped early: {server.scoring.scores_without_gain} scores brought no gain")
        if server.skipped:
            self.say(
                f"Warning: {server.skipped:,} samples do not count as trained, as the loop made no "
                "backward pass on their batches, or logged a loss that is not finite."
            )
        test, best = server.scoring.latest.get("test"), server.scoring.best
        if not script and (scored := test or best) and _is_no_better_than_constant(scored.metrics):
            self._warnings.append(
                f"on the {'test' if test else 'validation'} data, the model does no better than "
                "one answer for all. Try another optimizer.lr, or more epochs."
            )
            self.say(f"Warning: {self._warnings[-1]}")
        summary = self._summarise(
            server, "finished", exit_status=0, stopped_early=stopped_early, **more
        )
        for line in detail_lines(summary.get("test") or summary.get("valid") or {}):
            self._console.line(line)
        speed = summary["samples_per_second"]
        rates = ", ".join([f"{speed:,.0f} a second", *self._arithmetic(speed)])
        self.say(
            f"finished: {server.samples:,} samples in {server.train_seconds:.1f} s "
            f"({rates}). The run is in {self._run}"
        )
        return summary

    def end_early(self, server: Server, ending: Failed) -> None:
        stopped = ending.exit_status == Interrupted.exit_status
        status = "interrupted" if stopped else "failed"
        fault = server.fault if stopped and not server.interruption else None
        self._summarise(
            server, status, exit_status=ending.exit_status, error=ending.text, fault=fault
        )
        self._log(f"{status}: {ending.text}")

    def _summarise(self, server: Server, status: str, **more: Any) -> dict[str, Any]:
        speed = server.samples / max(server.train_seconds, 1e-9)
        summary = {
            "version": VERSION,
            "status": status,
            "workers": len(self._workers),
            **self._exchange,
            "device": self._device,
            "precision": self._precision,
            "samples": server.samples,
            "skipped_samples": server.skipped,
            "epochs": float(server.ledger.epochs_committed),
            "steps": server.ledger.clock.step,
            "exchanges": server.exchanges,
            "exchanged_bytes": server.exchanged_bytes,
            "train_seconds": server.train_seconds,
            "samples_per_second": speed,
            "flops_per_second": speed * self._flops_per_sample or None,
            "worker_samples": {str(r): self._worker_samples[r] for r in self._workers},
            "lost_ranks": sorted(server.membership.lost),
            **({"warnings": self._warnings} if self._warnings else {}),
            **more,
        }
        seconds = server.train_seconds - self._earlier_seconds
        if self._device == "cuda" and self._gpu_seconds and seconds:
            summary["gpu_busy"] = self._gpu_seconds / len(self._workers) / seconds
        if best := server.scoring.best:
            summary |= {"best_epoch": best.snapshot.epochs, "best_step": best.snapshot.steps}
            summary["valid"] = best.metrics
        if status == "finished" and "test" in server.scoring.latest:
            summary["test"] = server.scoring.latest["test"].metrics
        summary[SEAL] = checksum_of(summary)

        def write() -> None:
            with written_whole(self._run / SUMMARY) as draft:
                draft.write_bytes(msgspec.json.format(msgspec.json.encode(summary)) + b"\n")

        self._summary_writer.submit(write)
        self._summary_writer.finish()
        self._write_load(server)
        self.event("end", status=status, samples=server.samples, **more)
        return summary

"""Turns what the server does into the display, the log, the events, the models and the summary."""

import os
from collections import Counter
from collections.abc import Sequence
from importlib.metadata import version
from typing import Any

import msgspec

from hpcdl.checkpoint.model import Model
from hpcdl.checkpoint.run_dir import RunFolder
from hpcdl.easgd.actions import Committed, Lost, Report, Returned
from hpcdl.easgd.messages import Failed, Incoming, Push, Scored, replies_in
from hpcdl.easgd.scaling_rules import Pace, shortage
from hpcdl.easgd.scoring import CentreSnapshot, Evaluated
from hpcdl.easgd.server import Server
from hpcdl.errors import Interrupted
from hpcdl.monitor.console import (
    Display,
    confusion_lines,
    duration,
    flop_rate,
    metrics_line,
    printable,
)
from hpcdl.monitor.records import VERSION
from hpcdl.monitor.utilization import Load
from hpcdl.training.devices import Placement, describe_placements
from hpcdl.training.job import Job

EVENT_SECONDS = 1.0
LOAD_SECONDS = 5.0
LINE_SECONDS = 30.0  # and one at each epoch's end


class _Interval:
    """The mean loss and speed since it began."""

    def __init__(self, seconds: float = 0.0) -> None:
        self.began, self.samples, self._loss = seconds, 0, 0.0

    def add(self, commit: Committed) -> None:
        self.samples += commit.push.samples
        self._loss += commit.push.loss * commit.push.samples
        self.seconds = max(commit.seconds - self.began, 1e-9)

    @property
    def loss(self) -> float:
        return self._loss / self.samples


def _crew_line(job: Job, pace: Pace) -> str:
    easgd, leaders = job.config.easgd, len(job.teams)
    if len(job.workers) == 1:
        return "1 worker, which the centre copies"
    facts = [
        f"{len(job.workers)} workers"
        + f" under {leaders} leader{'s' * (leaders > 1)}" * bool(leaders),
        f"{easgd.mode} EASGD",
        f"tau {pace.tau}" + f" to {pace.longest_tau}" * (pace.longest_tau > pace.tau),
        f"alpha {job.alpha:.3g}",
        {True: "overlapped", None: "overlapped if they wait", False: ""}[pace.overlap],
        f"in {easgd.wire}" * (easgd.wire != "float32"),
    ]
    return ", ".join(filter(None, facts))


def _common(values: set[str]) -> str:
    return values.pop() if len(values) == 1 else "mixed"


class Reporter:
    def __init__(
        self, job: Job, placements: Sequence[Placement], folder: RunFolder, display: Display
    ) -> None:
        self._job, self._placements = job, placements
        self._folder, self._display = folder, display
        self._worker_samples: Counter[int] = Counter()
        self._hosts = {each.rank: each.host for each in placements}
        self.load = Load(list(self._hosts))
        trainers = [each for each in placements if each.rank != job.tester]
        self._device = _common({each.device for each in trainers})
        self._precision = _common({each.precision for each in trainers})
        self._flops_per_sample = job.flops_per_sample()
        self._gpu_seconds = 0.0
        self._notices: set[str] = set()

    def say(self, *lines: str) -> None:
        for line in lines:
            self._display.line(line)
            self._folder.log(line)

    def start(self, server: Server) -> None:
        self._epochs = int(server.ledger.epochs_committed)
        self._earlier_seconds = server.train_seconds
        self._since_event = _Interval(server.train_seconds)
        self._since_line = _Interval(server.train_seconds)
        if server.scoring.best:  # the file may be from after the checkpoint
            self._save("best", server.scoring.best.snapshot)
        job, pace = self._job, self._job.pace()
        sizes = {"train": job.train.samples} | {k: v.samples for k, v in job.scored.items()}
        rate = f"rate {pace.lr:.3g}, warm-up {pace.warmup:.3g} of the run"
        if (pace.lr, pace.warmup) != (job.config.optimizer.lr, job.config.schedule.warmup):
            rate += f", scaled up since schedule.tuned_for is {job.config.schedule.tuned_for}"
        notices = filter(None, [*job.notices, shortage(pace, len(job.workers))])
        self._folder.event(
            "start",
            version=VERSION,
            hpcdl=version("hpcdl"),
            datasets={"train": job.train.path} | {k: v.path for k, v in job.scored.items()},
            samples=sizes,
            epochs=job.config.train.epochs,
            slurm_job=os.environ.get("SLURM_JOB_ID"),
            from_epoch=float(server.ledger.epochs_committed),
            alpha=job.alpha,
            **pace._asdict(),
            tester=job.tester,
            teams={str(leader): team for leader, team in job.teams.items()},
            ranks=[msgspec.structs.asdict(each) for each in self._placements],
        )
        self.say(
            *job.design.architecture().describe(),
            "",
            "samples: " + ", ".join(f"{name} {count:,}" for name, count in sizes.items()),
            _crew_line(job, pace) + (f"; rank {job.tester} tests" if job.tester else ""),
            rate,
            *describe_placements(self._placements),
            *(printable(f"Note: {notice}") for notice in notices),
        )

    def report(self, report: Report) -> None:
        match report:
            case Committed():
                self._committed(report)
            case Evaluated():
                self._evaluated(report)
            case Lost(rank, how):
                self._folder.event("lost", rank=rank, how=how)
                self.say(f"Warning: {self._name(rank)} {how}. What it was leased is taken back.")
            case Returned(rank):
                self._folder.event("returned", rank=rank)
                self.say(f"{self._name(rank)} is back. Its late work is dropped, and it goes on.")

    def heard(self, message: Incoming) -> None:
        self.load.add(message)
        for reply in replies_in(message):
            for notice in reply.notices if isinstance(reply, Push | Scored) else ():
                if notice not in self._notices:
                    self._notices.add(notice)
                    self.say(f"Note: on {self._name(reply.rank)}, {notice}")

    def _name(self, rank: int) -> str:
        return f"rank {rank} on {self._hosts[rank]}"

    def tick(self, server: Server) -> None:
        if self.load.seconds >= LOAD_SECONDS:
            self._write_load(server)

    def _write_load(self, server: Server) -> None:
        in_force = {"tau": server.ledger.tau, "overlap": server.dealer.overlaps}
        self._folder.event("load", seconds=server.train_seconds, **in_force, **self.load.fields())
        self.load = Load(list(self._hosts))

    def _committed(self, commit: Committed) -> None:
        self._worker_samples[commit.push.rank] += commit.push.samples
        self._gpu_seconds += commit.push.gpu_seconds
        recent, whole = self._since_event, self._since_line
        recent.add(commit)
        whole.add(commit)
        ends_epoch, self._epochs = int(commit.epochs) > self._epochs, int(commit.epochs)
        is_first = self._worker_samples.total() == commit.push.samples
        if ends_epoch or is_first or recent.seconds >= EVENT_SECONDS:
            self._since_event = _Interval(commit.seconds)
            self._display.bar(
                commit.epochs / self._job.config.train.epochs, *self._state(commit, recent)
            )
            self._folder.event(
                "progress",
                epochs=commit.epochs,
                samples=commit.samples,
                seconds=commit.seconds,
                loss=recent.loss,
                lr=commit.push.rate,
                samples_per_second=recent.samples / recent.seconds,
            )
        if ends_epoch or whole.seconds >= LINE_SECONDS:
            self._since_line = _Interval(commit.seconds)
            self.say("  ".join(self._state(commit, whole)))

    def _state(self, commit: Committed, interval: _Interval) -> tuple[str, str]:
        epochs = self._job.config.train.epochs
        left = commit.seconds * (epochs / commit.epochs - 1)
        speed = interval.samples / interval.seconds
        return (
            f"epoch {commit.epochs:.1f}/{epochs}",
            f"loss {interval.loss:.4f}  {speed:,.0f} samples/s  {self._arithmetic(speed)}  "
            f"{duration(left)} left",
        )

    def _arithmetic(self, samples_per_second: float) -> str:
        return f"{flop_rate(samples_per_second * self._flops_per_sample)} {self._precision}"

    def _evaluated(self, result: Evaluated) -> None:
        snapshot = result.snapshot
        self._folder.event(
            "evaluation",
            split=result.split,
            exchanges=snapshot.number,
            epochs=snapshot.epochs,
            best=result.is_best,
            metrics=result.metrics,
            examples=[{"true": truth, "decoded": guess} for truth, guess in result.examples],
        )
        title = f"{result.split} at epoch {snapshot.epochs:.1f}"
        self.say(f"{title}  {metrics_line(result.metrics)}{'  best' * result.is_best}")
        for truth, guess in result.examples:
            self.say(printable(f"    true     {truth}"), printable(f"    decoded  {guess}"))
        for line in confusion_lines(result.metrics):
            self._folder.log(line)
        if result.is_best:
            self._save("best", snapshot)

    def finish(self, server: Server) -> dict[str, Any]:
        assert server.final
        self._save("final", server.final)
        if not server.scoring.best:
            self._save("best", server.final)
        self._folder.wait_for_saves()
        stopped_early = server.final.epochs < self._job.config.train.epochs
        summary = self._summarise(server, "finished", exit_status=0, stopped_early=stopped_early)
        if stopped_early:
            self.say(f"stopped early: {server.scoring.scores_without_gain} scores brought no gain")
        for line in confusion_lines(summary.get("test") or summary.get("valid") or {}):
            self._display.line(line)
        speed = summary["samples_per_second"]
        self.say(
            f"finished: {server.samples:,} samples in {server.train_seconds:.1f} s "
            f"({speed:,.0f} a second, {self._arithmetic(speed)}). The run is in {self._folder.path}"
        )
        return summary

    def end_early(self, server: Server, ending: Failed) -> None:
        """Keeps the centre, which is always finite, under a name that no command takes unasked."""
        stopped = ending.exit_status == Interrupted.exit_status
        status = "interrupted" if stopped else "failed"
        fault = server.fault if stopped and not server.interruption else None
        self._summarise(
            server, status, exit_status=ending.exit_status, error=ending.text, fault=fault
        )
        self._folder.log(f"{status}: {ending.text}")
        self._save("last", server.snapshot())
        self._folder.wait_for_saves()

    def _save(self, name: str, snapshot: CentreSnapshot) -> None:
        model = Model(self._job.design, snapshot.state, snapshot.epochs, snapshot.samples)
        self._folder.save_model(name, model)

    def _summarise(self, server: Server, status: str, **more: Any) -> dict[str, Any]:
        speed = server.samples / max(server.train_seconds, 1e-9)
        summary = {
            "version": VERSION,
            "status": status,
            "workers": len(self._job.workers),
            "device": self._device,
            "precision": self._precision,
            "samples": server.samples,
            "epochs": float(server.ledger.epochs_committed),
            "exchanges": server.exchanges,
            "train_seconds": server.train_seconds,
            "samples_per_second": speed,
            "flops_per_second": speed * self._flops_per_sample,
            "worker_samples": {str(r): self._worker_samples[r] for r in self._job.workers},
            "lost_ranks": sorted(server.roll.lost),
            **more,
        }
        if self._device == "cuda" and (seconds := server.train_seconds - self._earlier_seconds):
            summary["gpu_busy"] = self._gpu_seconds / len(self._job.workers) / seconds
        if best := server.scoring.best:
            summary |= {"best_epoch": best.snapshot.epochs, "valid": best.metrics}
        if status == "finished" and "test" in server.scoring.latest:
            summary["test"] = server.scoring.latest["test"].metrics
        self._folder.write_summary(summary)
        self._write_load(server)
        self._folder.event("end", status=status, samples=server.samples, **more)
        return summary

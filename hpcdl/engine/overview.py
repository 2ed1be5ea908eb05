"""What a run tells of its job as it starts: in its first lines, and in its start event."""

from collections.abc import Sequence
from typing import Any

from hpcdl.easgd.outer import Outer
from hpcdl.easgd.rounds import ElasticRounds, Rounds, outer_rate
from hpcdl.easgd.scaling_rules import ScaledSettings, shortage
from hpcdl.engine.job import Job
from hpcdl.monitor.utilization import Placement, describe_placements
from hpcdl.text import printable


def start_event(job: Job) -> dict[str, Any]:
    """Its fields, which docs/formats.md lists."""
    fields = job.scaled_settings()._asdict()
    strategy, parts = fields.pop("strategy"), [("train", job.train), *job.scored.items()]
    outer = None
    if isinstance(strategy, Outer | Rounds) and not isinstance(strategy, ElasticRounds):
        outer = {"lr": strategy.lr or outer_rate(len(job.workers)), "momentum": strategy.momentum}
    return fields | {
        **({"lr": None, "warmup": None} if job.script else {}),
        "datasets": {name: part.path for name, part in parts if part.path},
        "samples": {name: part.samples for name, part in parts if part.samples},
        "of_steps": job.config.train.steps,
        "from_step": job.position.step,
        **job.choice()._asdict(),
        "alpha": getattr(strategy, "alpha", 1.0),
        "outer": outer,
        "metric": job.config.validation.metric,
        "tester": job.tester,
        "warnings": job.warnings,
        **({"groups": job.groups} if job.groups else {}),
        "teams": {str(leader): workers for leader, workers in job.node_workers.items()},
    }


def first_lines(job: Job, placements: Sequence[Placement]) -> list[str]:
    scaled = job.scaled_settings()
    sizes = {name: f"{count:,}" for name, count in start_event(job)["samples"].items()}
    if job.is_endless:
        sizes["train"] = "without end"
    notices = filter(None, [*job.notices, shortage(scaled, len(job.workers))])
    return [
        *job.model_table,
        "",
        "samples: " + ", ".join(f"{name} {count}" for name, count in sizes.items()),
        _workers_line(job, scaled) + (f"; rank {job.tester} tests" if job.tester else ""),
        *([] if job.script else [_rate_line(job, scaled)]),
        *describe_placements(placements),
        *(printable(f"Note: {notice}") for notice in notices),
        *(printable(f"Warning: {warning}") for warning in job.warnings),
    ]


def _rate_line(job: Job, scaled: ScaledSettings) -> str:
    config, line = job.config, f"rate {scaled.lr:.3g}, warm-up {scaled.warmup:.3g} of the run"
    if scaled.lr < config.optimizer.lr:
        return f"{line}, held down by optimizer.lr_per_target"
    if (scaled.lr, scaled.warmup) != (config.optimizer.lr, config.schedule.warmup):
        return f"{line}, scaled up since schedule.tuned_for is {config.schedule.tuned_for}"
    return line


def _workers_line(job: Job, scaled: ScaledSettings) -> str:
    (mode, wire, reason), count = job.choice(), len(job.workers)
    if count == 1:
        return f"1 group of {job.group_size}" if job.groups else "1 worker, which the centre copies"
    workers = f"{count} groups of {job.group_size}" if job.groups else f"{count} workers"
    tau = f"tau {scaled.tau}"
    if leaders := len(job.node_workers):
        workers += f" under {leaders} leaders" if leaders > 1 else " under 1 leader"
    if scaled.longest_tau > scaled.tau:
        tau += f" to {scaled.longest_tau}"
    settings = scaled.strategy.describe(count)
    if mode == "gradients":
        facts = [workers, f"gradients {settings}"]
    else:
        facts = [workers, mode if mode == "rounds" else f"{mode} EASGD", tau, settings]
    if scaled.overlap is not False:
        facts.append("overlapped" if scaled.overlap else "overlapped if they wait")
    if wire != "float32":
        facts.append(f"in {wire}")
    return ", ".join([*facts, f"since {reason}"] if reason else facts)

"""What a run tells of its job as it starts: in its first lines, and in its start event."""

from collections.abc import Sequence
from typing import Any

from hpcdl.easgd.outer import Outer
from hpcdl.easgd.scaling_rules import ScaledSettings, shortage
from hpcdl.engine.job import Job
from hpcdl.monitor.utilization import Placement, describe_placements
from hpcdl.text import printable


def start_event(job: Job) -> dict[str, Any]:
    """Its fields, which docs/formats.md lists."""
    fields = job.scaled_settings()._asdict()
    strategy, parts = fields.pop("strategy"), [("train", job.train), *job.scored.items()]
    is_outer = isinstance(strategy, Outer)
    return fields | {
        **({"lr": None, "warmup": None} if job.script else {}),
        "datasets": {name: part.path for name, part in parts if part.path},
        "samples": {name: part.samples for name, part in parts if part.samples},
        "alpha": strategy.alpha,
        "outer": {"lr": strategy.lr, "momentum": strategy.momentum} if is_outer else None,
        "metric": job.config.validation.metric,
        "tester": job.tester,
        "warnings": job.warnings,
        "teams": {str(leader): workers for leader, workers in job.node_workers.items()},
    }


def first_lines(job: Job, placements: Sequence[Placement]) -> list[str]:
    scaled, sizes = job.scaled_settings(), start_event(job)["samples"]
    notices = filter(None, [*job.notices, shortage(scaled, len(job.workers))])
    return [
        *job.model_table,
        "",
        "samples: " + ", ".join(f"{name} {count:,}" for name, count in sizes.items()),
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
    easgd, leaders = job.config.easgd, len(job.node_workers)
    if len(job.workers) == 1:
        return "1 worker, which the centre copies"
    workers, tau = f"{len(job.workers)} workers", f"tau {scaled.tau}"
    if leaders:
        workers += f" under {leaders} leaders" if leaders > 1 else " under 1 leader"
    if scaled.longest_tau > scaled.tau:
        tau += f" to {scaled.longest_tau}"
    facts = [workers, f"{easgd.mode} EASGD", tau, scaled.strategy.describe()]
    if scaled.overlap is not False:
        facts.append("overlapped" if scaled.overlap else "overlapped if they wait")
    if easgd.wire != "float32":
        facts.append(f"in {easgd.wire}")
    return ", ".join(facts)

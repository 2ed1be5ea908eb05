"""`hpcdl status`: how a run is doing, according to its folder and Slurm's queue."""

import time
from pathlib import Path
from typing import Any

from hpcdl.checkpoint.lock import is_alive
from hpcdl.checkpoint.run_dir import checkpoint_paths
from hpcdl.cluster.slurm import Queued, queued_jobs
from hpcdl.errors import UserError
from hpcdl.monitor.console import duration, metrics_line
from hpcdl.monitor.records import is_run, read_events, read_summary
from hpcdl.monitor.utilization import server_busy
from hpcdl.study.folder import is_scored, is_study, read_study
from hpcdl.study.trials import Trials, is_sweep, read_sweep, read_winner, trial_folder
from hpcdl.text import aligned, printable

SHARES = ("compute", "data", "score")
ADVICE = {"killed": "Run it again with --resume to continue from its last checkpoint."}


def status_of(run: Path) -> dict[str, Any]:
    """The status of a run, a study or a sweep, as `hpcdl status --json` prints it."""
    if is_sweep(run):
        return _status_of_sweep(run)
    if is_study(run):
        return _status_of_study(run)
    alive = is_alive(run)  # checked first, so a run that ends meanwhile has its summary
    summary = read_summary(run) or {}
    finished = summary.get("status") == "finished"
    jobs = [] if alive or finished else queued_jobs(run)
    if jobs:
        state = "starting" if jobs[0].state == "RUNNING" else "queued"
    elif is_run(run):
        state = _state(alive, summary)
    elif alive:
        state = "starting"
    else:
        raise UserError(f"{run} is not a run's folder, and no job in the queue will write it.")
    status = {"state": state, "slurm_job": jobs[0].id if jobs else None}
    if error := summary.get("error"):
        status["error"] = error
    return status | _progress(run) if is_run(run) else status


def _state(alive: bool, summary: dict[str, Any]) -> str:
    return summary.get("status") or ("training" if alive else "killed")


def _status_of_study(study: Path) -> dict[str, Any]:
    jobs, runs = queued_jobs(study), {}
    for run in read_study(study).runs(study):
        state = _state(is_alive(run), read_summary(run) or {}) if is_run(run) else "not begun"
        runs[run.name] = "not scored" if state == "finished" and not is_scored(run) else state
    states = set(runs.values())
    return _status_of_runs(runs, jobs, "training" in states, is_done=states == {"finished"})


def _status_of_sweep(sweep: Path) -> dict[str, Any]:
    alive, jobs, trials = is_alive(sweep), queued_jobs(sweep), Trials(sweep)
    runs: dict[str, str] = {}
    for number in range(read_sweep(sweep).trials):
        run, trial = trial_folder(sweep, number), trials.get(number)
        state = trial.state if trial else "not begun"
        runs[run.name] = "training" if state == "unfinished" and is_alive(run) else state
    is_done = bool(read_winner(sweep)) and not {"unfinished", "not begun"} & {*runs.values()}
    return _status_of_runs(runs, jobs, alive, is_done)


def _status_of_runs(
    runs: dict[str, str], jobs: list[Queued], is_training: bool, is_done: bool
) -> dict[str, Any]:
    if is_training:
        state = "training"
    elif is_done:
        state = "finished"
    else:
        state = "queued" if jobs else "unfinished"
    job = jobs[0].id.partition("_")[0] if jobs else None  # without the array's task
    return {"state": state, "slurm_job": job, "runs": runs}


def _progress(run: Path) -> dict[str, Any]:
    events = read_events(run)
    starts = [index for index, each in enumerate(events) if each["event"] == "start"]
    if not starts:
        return {}
    start, recent = events[starts[-1]], events[starts[-1] :]
    newest = {each["event"]: each for each in recent}
    progress = newest.get("progress", {})
    epochs = progress.get("epochs", start["from_epoch"])
    best = [each for each in events if each["event"] == "evaluation" and each["best"]]
    checkpoints = checkpoint_paths(run)
    loads = [each for each in recent if each["event"] == "load"]
    trained = [each for each in loads if any(worker["samples"] for worker in each["workers"])]
    # The last interval of a run that has ended is very short, or has only scoring in it.
    load = loads[-1:] if "end" not in newest else trained[-2:]
    step, of_steps = progress.get("step", start.get("from_step")), start.get("of_steps")
    share = step / of_steps if of_steps else epochs / start["epochs"]
    seconds_left = progress["seconds"] * (1 / share - 1) if progress and share else None
    unit = "step" if of_steps else "epochs"
    return {
        "starts": len(starts),
        "epochs": epochs,
        "of_epochs": start["epochs"],
        **({"step": step, "of_steps": of_steps} if of_steps else {}),
        "samples": newest.get("end", progress).get("samples"),
        "loss": progress.get("loss"),
        "seconds_left": seconds_left,
        "seconds_since_news": time.time() - recent[-1]["time"],
        "best": {key: best[-1][key] for key in (unit, "metrics")} if best else None,
        "checkpoint": str(checkpoints[0]) if checkpoints else None,
        **({"slurm_job": start["slurm_job"]} if start["slurm_job"] and "end" not in newest else {}),
        **(_rates(start, recent, load) if load else {}),
    }


def _rates(
    start: dict[str, Any], events: list[dict[str, Any]], loads: list[dict[str, Any]]
) -> dict[str, Any]:
    seconds = sum(each["interval"] for each in loads)
    last_event = {each["rank"]: each["event"] for each in events if "rank" in each}
    workers = []
    places = {each["rank"]: each for each in start["ranks"]}
    for index, place in enumerate(places[each["rank"]] for each in loads[0]["workers"]):
        mine = [each["workers"][index] for each in loads]
        workers.append(
            {
                **{key: place[key] for key in ("rank", "host", "device")},
                "lost": last_event.get(place["rank"]) == "lost",
                "samples_per_second": sum(each["samples"] for each in mine) / seconds,
                **{key: sum(each[f"{key}_seconds"] for each in mine) / seconds for key in SHARES},
                "distance": mine[-1]["distance"],
            }
        )
    in_force: dict[str, Any] = {
        key: loads[-1][key] for key in ("tau", "overlap") if key in loads[-1]
    }
    return {"server_busy": server_busy(loads), **in_force, "workers": workers}


def describe(status: dict[str, Any]) -> list[str]:
    state, job = status["state"], status["slurm_job"]
    facts = {"state": state + (f", Slurm job {job}" if job else "")}
    if reason := status.get("error") or ADVICE.get(state):
        facts["note"] = reason
    if "epochs" in status:
        parts = [f"epoch {status['epochs']:.2f}/{status['of_epochs']}"]
        if "step" in status:
            parts = [f"step {status['step']:,}/{status['of_steps']:,}"]
        if status["seconds_left"] is not None:
            parts.append(f"{status['samples']:,} samples")
            if status["loss"] is not None:
                parts.append(f"loss {status['loss']:.4f}")
            if state == "training":
                parts.append(f"{duration(status['seconds_left'])} left")
        facts["progress"] = "  ".join(parts)
        facts["starts"] = (
            f"{status['starts']}, last event {duration(status['seconds_since_news'])} ago"
        )
        if best := status["best"]:
            when = f"step {best['step']:,}" if "step" in best else f"epoch {best['epochs']:.1f}"
            facts["best"] = f"at {when}  {metrics_line(best['metrics'])}"
        facts["checkpoint"] = status["checkpoint"] or "none"
    if "server_busy" in status:
        facts["server"] = f"{status['server_busy']:.0%} busy"
    if "tau" in status:
        facts["exchanges"] = f"tau {status['tau']}" + (", overlapped" if status["overlap"] else "")
    lines = [printable(f"{name:<12}{text}") for name, text in facts.items()]
    lines += [f"  {name}  {state}" for name, state in status.get("runs", {}).items()]
    return lines + (["", *_worker_table(status["workers"])] if "workers" in status else [])


def _worker_table(workers: list[dict[str, Any]]) -> list[str]:
    rows = [["rank", "host", "device", "samples/s", *SHARES, "waiting", "distance"]]
    for each in workers:
        shares = [min(each[key], 1) for key in SHARES]
        rows.append(
            [
                *(printable(str(each[key])) for key in ("rank", "host", "device")),
                "lost" if each["lost"] else f"{each['samples_per_second']:,.0f}",
                *(f"{share:.0%}" for share in (*shares, max(0, 1 - sum(shares)))),
                "" if each["distance"] is None else f"{each['distance']:.3g}",
            ]
        )
    return aligned(rows)

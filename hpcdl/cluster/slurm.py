"""Calls Slurm's commands, and reads and writes its formats for times and options."""

import hashlib
import os
import re
import shutil
import subprocess
import time
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from hpcdl.errors import HpcdlError, UserError
from hpcdl.launch.preemption import received, slurm_environment
from hpcdl.monitor.records import is_run, read_events

TIMEOUT_SECONDS = 120
SHORT_TIMEOUT_SECONDS = 15  # for a job that is about to end
REQUEUE_TRIES, RETRY_SECONDS = 5, 3.0  # a busy controller drops calls
IDLE_STARTS = 4  # this many starts in a row without progress mean that the time limit is too short
UNITS = {"d": 86400, "h": 3600, "m": 60, "s": 1}


class Queued(NamedTuple):
    id: str
    state: str  # such as PENDING or RUNNING


def call(*command: str, text: str = "", seconds: int = TIMEOUT_SECONDS) -> str:
    if not shutil.which(command[0]):
        raise UserError(f"{command[0]} is not on PATH. Run this on the cluster's login node.")
    try:
        result = subprocess.run(
            command,
            input=text,
            env=slurm_environment(),
            capture_output=True,
            errors="surrogateescape",
            timeout=seconds,
        )
    except subprocess.TimeoutExpired as error:
        raise HpcdlError(f"{command[0]} did not answer within {seconds} s.") from error
    if result.returncode:
        raise UserError(f"{command[0]} failed: {' '.join(result.stderr.split())}")
    return result.stdout or result.stderr


def parse_time(text: str) -> int:
    """Converts a time in one of Slurm's formats, or one like 1h30m, to seconds."""
    if re.fullmatch(r"( ?\d+ ?[dhms])+", text.lower()):
        parts = re.findall(r"(\d+) ?(.)", text.lower())
        return sum(int(count) * UNITS[unit] for count, unit in parts)
    if not re.fullmatch(r"(\d+-)?\d+(:\d+){0,2}", text):
        raise UserError(f"--time {text!r} is not a time such as 90 (minutes), 1:30:00, 2-0 or 4h.")
    counts = re.split("[-:]", text)
    units = "dhms" if "-" in text else "hms" if len(counts) == 3 else "ms"
    return sum(int(count) * UNITS[unit] for count, unit in zip(counts, units, strict=False))


def directive(option: str, value: object = None) -> str:
    """An #SBATCH line. sbatch expands nothing in it, but has quotes and comments of its own."""
    text = option if value is None else f"{option}={value}"
    if not text.isprintable() or "\\" in text:
        raise UserError(
            f"an #SBATCH line cannot carry a line break, control character or backslash: {text!r}"
        )
    name, equals, value = text.partition("=")
    if re.search(r"""[\s"'#]""", value):
        value = '"{}"'.format(value.replace('"', '\\"'))
    return f"#SBATCH {name}{equals}{value}"


def tag(out: Path) -> str:
    """The comment by which a run's jobs are found in the queue."""
    return f"hpcdl-{hashlib.sha256(os.fsencode(out.resolve())).hexdigest()[:16]}"


def queued_jobs(out: Path) -> list[Queued]:
    with suppress(HpcdlError):
        lines = call("squeue", "--me", "--noheader", "--format=%i %T %k").splitlines()
        comment = tag(out)
        return [Queued(*line.split()[:2]) for line in lines if comment in line]
    return []


def mpi_plugins() -> list[str] | None:
    """The values that srun accepts for --mpi, or None if there is no srun to ask."""
    with suppress(HpcdlError):
        return re.findall(r"\w+", call("srun", "--mpi=list"))
    return None


def requeue(run: Path) -> None:
    """Puts this job back in the queue, unless someone has cancelled it."""
    job = os.environ["SLURM_JOB_ID"]
    if "SLURM_ARRAY_TASK_ID" in os.environ:  # one task has the same id as its whole array
        job = "{SLURM_ARRAY_JOB_ID}_{SLURM_ARRAY_TASK_ID}".format_map(os.environ)
    is_running = "SIGTERM" not in received.signals  # a guess, in case squeue fails
    with suppress(HpcdlError):
        state = call(
            "squeue", "--noheader", "--format=%T", f"--jobs={job}", seconds=SHORT_TIMEOUT_SECONDS
        )
        is_running = state.strip() == "RUNNING"
    if not is_running:
        return
    events = read_events(run) if is_run(run) else []
    starts = [each["from_epoch"] for each in events if each["event"] == "start"]
    if starts and starts[-IDLE_STARTS:] == starts[-1:] * IDLE_STARTS:
        raise HpcdlError(
            f"{IDLE_STARTS} starts in a row began at epoch {starts[-1]:.2f}, so the job is not "
            "requeued. Submit it again with --resume and more --time."
        )
    print(f"Requeueing job {job}.", flush=True)
    for _ in range(REQUEUE_TRIES - 1):
        with suppress(HpcdlError):
            call("scontrol", "requeue", job, seconds=SHORT_TIMEOUT_SECONDS)
            return
        time.sleep(RETRY_SECONDS)
    call("scontrol", "requeue", job)

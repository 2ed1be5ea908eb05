"""When a run must stop: on a signal, at its deadline, or shortly before its Slurm job ends."""

import os
import subprocess
import time
from contextlib import suppress

from hpcdl.config import CheckpointSettings
from hpcdl.training.preemption import heard


def slurm_end_time() -> float | None:
    """Slurm gives it in the environment from 23.02 on. Before that, squeue must be asked."""
    if "SLURM_JOB_ID" not in os.environ:
        return None
    with suppress(OSError, ValueError, subprocess.SubprocessError):  # "Unknown" if it has no limit
        return float(
            os.environ.get("SLURM_JOB_END_TIME")
            or subprocess.check_output(
                ["squeue", "--noheader", "--format=%e", f"--jobs={os.environ['SLURM_JOB_ID']}"],
                env=os.environ | {"SLURM_TIME_FORMAT": "%s"},
                stderr=subprocess.DEVNULL,
                timeout=10,
            )
        )
    return None


class Alarm:
    def __init__(self, settings: CheckpointSettings) -> None:
        self._times: dict[str, float] = {}
        if settings.deadline_seconds:
            self._times["its deadline"] = heard.began + settings.deadline_seconds
        if end := slurm_end_time():
            # A short job must still get some work done, or requeueing it would never end.
            margin = min(settings.margin_seconds, (end - time.time()) / 4)
            self._times["the end of its Slurm job"] = end - margin

    def reason(self) -> str | None:
        passed = (name for name, when in self._times.items() if time.time() >= when)
        return heard.names[0] if heard.names else next(passed, None)

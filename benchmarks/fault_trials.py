"""Kills or freezes a random rank at a random moment, from the launch to the exit, in many jobs.

Each is `train -n` or `crossval -n`, in any mode, under the MPI in use. It passes if it ends by
itself with status 0, has committed every sample once, and leaves no process behind.
"""

import shutil
import subprocess
import sys
import tempfile
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import click

from hpcdl.mpi.launcher import mpi_vendor

sys.path.append(str(Path(__file__).parents[1]))
from tests.support import write_small_job
from tests.trials import COMMANDS, Trial


@click.command(help=__doc__)
@click.option("--trials", default=500, show_default=True)
@click.option("--first-seed", default=0)
@click.option("--at-once", default=3, show_default=True)
def main(trials: int, first_seed: int, at_once: int) -> None:
    scratch = Path(tempfile.mkdtemp())
    data = write_small_job(scratch)

    def timed(command: str) -> float:
        began = time.monotonic()
        Trial(command, "async", "KILL", -1, 0).run(data, Path(tempfile.mkdtemp(dir=scratch)), 0)
        return time.monotonic() - began

    def outcome(seed: int) -> tuple[str, str, str]:
        trial, folder = Trial.drawn(seed), scratch / str(seed)
        folder.mkdir()
        try:
            result = trial.run(data, folder, seconds[trial.command])
            shutil.rmtree(folder)
        except (AssertionError, subprocess.TimeoutExpired) as error:
            result = "failed" if isinstance(error, AssertionError) else "hung"
            print(f"{result}: {trial}, in {folder}", flush=True)
        return trial.command, trial.signal, result

    with ThreadPoolExecutor(at_once) as pool:
        seconds = dict(zip(COMMANDS, pool.map(timed, COMMANDS), strict=True))
        counts = Counter(pool.map(outcome, range(first_seed, first_seed + trials)))
    print(f"{mpi_vendor()}, {trials} trials")
    for names, count in sorted(counts.items()):
        print(f"{count:5}", *names)
    if any(result in ("failed", "hung") for *_, result in counts):
        sys.exit(1)
    shutil.rmtree(scratch)


if __name__ == "__main__":
    main()

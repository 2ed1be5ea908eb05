"""Trains `mlp` on Fashion-MNIST with `train -n`, and sends SIGKILL to ranks at random times.

Under Open MPI 5, --victims workers shows ULFM carrying on with no restart.
"""

import json
import os
import random
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import click
from common import FASHION_MNIST, import_fashion_mnist

from hpcdl.monitor.records import EVENTS, read_events

RECORD_PID = """
import os, pathlib
from hpcdl.mpi.launcher import current_launch
if current_launch().size != 1:
    pathlib.Path(__file__).with_name(f"pid{current_launch().rank}").write_text(str(os.getpid()))
"""


def starts(run: Path) -> list[float]:
    events = read_events(run) if (run / EVENTS).exists() else []
    return [each["from_epoch"] for each in events if each["event"] == "start"]


def kill_ranks(job: subprocess.Popen, run: Path, kills: int, victims: range, within: float) -> int:
    """One after each start, `within` so many seconds. Their pids are in files beside the run."""
    draw, sent = random.Random(0), 0
    while sent < kills and job.poll() is None:
        time.sleep(0.02)
        if len(starts(run)) > sent:
            time.sleep(draw.uniform(0, within))
            with suppress(ProcessLookupError):
                os.kill(
                    int(run.with_name(f"pid{draw.choice(victims)}").read_text()), signal.SIGKILL
                )
                sent += 1
    return sent


@click.command(help=__doc__)
@click.option("--data", type=Path, default=FASHION_MNIST, help="The folder of the four IDX files.")
@click.option("--kills", default=20)
@click.option("--ranks", default=3)
@click.option("--victims", type=click.Choice(["any", "workers"]), default="any")
@click.option("--within", default=1.0, help="Seconds after a start in which its kill comes.")
def main(data: Path, kills: int, ranks: int, victims: str, within: float) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        train, test = import_fashion_mnist(data, Path(scratch))
        run, plugin = Path(scratch, "run"), Path(scratch, "pids.py")
        plugin.write_text(RECORD_PID)
        command = [sys.executable, "-m", "hpcdl", "train", "mlp", f"-n{ranks}", f"--out={run}"]
        command += [f"--data={train}", f"--test={test}", f"--plugin={plugin}"]
        command += [f"--restarts={kills}", "--set=checkpoint.every_seconds=0.2"]
        with subprocess.Popen(command, stdout=subprocess.DEVNULL) as trainer:
            sent = kill_ranks(trainer, run, kills, range(victims == "workers", ranks), within)
            trainer.wait(3600)
        summary = json.loads((run / "summary.json").read_text())
        print(f"{sent} kills; starts at epochs {', '.join(f'{each:.2f}' for each in starts(run))}")
        print(
            f"{summary['status']}, exit {trainer.returncode}, {summary['samples']:,} samples, "
            f"accuracy {summary['test']['accuracy']:.4f}, lost ranks {summary['lost_ranks']}"
        )


if __name__ == "__main__":
    main()

"""Jobs with `-n`, in which random ranks are killed or frozen at random moments."""

import os
import random
import signal
import subprocess
import time
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

from hpcdl.mpi.launcher import hpcdl_command
from tests.support import ROOT, summary

MODES, COMMANDS, SIGNALS = (
    ("async", "sync", "hierarchical", "rounds", "gradients"),
    ("train", "crossval"),
    ("KILL", "STOP"),
)
EPOCHS, HANG_SECONDS = 2, 150
DAWDLE = """
import time
from hpcdl.data.batchers import SampleBatcher
def slow(*arguments, plain=SampleBatcher.batch):
    time.sleep(0.12)
    return plain(*arguments)
SampleBatcher.batch = slow
"""


class Trial(NamedTuple):
    command: str
    mode: str
    signal: str
    victim: int
    moment: float  # as a share of an undisturbed job

    @classmethod
    def drawn(cls, seed):
        draw = random.Random(seed)
        command, mode, name = map(draw.choice, (COMMANDS, MODES, SIGNALS))
        return cls(command, mode, name, draw.randrange(3 + (mode == MODES[2])), draw.random())

    def run(self, data, folder, seconds):
        """`seconds` is how long an undisturbed job takes. Returns what happened, or raises."""
        (folder / "dawdle.py").write_text(DAWDLE)
        settings = f"easgd.mode={self.mode}", f"train.epochs={EPOCHS}", "faults.silent_seconds=4"
        command = hpcdl_command(
            *(self.command, data / "small.toml", "--data", data / "train", "--out", folder / "out"),
            *(["--folds=2"] if self.command == "crossval" else ["--test", data / "test"]),
            *(f"-n{3 + (self.mode == MODES[2])}", "--plugin", folder / "dawdle.py"),
            *(f"--set={each}" for each in (*settings, "checkpoint.every_seconds=0.3")),
        )
        has_hit, log = False, folder / "log"
        with _watched(command, folder) as job:
            with suppress(subprocess.TimeoutExpired):
                job.wait(self.moment * seconds)
            while job.poll() is None and not (has_hit := self._strike(folder)):
                time.sleep(0.01)
        runs = [each.parent for each in folder.glob("out/**/summary.json")]
        assert sum(summary(each)["samples"] for each in runs) == EPOCHS * 1001
        assert (folder / "out" / ("predictions.csv" if runs[1:] else "best.h5")).exists()
        if not has_hit:
            return "too late"
        return "restarted" if "Restart" in log.read_text() else "continued"

    def _strike(self, folder):
        for pid in (pid for pid, rank in _ranks(folder).items() if rank == self.victim):
            with suppress(ProcessLookupError):
                os.kill(pid, getattr(signal, f"SIG{self.signal}"))
                return True
        return False


def group_trial(seed, folder, faults=3):
    """Two groups of two. Returns the mode, each fault that hit a rank, and whether it restarted."""
    from tests.torch import counting

    draw, hits, struck = random.Random(seed), [], set()
    mode, how = draw.choice(["gradients", "rounds", "sync", "async"]), draw.choice(["ddp", "fsdp"])
    settings = f"easgd.mode={mode}", "easgd.tau=2", "faults.silent_seconds=4"
    command = hpcdl_command("run", "-n5", "--group-size=2", *(f"--set={e}" for e in settings))
    command.append("--restarts=9")  # on a crowded machine, an import can outlast so short a limit

    def logged():
        return sum(each.stat().st_size for each in folder.glob("out/events.jsonl"))

    with _watched([*command, counting.__file__, folder / "out", how], folder) as job:
        while len(hits) < faults and job.poll() is None:
            # Most faults wait for training, or nearly all would fall into the imports.
            size, waits = logged(), draw.random() < 0.7
            deadline = time.monotonic() + waits * HANG_SECONDS
            while logged() == size and job.poll() is None and time.monotonic() < deadline:
                time.sleep(0.02)
            time.sleep(draw.uniform(0, 3 if waits or hits else 15))
            if pids := sorted(_ranks(folder).keys() - struck):
                pid, name = draw.choice(pids), draw.choice(SIGNALS)
                with suppress(ProcessLookupError):
                    os.kill(pid, getattr(signal, f"SIG{name}"))
                    struck.add(pid)
                    hits.append(name)
    assert summary(folder / "out")["samples"] == counting.SAMPLES and (folder / "out-done").exists()
    counting.check(folder / "out")
    return mode, hits, "Restart" in (folder / "log").read_text()


@contextmanager
def _watched(command, folder):
    """After the block, the job must succeed by itself and leave no rank behind."""
    paths = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), str(ROOT)]))
    environment = os.environ | {"TRIAL": str(folder), "PYTHONPATH": paths}
    with (log := folder / "log").open("w") as file:
        job = subprocess.Popen(command, env=environment, stdout=file, stderr=file)
    try:
        yield job
        assert job.wait(HANG_SECONDS) == 0, log.read_text()
        deadline = time.monotonic() + 20
        while _ranks(folder):
            assert time.monotonic() < deadline, "a rank outlives its job"
            time.sleep(0.1)
    finally:
        job.kill()
        for pid in _ranks(folder):
            os.kill(pid, signal.SIGKILL)


def _ranks(folder):
    """The rank of each process that belongs to the trial in that folder."""
    ranks = {}
    for path in Path("/proc").glob("[0-9]*/environ"):
        with suppress(OSError):
            pairs = (os.fsdecode(each).partition("=") for each in path.read_bytes().split(b"\0"))
            own = {name: value for name, _, value in pairs}
            rank = own.get("PMI_RANK") or own.get("OMPI_COMM_WORLD_RANK")
            if own.get("TRIAL") == str(folder) and rank:
                ranks[int(path.parent.name)] = int(rank)
    return ranks

"""Renders the Slurm script of `hpcdl submit`."""

import math
import shlex
import string
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from importlib.resources import files
from pathlib import Path

from hpcdl.cluster import slurm
from hpcdl.config import SlurmSettings
from hpcdl.errors import UserError
from hpcdl.files import explained
from hpcdl.mpi.launcher import hpcdl_command, mpi_vendor, mpiexec_command, srun_plugin
from hpcdl.study.folder import SCORES

WARNING_SECONDS = 120  # before the job's end, or a quarter of a short job


class _Template(string.Template):
    delimiter = "@"  # $ is the shell's


@dataclass(frozen=True)
class Submission:
    arguments: Sequence[Sequence[str]]  # of hpcdl, a line's worth at a time
    out: Path
    nodes: int
    workers_per_node: int
    time: str
    settings: SlurmSettings
    launcher: str | None
    restarts: int
    has_leaders: bool = False
    array: Mapping[int, Path] = field(default_factory=dict)  # a study's runs, by task

    @property
    def ranks(self) -> int:
        return self.nodes * (self.workers_per_node + self.has_leaders) + 1

    @property
    def log(self) -> Path:
        return self.out.with_name(self.out.name + self._log_suffix)

    @property
    def _log_suffix(self) -> str:
        return ".slurm-%a.log" if self.array else ".slurm.log"  # %a is the task

    def script(self) -> str:
        template = files("hpcdl.jobs").joinpath("submit.template").read_text()
        return _Template(template).substitute(
            directives="\n".join(self._directives()),
            setup="".join(f"{line}\n" for line in self.settings.setup),
            folder=shlex.quote(str(Path.cwd())),
            runs=self._runs(),
            cores=self.settings.cores_per_worker,
            layout=f"{self.nodes * self.workers_per_node} workers, and one task more for the "
            f"server{' and for each leader' * self.has_leaders}, which mostly sleeps and takes no "
            "GPU.",
            command=" \\\n    ".join(self._command()),
        )

    def _directives(self) -> list[str]:
        settings, seconds = self.settings, slurm.parse_time(self.time)
        if seconds < 60:
            raise UserError(f"--time {self.time} is under a minute, which is Slurm's least.")
        hours, minutes = divmod(math.ceil(seconds / 60), 60)
        gpus = settings.gpus_per_node
        options = {
            "--job-name": self.out.name,
            "--comment": slurm.tag(self.out),
            "--account": settings.account,
            "--partition": settings.partition,
            "--array": ",".join(map(str, self.array)) or None,
            "--nodes": self.nodes,
            "--ntasks-per-node": self.workers_per_node,
            "--cpus-per-task": settings.cores_per_worker,
            "--gres": f"gpu:{gpus}" if gpus else None,
            "--time": f"{hours}:{minutes:02}:00",
            "--signal": f"B:USR1@{min(WARNING_SECONDS, seconds // 4)}",
            "--output": str(self.out).replace("%", "%%") + self._log_suffix,
            "--open-mode": "append",
        }
        lines = [slurm.directive(*option) for option in options.items() if option[1] is not None]
        return lines + [slurm.directive(option) for option in ("--requeue", *settings.sbatch)]

    def _runs(self) -> str:
        """Sets $run."""
        if not self.array:
            return f"run={shlex.quote(str(self.out))}"
        lines = [f"    [{task}]={shlex.quote(str(run))}" for task, run in self.array.items()]
        return "\n".join(["runs=(", *lines, ")", "run=${runs[$SLURM_ARRAY_TASK_ID]}"])

    def _command(self) -> list[str]:
        supervise = hpcdl_command("supervise", "--requeue", f"--restarts={self.restarts}")
        supervise += [f"--until={SCORES}"] if self.array else []
        first, *rest = self.arguments
        return [
            f'{shlex.join(supervise)} "$run"',
            *map(shlex.join, [*self._launcher(), hpcdl_command(*first), *rest]),
            *(['--only "$SLURM_ARRAY_TASK_ID"'] if self.array else []),
        ]

    def _launcher(self) -> list[list[str]]:
        """Ranks go round the nodes, so the first node gets the server and its share of workers."""
        launcher = self.launcher or _fitting_launcher()
        if launcher == "mpiexec":
            spread = ["--map-by", "node"] if mpi_vendor() == "Open MPI" else ["-ppn", "1"]
            return [[*mpiexec_command(self.ranks, survive_deaths=True), *spread]]
        return [
            ["srun", f"--mpi={launcher}", "--kill-on-bad-exit", f"--ntasks={self.ranks}"],
            ["--overcommit", "--whole", "--distribution=cyclic", "--cpu-bind=none"],
        ]


def _fitting_launcher() -> str:
    try:
        plugin = srun_plugin()
    except UserError as error:
        raise UserError(f"{error}. Or name the launcher, as in --launcher pmix.") from error
    plugins = slurm.mpi_plugins()
    return plugin if plugins is None or plugin in plugins else "mpiexec"


def submit(submission: Submission) -> str:
    """Returns the job's id."""
    script = submission.script()
    if jobs := slurm.queued_jobs(submission.out):
        raise UserError(
            f"job {jobs[0].id} is already {jobs[0].state.lower()} for {submission.out}. "
            "Wait for it, or choose another --out."
        )
    with explained("write", submission.log):
        submission.log.parent.mkdir(parents=True, exist_ok=True)  # or the job dies unheard
    return slurm.call("sbatch", "--parsable", text=script).split()[-1].partition(";")[0]

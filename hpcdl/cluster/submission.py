"""`hpcdl submit`: checks a job before it waits in the queue, and writes and submits its script."""

import math
import re
import shlex
import string
import zlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from importlib.resources import files
from pathlib import Path
from typing import Any

import tomli_w
from msgspec.structs import replace as changed

from hpcdl.checkpoint.lock import is_alive
from hpcdl.cluster import slurm
from hpcdl.config import SlurmSettings, load_config
from hpcdl.easgd.scaling_rules import shortage
from hpcdl.errors import UserError
from hpcdl.files import explained, text_encoding
from hpcdl.launch.supervised import SETTINGS_VARIABLE, script_command, settings_text
from hpcdl.mpi.launcher import hpcdl_command, mpi_vendor, mpiexec_command, srun_plugin
from hpcdl.recipes import config_path
from hpcdl.study.crossval import unfinished_runs
from hpcdl.study.folder import SCORES, run_folder
from hpcdl.study.sweep_setup import SweepRequest
from hpcdl.study.trials import Trials, read_winner
from hpcdl.training.request import Request
from hpcdl.training.setup import prepare, starting_point

WARNING_SECONDS = 120  # before the job's end, or a quarter of a short job
THREAD_OPTIONS = "--hint", "--threads-per-core", "--ntasks-per-core", "--extra-node-info", "-B"


class _Template(string.Template):
    delimiter = "@"  # $ is the shell's


@dataclass(frozen=True)
class Submission:
    arguments: Sequence[Sequence[str]]  # each rank's command, a line's worth at a time
    out: Path
    nodes: int
    workers_per_node: int
    time: str
    settings: SlurmSettings
    launcher: str | None
    restarts: int
    has_leaders: bool = False
    array: Mapping[int, Path] = field(default_factory=dict)  # a study's runs, by task
    script_settings: str | None = None  # if the command is a user's script
    notice: str | None = None  # what to tell the user before it is queued
    ranks_each: int | None = None  # of runs side by side

    @property
    def ranks(self) -> int:
        workers = self.nodes * self.workers_per_node
        if not self.ranks_each:
            return workers + self.nodes * self.has_leaders + 1
        each = max(self.ranks_each - 1, 1)
        if workers % each:
            raise UserError(
                f"a run of {self.ranks_each} ranks has {each} workers, and the job's {workers} are "
                "no multiple of that."
            )
        return workers // each * self.ranks_each

    @property
    def layout(self) -> list[range]:
        """Each node's ranks."""
        return [range(node, self.ranks, self.nodes) for node in range(self.nodes)]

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
            layout=self._layout_comment(),
            command=" \\\n    ".join(self._command()),
        )

    def _layout_comment(self) -> str:
        workers = f"{self.nodes * self.workers_per_node} workers"
        if self.ranks_each == 1:
            return f"{workers}, each on a run of its own."
        whose = "each run's server" if self.ranks_each else "the server"
        leaders = " and for each leader" * (self.has_leaders and not self.ranks_each)
        more = f"one task more for {whose}{leaders}"
        return f"{workers}, and {more}, which mostly sleeps and takes no GPU."

    def _directives(self) -> list[str]:
        settings, seconds = self.settings, slurm.parse_time(self.time)
        if seconds < 60:
            raise UserError(f"--time {self.time} is under a minute, which is Slurm's least.")
        hours, minutes = divmod(math.ceil(seconds / 60), 60)
        gpus, extras = settings.gpus_per_node, [*settings.sbatch]
        comment = " ".join([*_taken(extras, "--comment"), slurm.tag(self.out)])
        has_hint = any(each.startswith(THREAD_OPTIONS) for each in extras)
        options = {
            "--job-name": self.out.name,
            "--comment": comment,
            "--account": settings.account,
            "--partition": settings.partition,
            "--array": ",".join(map(str, self.array)) or None,
            "--nodes": self.nodes,
            "--ntasks-per-node": self.workers_per_node,
            "--cpus-per-task": settings.cores_per_worker,
            "--hint": None if has_hint else "nomultithread",  # or a core may be half of one
            "--gres": f"gpu:{gpus}" if gpus else None,
            "--time": f"{hours}:{minutes:02}:00",
            "--signal": f"B:USR1@{min(WARNING_SECONDS, seconds // 4)}",
            "--output": str(self.out).replace("%", "%%") + self._log_suffix,
            "--open-mode": "append",
        }
        lines = [slurm.directive(*option) for option in options.items() if option[1] is not None]
        return lines + [slurm.directive(option) for option in ("--requeue", *extras)]

    def _runs(self) -> str:
        """Sets $run."""
        if self.script_settings is not None:
            settings = f"export {SETTINGS_VARIABLE}={shlex.quote(self.script_settings)}"
            return f"{settings}\nrun=- # the script names its own"
        if not self.array:
            return f"run={shlex.quote(str(self.out))}"
        lines = [f"    [{task}]={shlex.quote(str(run))}" for task, run in self.array.items()]
        return "\n".join(["runs=(", *lines, ")", "run=${runs[$SLURM_ARRAY_TASK_ID]}"])

    def _command(self) -> list[str]:
        supervise = hpcdl_command("supervise", "--requeue", f"--restarts={self.restarts}")
        supervise += [f"--until={SCORES}"] if self.array else []
        return [
            f'{shlex.join(supervise)} "$run"',
            *map(shlex.join, [*self._launcher(), *self.arguments]),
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


def training_job(
    request: Request,
    study: Mapping[str, Any],
    plugins: Sequence[str],
    flags: dict[str, Any],
    check: bool,
    **sizes: Any,
) -> Submission:
    """`study` has the options of `crossval` or `sweep`, or none. `flags` are of [slurm]."""
    assert isinstance(request.config, Path)
    given, request = request.config, replace(request, config=config_path(request.config))
    config = load_config(request.config, request.overrides)
    settings = _with_flags(config.slurm, flags, sizes["workers_per_node"])
    if settings.gpus_per_node and config.train.device == "auto":  # GPUs paid for must be used
        request = replace(request, overrides={**request.overrides, "train.device": "cuda"})
    paths = {name: getattr(request, name) for name in ("data", "valid", "test", "init_from", "out")}
    command = "sweep" if "tries" in study else "crossval" if study else "train"
    if command == "sweep":
        sizes["ranks_each"] = sizes["ranks_each"] or 1
    each = {"ranks_per_trial" if command == "sweep" else "ranks_per_run": sizes["ranks_each"]}
    named = {k: v for k, v in {**paths, **study, **each}.items() if k not in ("tries", "prune")}
    arguments = [
        hpcdl_command(command, str(given), *["--resume"] * (not study)),
        *([f"--{k.replace('_', '-')}", str(v)] for k, v in named.items() if v),
        *(["--try", f"{key}={text}"] for key, text in study.get("tries", {}).items()),
        *(["--prune" if on else "--no-prune"] for on in [study.get("prune")] if on is not None),
        *(["--set", f"{key}={_inline_toml(value)}"] for key, value in request.overrides.items()),
        *(["--plugin", name] for name in plugins),
        *(["--encoding", name] for name in [text_encoding.get()] if name),
    ]
    sizes["has_leaders"] = config.easgd.mode == "hierarchical"
    submission = Submission(arguments, request.out.absolute(), settings=settings, **sizes)
    if study:
        submission.script()  # what it refuses must leave no study behind
    if command == "crossval":
        return _as_array(submission, request, study, check)
    if check and is_alive(request.out):
        raise UserError(f"{request.out} is in use by another job. Choose another --out.")
    if check and command == "sweep":
        sweep = SweepRequest(request, **study, ranks_each=sizes["ranks_each"])
        sweep.create(plan := sweep.checked())
        left = plan.trials - sum(each.has_ended for each in Trials(request.out).all())
        if not left and read_winner(request.out):
            raise UserError(f"every trial of {request.out} is done. Raise --trials for more.")
        return replace(submission, notice=_idle_teams(submission, left))
    if check:
        job, _ = starting_point(request, prepare(request, submission.ranks, submission.layout))
        return replace(submission, notice=shortage(job.scaled_settings(), len(job.workers)))
    return submission


def script_job(
    script: Path,
    arguments: Sequence[str],
    out: Path | None,
    overrides: Mapping[str, Any],
    flags: dict[str, Any],
    **sizes: Any,
) -> Submission:
    """`out` only names the job and its log, and lets `hpcdl status` find it in the queue."""
    config = load_config({}, overrides)
    settings = _with_flags(config.slurm, flags, sizes["workers_per_node"])
    overrides = {key: value for key, value in overrides.items() if not key.startswith("slurm")}
    if settings.gpus_per_node:  # GPUs paid for must be used
        overrides.setdefault("train.device", "cuda")
    if out is None:  # the same script may be queued once for each set of arguments
        suffix = f"-{zlib.crc32(ascii(arguments).encode()):08x}" if arguments else ""
        out = Path(script.stem + suffix)
    return Submission(
        [script_command(script, arguments)],
        out.absolute(),
        settings=settings,
        has_leaders=config.easgd.mode == "hierarchical",
        script_settings=settings_text(overrides),
        **sizes,
    )


def _as_array(
    submission: Submission, request: Request, study: Mapping[str, Any], check: bool
) -> Submission:
    if request.valid or request.test or request.init_from:
        raise UserError("--folds splits --data, and so takes no --valid, --test or --init-from.")
    tasks: Sequence[int] = range(study["folds"] * study["seeds"])
    ranks = submission.ranks_each or submission.ranks
    if check and not (tasks := unfinished_runs(request, ranks, **study)):
        raise UserError(f"every run of {request.out} is done. `hpcdl report` gives its scores.")
    if submission.ranks_each:
        return replace(submission, notice=_idle_teams(submission, len(tasks)))
    runs = {task: run_folder(submission.out, study["folds"], task) for task in tasks}
    return replace(submission, array=runs)


def _idle_teams(submission: Submission, runs: int) -> str | None:
    teams = submission.ranks // (submission.ranks_each or 1)
    return (
        f"The job has room for {teams} runs at once, and only {runs} to do."
        if teams > runs
        else None
    )


def _with_flags(settings: SlurmSettings, flags: dict[str, Any], workers: int) -> SlurmSettings:
    """A flag replaces the config's value, but adds to its lists."""
    for key in "setup", "sbatch":
        flags[key] = (*getattr(settings, key), *flags[key])
    settings = changed(settings, **{k: v for k, v in flags.items() if v is not None})
    extras = [*settings.sbatch]
    for each in _taken(extras, "--gpus-per-task"):  # the server's task would ask for some too
        kind, colon, count = each.rpartition(":")
        total = f"{kind}{colon}{int(count) * workers}" if count.isdecimal() else each
        settings = changed(settings, gpus_per_node=total, sbatch=tuple(extras))
    gpus = str(settings.gpus_per_node)
    if not re.fullmatch(r"([\w.-]+:)?\d+", gpus):
        raise UserError(f"--gpus-per-node {gpus!r} is not a count, or a type and count as a100:4.")
    for option in settings.sbatch:
        if not option.startswith("-"):
            raise UserError(f"--sbatch {option!r} must start with a dash, as --qos=long does.")
    return changed(settings, gpus_per_node=0) if gpus == "0" else settings


def _taken(options: list[str], name: str) -> list[str]:
    """Removes that option from them, and gives its values."""
    found = [re.fullmatch(f"{name}[= ](.*)", each, re.DOTALL) for each in options]
    options[:] = [each for each, match in zip(options, found, strict=True) if not match]
    return [match[1] for match in found if match]


def _inline_toml(value: Any) -> str:
    if isinstance(value, dict):
        pairs = (f"{_inline_toml(key)} = {_inline_toml(each)}" for key, each in value.items())
        return f"{{{', '.join(pairs)}}}"
    if isinstance(value, list):
        return f"[{', '.join(map(_inline_toml, value))}]"
    return tomli_w.dumps({"value": value}).removeprefix("value = ").strip()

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
    """A Slurm job, from which its batch script is written."""

    arguments: Sequence[Sequence[str]]  # each rank's command, split into the script's lines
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
    ranks_per_run: int | None = None  # if runs train side by side
    most_nodes: int | None = None  # if Slurm may give it any number from `nodes` to this
    group_size: int = 1

    @property
    def ranks(self) -> int:
        """On the fewest nodes."""
        workers = self.nodes * self.workers_per_node
        if not self.ranks_per_run:
            return 1 + workers * self.group_size + (self.nodes if self.has_leaders else 0)
        workers_per_run = max(self.ranks_per_run - 1, 1)
        if workers % workers_per_run:
            raise UserError(
                f"a run of {self.ranks_per_run} ranks has {workers_per_run} workers, but the "
                f"job's {workers} workers are not a multiple of that."
            )
        return workers // workers_per_run * self.ranks_per_run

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
            runs=self._runs() + self._ranks_line(),
            cores=self.settings.cores_per_worker,
            layout=self._layout_comment(),
            command=" \\\n    ".join(self._command()),
        )

    def _layout_comment(self) -> str:
        count = self.workers_per_node * (1 if self.most_nodes else self.nodes)
        workers = f"{count} worker{'s' if count > 1 else ''}" + (
            " on each node" if self.most_nodes else ""
        )
        workers += f", each a group of {self.group_size} ranks" if self.group_size > 1 else ""
        if self.ranks_per_run == 1:
            return f"{workers}, each on a run of its own."
        whose = "each run's server" if self.ranks_per_run else "the server"
        leaders = " and for each leader" if self.has_leaders and not self.ranks_per_run else ""
        more = f"one more task for {whose}{leaders}"
        return f"{workers}, and {more}, which mostly sleeps and takes no GPU."

    def _directives(self) -> list[str]:
        settings, seconds = self.settings, slurm.parse_time(self.time)
        if seconds < 60:
            raise UserError(f"--time {self.time} is under a minute, which is Slurm's minimum.")
        hours, minutes = divmod(math.ceil(seconds / 60), 60)
        gpus, extras = settings.gpus_per_node, [*settings.sbatch]
        comment = " ".join([*_pop_option(extras, "--comment"), slurm.tag(self.out)])
        has_hint = any(each.startswith(THREAD_OPTIONS) for each in extras)
        options = {
            "--job-name": self.out.name,
            "--comment": comment,
            "--account": settings.account,
            "--partition": settings.partition,
            "--array": ",".join(map(str, self.array)) or None,
            "--nodes": f"{self.nodes}-{self.most_nodes}" if self.most_nodes else self.nodes,
            "--ntasks-per-node": self.workers_per_node * self.group_size,
            "--cpus-per-task": settings.cores_per_worker,
            "--hint": None if has_hint else "nomultithread",  # or a "core" may be a hyperthread
            "--gres": f"gpu:{gpus}" if gpus else None,
            "--time": f"{hours}:{minutes:02}:00",
            "--signal": f"B:USR1@{min(WARNING_SECONDS, seconds // 4)}",
            "--output": str(self.out).replace("%", "%%") + self._log_suffix,
            "--open-mode": "append",
        }
        lines = [slurm.directive(*option) for option in options.items() if option[1] is not None]
        return lines + [slurm.directive(option) for option in ("--requeue", *extras)]

    def _runs(self) -> str:
        """The shell lines that set $run."""
        if self.script_settings is not None:
            settings = f"export {SETTINGS_VARIABLE}={shlex.quote(self.script_settings)}"
            return f"{settings}\nrun=- # the script chooses its own folder"
        if not self.array:
            return f"run={shlex.quote(str(self.out))}"
        lines = [f"    [{task}]={shlex.quote(str(run))}" for task, run in self.array.items()]
        return "\n".join(["runs=(", *lines, ")", "run=${runs[$SLURM_ARRAY_TASK_ID]}"])

    def _ranks_line(self) -> str:
        """Sets $ranks, if it depends on the nodes that this start of the job gets."""
        if not self.most_nodes:
            return ""
        server = 0 if self.ranks_per_run else 1
        per_node = replace(self, nodes=1).ranks - server
        return f"\nranks=$((SLURM_JOB_NUM_NODES * {per_node} + {server}))"

    def _command(self) -> list[str]:
        supervise = hpcdl_command("supervise", "--requeue", f"--restarts={self.restarts}")
        supervise += [f"--until={SCORES}"] if self.array else []
        return [
            f'{shlex.join(supervise)} "$run"',
            *self._launcher(),
            *map(shlex.join, self.arguments),
            *(['--only "$SLURM_ARRAY_TASK_ID"'] if self.array else []),
        ]

    def _launcher(self) -> list[str]:
        """Deals ranks to the nodes in turn, so the first gets the server and its own workers."""
        launcher = self.launcher or _default_launcher()
        ranks = '"$ranks"' if self.most_nodes else self.ranks
        if launcher == "mpiexec":
            spread = "--map-by node" if mpi_vendor() == "Open MPI" else "-ppn 1"
            *words, _ = mpiexec_command(self.ranks, survive_deaths=True)
            return [f"{shlex.join(words)} {ranks} {spread}"]
        return [
            f"srun {shlex.quote(f'--mpi={launcher}')} --kill-on-bad-exit --ntasks={ranks}",
            "--overcommit --whole --distribution=cyclic --cpu-bind=none",
        ]


def _default_launcher() -> str:
    try:
        plugin = srun_plugin()
    except UserError as error:
        raise UserError(f"{error}. Or name the launcher, as in --launcher pmix.") from error
    plugins = slurm.mpi_plugins()
    return plugin if plugins is None or plugin in plugins else "mpiexec"


def submit(submission: Submission) -> str:
    """Submits the job, unless one is already queued for its folder, and returns its id."""
    script = submission.script()
    if jobs := slurm.queued_jobs(submission.out):
        raise UserError(
            f"job {jobs[0].id} is already {jobs[0].state.lower()} for {submission.out}. "
            "Wait for it, or choose another --out."
        )
    with explained("write", submission.log):
        submission.log.parent.mkdir(parents=True, exist_ok=True)  # or the job fails with no log
    return slurm.call("sbatch", "--parsable", text=script).split()[-1].partition(";")[0]


def training_job(
    request: Request, plugins: Sequence[str], flags: dict[str, Any], check: bool, **sizes: Any
) -> Submission:
    """Describes a job that trains one run.

    Args:
        request: What to train.
        plugins: The values of --plugin.
        flags: The options that correspond to the config's [slurm] table.
        check: Also check the config against the data, as the job will when it starts.
        sizes: The remaining fields of `Submission`.

    Raises:
        UserError: The job would fail, or another job is using its folder.
    """
    request, submission = _config_job("train", [["--resume"]], request, plugins, flags, sizes)
    if not check:
        return submission
    _check_unused(request.out)
    job, _ = starting_point(request, prepare(request, submission.ranks, submission.layout))
    return replace(submission, notice=shortage(job.scaled_settings(), len(job.workers)))


def study_job(
    request: Request,
    plugins: Sequence[str],
    flags: dict[str, Any],
    check: bool,
    study: Mapping[str, Any],
    **sizes: Any,
) -> Submission:
    """A job array with a task for each unfinished run, or one job that trains them side by side."""
    if request.valid or request.test or request.init_from:
        raise UserError("--folds splits --data, and so takes no --valid, --test or --init-from.")
    options = _as_options({**study, "ranks_per_run": sizes["ranks_per_run"]})
    request, submission = _config_job("crossval", options, request, plugins, flags, sizes)
    tasks: Sequence[int] = range(study["folds"] * study["seeds"])
    ranks = submission.ranks_per_run or submission.ranks
    if check and not (tasks := unfinished_runs(request, ranks, **study)):
        raise UserError(f"every run of {request.out} is done. `hpcdl report` shows its scores.")
    if submission.ranks_per_run:
        return replace(submission, notice=_idle_ranks_notice(submission, len(tasks)))
    runs = {task: run_folder(submission.out, study["folds"], task) for task in tasks}
    return replace(submission, array=runs)


def sweep_job(
    request: Request,
    plugins: Sequence[str],
    flags: dict[str, Any],
    check: bool,
    search: Mapping[str, Any],
    **sizes: Any,
) -> Submission:
    """One job that trains a sweep's trials side by side."""
    ranks_per_trial = sizes["ranks_per_run"] = sizes["ranks_per_run"] or 1
    options = _as_options({"trials": search["trials"], "ranks_per_trial": ranks_per_trial})
    options += [["--try", f"{key}={text}"] for key, text in search["tries"].items()]
    if search["prune"] is not None:
        options.append(["--prune" if search["prune"] else "--no-prune"])
    request, submission = _config_job("sweep", options, request, plugins, flags, sizes)
    if not check:
        return submission
    _check_unused(request.out)
    sweep = SweepRequest(request, **search, ranks_per_trial=ranks_per_trial)
    sweep.create(plan := sweep.plan())
    remaining = plan.trials - sum(trial.has_ended for trial in Trials(request.out).all())
    if not remaining and read_winner(request.out):
        raise UserError(f"every trial of {request.out} is done. Raise --trials for more.")
    return replace(submission, notice=_idle_ranks_notice(submission, remaining))


def script_job(
    script: Path,
    arguments: Sequence[str],
    out: Path | None,
    overrides: Mapping[str, Any],
    flags: dict[str, Any],
    workers_per_node: int | None,
    group_size: int | None,
    **sizes: Any,
) -> Submission:
    """A job for a script. `out` only names the job and its log, so that `status` can find it.

    Whichever of `workers_per_node` and `group_size` is not given follows from a node's GPUs.
    """
    config = load_config({}, overrides)
    settings = _with_flags(config.slurm, flags, (workers_per_node or 1) * (group_size or 1))
    gpus = int(str(settings.gpus_per_node).rpartition(":")[2])
    if not (group_size or workers_per_node) and gpus > 1:
        group_size = gpus
    workers_per_node = workers_per_node or max(gpus // (group_size or 1), 1)
    overrides = {key: value for key, value in overrides.items() if not key.startswith("slurm")}
    if settings.gpus_per_node:  # fail, rather than leave the GPUs idle
        overrides.setdefault("train.device", "cuda")
    if out is None:  # the same script may be queued once for each set of arguments
        suffix = f"-{zlib.crc32(ascii(arguments).encode()):08x}" if arguments else ""
        out = Path(script.stem + suffix)
    return Submission(
        [script_command(script, arguments, group_size)],
        out.absolute(),
        settings=settings,
        workers_per_node=workers_per_node,
        group_size=group_size or 1,
        has_leaders=config.easgd.mode == "hierarchical" and (group_size or 1) == 1,
        script_settings=settings_text(overrides),
        **sizes,
    )


def _config_job(
    command: str,
    options: list[list[str]],
    request: Request,
    plugins: Sequence[str],
    flags: dict[str, Any],
    sizes: Mapping[str, Any],
) -> tuple[Request, Submission]:
    """Returns the request as the ranks will see it, and the job that runs `hpcdl command`."""
    assert isinstance(request.config, Path)
    config = load_config(path := config_path(request.config), request.overrides)
    settings = _with_flags(config.slurm, flags, sizes["workers_per_node"])
    overrides = dict(request.overrides)
    if settings.gpus_per_node and config.train.device == "auto":
        overrides["train.device"] = "cuda"  # fail, rather than leave the GPUs idle
    paths = {name: getattr(request, name) for name in ("data", "valid", "test", "init_from", "out")}
    arguments = [
        hpcdl_command(command, str(request.config)),
        *_as_options(paths),
        *options,
        *(["--set", f"{key}={_inline_toml(value)}"] for key, value in overrides.items()),
        *(["--plugin", name] for name in plugins),
        *_as_options({"encoding": text_encoding.get()}),
    ]
    has_leaders = config.easgd.mode == "hierarchical"
    submission = Submission(
        arguments, request.out.absolute(), settings=settings, has_leaders=has_leaders, **sizes
    )
    if command != "train":
        submission.script()  # a bad option must be found before the study's folder is created
    return replace(request, config=path, overrides=overrides), submission


def _as_options(values: Mapping[str, Any]) -> list[list[str]]:
    return [[f"--{key.replace('_', '-')}", str(value)] for key, value in values.items() if value]


def _check_unused(out: Path) -> None:
    if is_alive(out):
        raise UserError(f"{out} is in use by another job. Choose another --out.")


def _idle_ranks_notice(submission: Submission, runs: int) -> str | None:
    at_once = submission.ranks // (submission.ranks_per_run or 1)
    if at_once <= runs:
        return None
    return f"The job can train {at_once} runs at once, but has only {runs} left to train."


def _with_flags(settings: SlurmSettings, flags: dict[str, Any], workers: int) -> SlurmSettings:
    """A flag replaces the config's value, but adds to its lists."""
    for key in "setup", "sbatch":
        flags[key] = (*getattr(settings, key), *flags[key])
    settings = changed(settings, **{k: v for k, v in flags.items() if v is not None})
    extras = [*settings.sbatch]
    for each in _pop_option(extras, "--gpus-per-task"):  # the server's task would ask for some too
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


def _pop_option(options: list[str], name: str) -> list[str]:
    """Removes every use of an option from the list, and returns its values."""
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

"""`hpcdl submit`, `supervise`, `status`, `doctor` and `kernels build`."""

import os
import re
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from hpcdl.cli.options import (
    PATH,
    as_json,
    echo_json,
    load_plugins,
    set_option,
    stacked,
    sweep_options,
)
from hpcdl.cli.training import restarts_option, run_options
from hpcdl.errors import Interrupted, UserError
from hpcdl.launch.preemption import listen

if TYPE_CHECKING:
    from hpcdl.cluster.submission import Submission

COUNT = click.IntRange(min=1)

job_options = stacked(
    click.option("--nodes", type=COUNT, default=1, help="To ask for.  [default: 1]"),
    click.option(
        "--workers-per-node", type=COUNT, default=1, help="One for each GPU.  [default: 1]"
    ),
    click.option("--time", required=True, help="For each job, as 4h, 4:00:00 or in minutes."),
    click.option("--account", help="To charge."),
    click.option("--partition", help="To queue in."),
    click.option("--gpus-per-node", "--gpus", metavar="[TYPE:]COUNT", help="As 4, or a100:4."),
    click.option("--cores-per-worker", type=COUNT, help="For its threads.  [default: 1]"),
    click.option("--setup", multiple=True, metavar="LINE", help="A shell line to run first."),
    click.option("--sbatch", multiple=True, metavar="OPTION", help="As in --sbatch=--qos=long."),
    click.option("--launcher", help="mpiexec, or srun's MPI plugin.  [default: the one that fits]"),
    restarts_option,
    click.option("--dry-run", is_flag=True, help="Print the script, and submit nothing."),
)


class _ConfigOrScript(click.Command):
    def make_context(
        self,
        info_name: str | None,
        args: list[str],
        parent: click.Context | None = None,
        **extra: Any,
    ) -> click.Context:
        if any(word.partition("=")[0] == "--script" for word in args):
            return submit_script.make_context(info_name, args, parent, **extra)
        return super().make_context(info_name, args, parent, **extra)


@click.command(cls=_ConfigOrScript)
@click.option("--script", type=PATH, expose_value=False, help="In place of CONFIG and the data.")
@run_options
@click.option("--plugin", "plugins", multiple=True, metavar="FILE.py|MODULE", help="As for train.")
@click.option("--folds", type=COUNT, metavar="K", help="Cross-validate, as a job array.")
@click.option("--seeds", type=click.IntRange(1, 1000), default=1, help="As for crossval.")
@click.option("--splits", type=PATH, help="As for crossval.")
@click.option("--split-seed", type=click.IntRange(min=0), default=0, help="As for crossval.")
@sweep_options
@click.option(
    "--ranks-per-trial",
    "--ranks-per-run",
    "ranks_each",
    type=COUNT,
    metavar="RANKS",
    help="Of a sweep's trials, or of folds that are to train side by side in one job.",
)
@job_options
def submit(plugins: tuple[str, ...], dry_run: bool, **options: Any) -> None:
    """Train under Slurm, requeueing until the run is finished.

    Account, partition, GPUs, cores and set-up lines can also stand in the config's [slurm] table.
    With --try it runs a sweep.

    `hpcdl submit --script SCRIPT.py --time 4h -- ARGUMENTS` runs a script that uses
    hpcdl.torch.elastic. It takes --set, and the options from --nodes on.
    """
    from hpcdl.cluster.submission import training_job
    from hpcdl.config import SlurmSettings
    from hpcdl.training.request import Request

    def take(*names: str) -> dict[str, Any]:
        return {name: options.pop(name) for name in names}

    load_plugins(plugins)
    request = Request(
        **take("config", "data", "out", "valid", "test", "overrides", "resume", "init_from")
    )
    study = take("folds", "seeds", "splits", "split_seed")
    if not study["folds"] and (study["seeds"] > 1 or study["splits"] or study["split_seed"]):
        raise UserError("--seeds, --splits and --split-seed need --folds.")
    search = take("tries", "trials", "prune")
    if not search["tries"] and (search["trials"] or search["prune"] is not None):
        raise UserError("--trials and --prune need --try.")
    asked = search["tries"], study["folds"]
    if all(asked) or (options["ranks_each"] and not any(asked)):
        raise UserError("give either --try or --folds. --ranks-per-trial needs one of them.")
    flags = take(*SlurmSettings.__struct_fields__)
    kind = search if search["tries"] else study if study["folds"] else {}
    submission = training_job(request, kind, plugins, flags, not dry_run, **options)
    _queue(submission, dry_run)


@click.command()
@click.option("--script", type=PATH, required=True, help="One that uses hpcdl.torch.elastic.")
@click.argument("arguments", nargs=-1, metavar="[-- ARGUMENTS...]")
@click.option("--out", type=PATH, help="The script's `out`, for the log and for `hpcdl status`.")
@set_option
@job_options
def submit_script(dry_run: bool, **options: Any) -> None:
    """Run a script under Slurm, requeueing until it is finished. It is given the ARGUMENTS."""
    from hpcdl.cluster.submission import script_job
    from hpcdl.config import SlurmSettings

    flags = {name: options.pop(name) for name in SlurmSettings.__struct_fields__}
    _queue(script_job(flags=flags, **options), dry_run)


def _queue(submission: "Submission", dry_run: bool) -> None:
    from hpcdl.cluster.submission import submit

    if submission.notice:
        click.echo(f"Note: {submission.notice}", err=True)
    if dry_run:
        click.echo(os.fsencode(submission.script()), nl=False)
    else:
        click.echo(f"Submitted job {submit(submission)}. Its output goes to {submission.log}")


@click.command(context_settings={"allow_interspersed_args": False})
@restarts_option
@click.option("--requeue", is_flag=True, help="Requeue this Slurm job if the run was stopped.")
@click.option("--until", metavar="FILE", help="The command is done only once RUN has this file.")
@click.argument("run", type=PATH)
@click.argument("command", nargs=-1, required=True)
def supervise(
    run: Path, command: tuple[str, ...], restarts: int, requeue: bool, until: str | None
) -> None:
    """Run a launcher, and restart it if ranks are killed. Job scripts use this.

    COMMAND must train into RUN, with --resume. If it runs a script that uses `elastic`, RUN is -.
    """
    listen()
    from hpcdl.cluster import slurm
    from hpcdl.launch.supervisor import Supervisor

    if requeue and "SLURM_JOB_ID" not in os.environ:
        raise UserError("--requeue works only inside a Slurm job.")
    supervisor = Supervisor(None if str(run) == "-" else run, restarts, until)
    try:
        exit_status = supervisor.supervise(command)
    except Interrupted:
        if not requeue:
            raise
        exit_status = Interrupted.exit_status
    if requeue and exit_status == Interrupted.exit_status:
        slurm.requeue(supervisor.last_run or run)
    sys.exit(exit_status)


@click.command()
@click.argument("run", type=PATH)
@as_json
def status(run: Path, as_json: bool) -> None:
    """Show a run's state and progress, each worker's rate and the server's load."""
    from hpcdl.cluster.status import describe, status_of

    found = status_of(run)
    if as_json:
        echo_json(found)
    else:
        click.echo("\n".join(describe(found)))


@click.command()
@click.option("--folder", type=PATH, default=".", help="Where runs will go.  [default: here]")
@click.option("--gpu", is_flag=True, help="Instead, check and time every op on the first GPU.")
@click.option("--links-only", is_flag=True, hidden=True)
@as_json
def doctor(folder: Path, gpu: bool, links_only: bool, as_json: bool) -> None:
    """Check MPI, the network, GPUs, the kernels and the file system.

    Run it alone, then under the launcher that you will train with.
    """
    from hpcdl.cluster.doctor import describe, examine
    from hpcdl.cluster.gpu_checks import check_every_op

    if findings := check_every_op() if gpu else examine(folder.absolute(), links_only):
        if as_json:
            echo_json(findings)
        else:
            click.echo("\n".join(describe(findings)))
        sys.exit(any(each.verdict == "failed" for each in findings))


@click.group()
def kernels() -> None:
    """The CUDA kernels."""


@kernels.command()
@click.option(
    "--arch",
    "architectures",
    multiple=True,
    default=["sm_80", "sm_86", "sm_89", "sm_90"],
    show_default=True,
    help="A100 is sm_80, and H100 sm_90.",
)
def build(architectures: tuple[str, ...]) -> None:
    """Compile ahead, for compute nodes that have no NVRTC. This needs no GPU."""
    from hpcdl.native.backends.cuda.compiler import cubin_path

    for name in architectures:
        if not (match := re.fullmatch(r"(?:sm_?)?(\d+)\.?(\d)", name)):
            raise UserError(f"--arch {name!r} is not an architecture such as sm_90 or 9.0.")
        for is_bfloat16 in [False, True][: 1 + (int(match[1]) >= 8)]:
            click.echo(cubin_path("sm_{}{}".format(*match.groups()), is_bfloat16))

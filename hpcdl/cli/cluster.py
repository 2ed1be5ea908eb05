"""`hpcdl submit`, `supervise`, `status`, `doctor` and `kernels build`."""

import os
import re
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from hpcdl.cli.options import (
    PATH,
    TwoForms,
    as_json,
    echo_json,
    load_plugins,
    set_option,
    stacked,
    sweep_options,
)
from hpcdl.cli.studies import split_options
from hpcdl.cli.training import restarts_option, run_options
from hpcdl.errors import Interrupted, UserError
from hpcdl.launch.preemption import listen

if TYPE_CHECKING:
    from hpcdl.cluster.submission import Submission

COUNT = click.IntRange(min=1)


def _node_range(context: click.Context, option: object, text: str) -> int:
    match = re.fullmatch(r"([1-9]\d{0,8})(?:-([1-9]\d{0,8}))?", text)
    if not match or int(match[2] or match[1]) < int(match[1]):
        raise click.BadParameter(f"{text!r} is not a count, or a range such as 2-8.")
    context.params["most_nodes"] = int(match[2]) if match[2] not in (None, match[1]) else None
    return int(match[1])


job_options = stacked(
    click.option(
        "--nodes",
        default="1",
        metavar="N|MIN-MAX",
        callback=_node_range,
        help="The number of nodes. With a range, each start takes what Slurm offers.  [default: 1]",
    ),
    click.option(
        "--workers-per-node",
        type=COUNT,
        help="The number of workers on each node, usually one for each GPU.  [default: 1]",
    ),
    click.option(
        "--time", required=True, help="The time limit of each job, as 4h, 4:00:00 or in minutes."
    ),
    click.option("--account", help="The Slurm account to charge."),
    click.option("--partition", help="The Slurm partition to submit to."),
    click.option(
        "--gpus-per-node",
        "--gpus",
        metavar="[TYPE:]COUNT",
        help="The GPUs on each node, such as 4 or a100:4.",
    ),
    click.option(
        "--cores-per-worker",
        type=COUNT,
        help="The CPU cores for each rank that trains.  [default: 1]",
    ),
    click.option(
        "--setup",
        multiple=True,
        metavar="LINE",
        help="A shell line to run first, such as a module load. May be repeated.",
    ),
    click.option(
        "--sbatch",
        multiple=True,
        metavar="OPTION",
        help="Another option for sbatch, as in --sbatch=--qos=long. May be repeated.",
    ),
    click.option(
        "--launcher",
        help="mpiexec, or an MPI plugin of srun such as pmix.  [default: what suits your MPI]",
    ),
    restarts_option,
    click.option("--dry-run", is_flag=True, help="Print the job script without submitting it."),
)


@click.command(cls=TwoForms)
@click.option(
    "--script", type=PATH, expose_value=False, help="A PyTorch script to run, instead of CONFIG."
)
@run_options
@click.option(
    "--plugin",
    "plugins",
    multiple=True,
    metavar="FILE.py|MODULE",
    help="Python code to run first, which registers your own layers or PyTorch models.",
)
@click.option("--folds", type=COUNT, metavar="K", help="Cross-validate on K folds, as a job array.")
@split_options
@sweep_options
@click.option(
    "--ranks-per-trial",
    "--ranks-per-run",
    "ranks_per_run",
    type=COUNT,
    metavar="RANKS",
    help="How many ranks train each trial, or each fold if folds are to share one job.",
)
@job_options
def submit(plugins: tuple[str, ...], dry_run: bool, **options: Any) -> None:
    """Submit a Slurm job that requeues itself until the run is finished.

    With --folds it submits a cross-validation, and with --try a sweep. The account, partition,
    GPUs, cores and setup lines can also be set in the config's [slurm] table.

    `hpcdl submit --script SCRIPT.py --time 4h -- ARGUMENTS` runs a script that uses
    hpcdl.torch.elastic. That form accepts --set, --group-size, and the options from --nodes on.
    """
    from hpcdl.cluster.submission import study_job, sweep_job, training_job
    from hpcdl.config import SlurmSettings
    from hpcdl.training.request import Request

    def take(*names: str) -> dict[str, Any]:
        return {name: options.pop(name) for name in names}

    load_plugins(plugins)
    options["workers_per_node"] = options["workers_per_node"] or 1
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
    if all(asked) or (options["ranks_per_run"] and not any(asked)):
        raise UserError("give either --try or --folds. --ranks-per-trial needs one of them.")
    flags = take(*SlurmSettings.__struct_fields__)
    if search["tries"]:
        submission = sweep_job(request, plugins, flags, not dry_run, search, **options)
    elif study["folds"]:
        submission = study_job(request, plugins, flags, not dry_run, study, **options)
    else:
        submission = training_job(request, plugins, flags, not dry_run, **options)
    _queue(submission, dry_run)


@click.command()
@click.option("--script", type=PATH, required=True, help="A script that uses hpcdl.torch.elastic.")
@click.argument("arguments", nargs=-1, metavar="[-- ARGUMENTS...]")
@click.option(
    "--out",
    type=PATH,
    help="The script's `out`. It names the log, and lets `hpcdl status` find the job.",
)
@click.option(
    "--group-size",
    type=COUNT,
    metavar="G",
    help="Make each worker a group of G ranks, with DDP or FSDP inside it.  [default: a node's "
    "GPUs, unless --workers-per-node is given]",
)
@set_option
@job_options
def submit_script(dry_run: bool, **options: Any) -> None:
    """Submit a Slurm job that runs a script with ARGUMENTS, and requeues until it is finished."""
    from hpcdl.cluster.submission import script_job
    from hpcdl.config import SlurmSettings

    flags = {name: options.pop(name) for name in SlurmSettings.__struct_fields__}
    _queue(script_job(flags=flags, **options), dry_run)


submit.other_form = "--script", submit_script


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
@click.option(
    "--until", metavar="FILE", help="Count the command as done only once RUN has this file."
)
@click.argument("run", type=PATH)
@click.argument("command", nargs=-1, required=True)
def supervise(
    run: Path, command: tuple[str, ...], restarts: int, requeue: bool, until: str | None
) -> None:
    """Run your own mpirun or srun command, and restart it if ranks are killed.

    The job scripts use this. COMMAND must train into RUN and pass --resume. If COMMAND runs a
    script that uses hpcdl.torch.elastic, write - for RUN.
    """
    listen()
    from hpcdl.cluster import slurm
    from hpcdl.launch.supervisor import Supervisor

    if requeue and "SLURM_JOB_ID" not in os.environ:
        raise UserError("--requeue works only inside a Slurm job.")
    supervisor = Supervisor(None if str(run) == "-" else run, restarts, until)
    try:
        exit_status = supervisor.launch(command)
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
@click.option(
    "--folder", type=PATH, default=".", help="The folder that will hold your runs.  [default: .]"
)
@click.option("--gpu", is_flag=True, help="Only check and time every op on the first GPU.")
@click.option("--links-only", is_flag=True, hidden=True)
@as_json
def doctor(folder: Path, gpu: bool, links_only: bool, as_json: bool) -> None:
    """Check MPI, the network, GPUs, the kernels and the file system.

    Run it by itself first, and then under the launcher that you will train with.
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
    """Manage the CUDA kernels."""


@kernels.command()
@click.option(
    "--arch",
    "architectures",
    multiple=True,
    default=["sm_80", "sm_86", "sm_89", "sm_90"],
    show_default=True,
    help="A GPU architecture: sm_80 for an A100, sm_90 for an H100. May be repeated.",
)
def build(architectures: tuple[str, ...]) -> None:
    """Compile the kernels in advance, for nodes that have no NVRTC. This needs no GPU."""
    from hpcdl.native.backends.cuda.compiler import cubin_path

    for name in architectures:
        if not (match := re.fullmatch(r"(?:sm_?)?(\d+)\.?(\d)", name)):
            raise UserError(f"--arch {name!r} is not an architecture such as sm_90 or 9.0.")
        major, minor = match.groups()
        for is_bfloat16 in (False, True) if int(major) >= 8 else (False,):
            click.echo(cubin_path(f"sm_{major}{minor}", is_bfloat16))

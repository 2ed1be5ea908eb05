"""`hpcdl init`, `hpcdl train`, `hpcdl run`, `hpcdl checkpoint` and `hpcdl demo`."""

import os
import sys
from collections.abc import Callable
from functools import partial, wraps
from itertools import count
from pathlib import Path
from typing import Any, NoReturn

import click

from hpcdl.cli.options import PATH, encoding, plugin, set_option, stacked
from hpcdl.errors import UserError
from hpcdl.launch.preemption import listen
from hpcdl.mpi.grouping import check_group_size
from hpcdl.mpi.launcher import (
    DEFAULT_RESTARTS,
    current_launch,
    has_mpiexec,
    hpcdl_command,
    must_launch,
)
from hpcdl.recipes import config_path, recipe_path, recipes

DEMO_RANKS = 3


@click.command(epilog=f"Recipes: {', '.join(recipes())}.")
@click.argument("recipe")
def init(recipe: str) -> None:
    """Print a commented config to start from."""
    click.echo(recipe_path(recipe).read_text(encoding="utf-8"), nl=False)


_run_options = stacked(
    click.argument("config", type=PATH),
    click.option("--data", type=PATH, required=True, help="The dataset to train on."),
    click.option(
        "--valid", type=PATH, help="A dataset to score during training, to choose the best model."
    ),
    click.option("--test", type=PATH, help="A dataset to score at the end, with the best model."),
    click.option("--out", type=PATH, required=True, help="A new folder for the run."),
    set_option,
    encoding,
    click.option("--trace", is_flag=True, help="Write RUN/trace.json, a timeline for Perfetto."),
    click.option(
        "--resume", is_flag=True, help="Resume from the latest checkpoint, if there is one."
    ),
    click.option(
        "--init-from", type=PATH, metavar="RUN|MODEL", help="Start from a trained model's weights."
    ),
)

restarts_option = click.option(
    "--restarts",
    type=click.IntRange(min=0),
    default=DEFAULT_RESTARTS,
    show_default=True,
    help="How many times to restart from the latest checkpoint if ranks are killed.",
)

launch_options = stacked(
    click.option(
        "-n",
        "ranks",
        type=click.IntRange(min=1),
        metavar="RANKS",
        help="Start this many ranks with mpiexec. A run on several ranks uses one as its server.",
    ),
    restarts_option,
)


def run_options(command: Callable[..., object]) -> Callable[..., object]:
    """The options that describe one run. --trace reaches the command as an override."""

    @wraps(command)
    def with_trace_as_a_setting(trace: bool, **options: Any) -> None:
        if trace:
            options["overrides"]["train.trace"] = True
        command(**options)

    return _run_options(with_trace_as_a_setting)


def rerun_on_ranks(
    ranks: int, restarts: int, options: dict[str, Any], resume_flag: str | None = None
) -> NoReturn:
    """Runs the current command line on `ranks` ranks, and exits with their status."""
    from hpcdl.config import load_config
    from hpcdl.launch.supervisor import Supervisor

    faults = load_config(config_path(options["config"]), options["overrides"]).faults
    supervisor = Supervisor(options["out"], restarts, silent_seconds=faults.silent_seconds)
    sys.exit(supervisor.launch(hpcdl_command(*sys.argv[1:]), ranks, resume_flag))


@click.command()
@run_options
@launch_options
@plugin
def train(ranks: int | None, restarts: int, **options: Any) -> None:
    """Train a model in one process, on ranks that -n starts, or under mpirun or srun.

    CONFIG is a TOML file or the name of a recipe.
    """
    listen()  # before the slow imports, and until the process ends
    if ranks and must_launch(ranks):
        rerun_on_ranks(ranks, restarts, options, "--resume")

    from hpcdl.training import api

    api.train(**options)


@click.command("run", context_settings={"allow_interspersed_args": False})
@launch_options
@click.option(
    "--group-size",
    type=click.IntRange(min=1),
    metavar="G",
    help="Make each worker a group of G ranks, with DDP or FSDP inside it. -n is then a multiple "
    "of G, and one more for the server.",
)
@set_option
@click.argument("script", type=PATH)
@click.argument("arguments", nargs=-1, type=click.UNPROCESSED)
def run_script(
    script: Path,
    arguments: tuple[str, ...],
    ranks: int | None,
    restarts: int,
    group_size: int | None,
    overrides: dict[str, Any],
) -> Callable[[], None]:
    """Run a Python script that uses hpcdl.torch.elastic, and restart it if ranks are killed.

    Without -n it runs in one process or group. Everything after SCRIPT is passed to the script.
    """
    from hpcdl.launch.supervised import SETTINGS_VARIABLE, script_command, settings_text
    from hpcdl.launch.supervisor import Supervisor

    launched = current_launch().size
    if launched != 1 and not group_size:
        raise UserError(f"`hpcdl run` starts its own ranks. Under a launcher, run: python {script}")
    command = script_command(script, arguments, group_size)
    os.environ[SETTINGS_VARIABLE] = settings_text(overrides)
    if group_size and launched != 1:
        check_group_size(launched or group_size + 1, group_size)
        from hpcdl.cli.group_rank import run_rank

        return partial(run_rank, group_size, script, arguments)
    listen()
    if group_size and group_size > 1:
        check_group_size(ranks := ranks or group_size + 1, group_size)
    supervisor = Supervisor(None, restarts, silent_seconds=overrides.get("faults.silent_seconds"))
    sys.exit(supervisor.launch(command, ranks or 1))


@click.command()
@click.argument("run", type=PATH)
def checkpoint(run: Path) -> None:
    """Ask a run that is training to write a checkpoint now."""
    from hpcdl.checkpoint.run_dir import request_checkpoint

    request_checkpoint(run)
    click.echo(f"Asked for a checkpoint. {run / 'train.log'} will say when it is written.")


@click.command()
@click.option("--out", type=PATH, help="A new folder for the run.  [default: demo-run]")
def demo(out: Path | None) -> None:
    """Train on generated data, on three ranks or, without MPI, in one process."""
    from hpcdl.data.teacher import TeacherSettings, cached_teacher_data
    from hpcdl.launch.supervisor import Supervisor

    if out is None:
        names = (Path(f"demo-run-{number}" if number > 1 else "demo-run") for number in count(1))
        out = next(name for name in names if not name.exists())
    config, folder = recipe_path("teacher"), cached_teacher_data(TeacherSettings())
    paths: dict[str, Any] = {"data": folder / "train", "out": out}
    paths |= {"valid": folder / "valid", "test": folder / "test"}

    if current_launch().size == 1:
        if has_mpiexec():
            options = (f"--{name}={path}" for name, path in paths.items())
            command = hpcdl_command("train", str(config), *options)
            sys.exit(Supervisor(out).launch(command, DEMO_RANKS, "--resume"))
        click.echo("No MPI was found, so the demo runs in one process.")

    from hpcdl.training import api

    api.train(config, **paths)

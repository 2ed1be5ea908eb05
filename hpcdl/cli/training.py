"""`hpcdl init`, `hpcdl train`, `hpcdl run`, `hpcdl checkpoint` and `hpcdl demo`."""

import os
import sys
from collections.abc import Callable
from functools import wraps
from itertools import count
from pathlib import Path
from typing import Any, NoReturn

import click

from hpcdl.cli.options import PATH, encoding, plugin, set_option, stacked
from hpcdl.errors import UserError
from hpcdl.launch.preemption import listen
from hpcdl.mpi.launcher import current_launch, hpcdl_command, mpiexec_command, must_launch, relaunch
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
    click.option("--valid", type=PATH, help="Scored during training, to choose the best model."),
    click.option("--test", type=PATH, help="Scored at the end, on the best model."),
    click.option("--out", type=PATH, required=True, help="A new folder for the run."),
    set_option,
    encoding,
    click.option("--trace", is_flag=True, help="Write RUN/trace.json, a timeline for Perfetto."),
    click.option(
        "--resume", is_flag=True, help="Go on from the run's checkpoint, if it has begun."
    ),
    click.option(
        "--init-from", type=PATH, metavar="RUN|MODEL", help="Start from a trained model's weights."
    ),
)

restarts_option = click.option(
    "--restarts",
    type=click.IntRange(min=0),
    default=3,
    show_default=True,
    help="How often to restart from the checkpoint when ranks are killed.",
)


def run_options(command: Callable[..., None]) -> Callable[..., None]:
    @wraps(command)
    def with_trace_as_a_setting(trace: bool, **options: Any) -> None:
        if trace:
            options["overrides"]["train.trace"] = True
        command(**options)

    return _run_options(with_trace_as_a_setting)


def launch(ranks: int, restarts: int, options: dict[str, Any]) -> NoReturn:
    """Runs this very command on so many ranks, and restarts it if they are killed."""
    from hpcdl.config import load_config
    from hpcdl.launch.supervisor import supervise_ranks

    faults = load_config(config_path(options["config"]), options["overrides"]).faults
    command, seconds = hpcdl_command(*sys.argv[1:]), faults.silent_seconds
    sys.exit(supervise_ranks(ranks, command, options["out"], restarts, silent_seconds=seconds))


@click.command()
@run_options
@click.option(
    "-n",
    "ranks",
    type=click.IntRange(min=1),
    metavar="RANKS",
    help="Start mpiexec with this many ranks: one server, the rest workers.",
)
@restarts_option
@plugin
def train(ranks: int | None, restarts: int, **options: Any) -> None:
    """Train a model: alone, with -n, or under mpirun or srun.

    CONFIG is a TOML file, or a recipe's name.
    """
    listen()  # before the slow imports, and until the process ends
    if ranks and must_launch(ranks):
        launch(ranks, restarts, options)

    from hpcdl.training import api

    api.train(**options)


@click.command("run", context_settings={"allow_interspersed_args": False})
@click.option(
    "-n",
    "ranks",
    type=click.IntRange(min=1),
    default=1,
    metavar="RANKS",
    help="One server, and the rest workers.  [default: one process]",
)
@restarts_option
@set_option
@click.argument("script", type=PATH)
@click.argument("arguments", nargs=-1, type=click.UNPROCESSED)
def run_script(
    script: Path, arguments: tuple[str, ...], ranks: int, restarts: int, overrides: dict[str, Any]
) -> None:
    """Run a Python script that uses hpcdl.torch.elastic, and restart it if ranks are killed.

    All that follows SCRIPT is the script's own.
    """
    listen()
    from hpcdl.launch.supervised import SETTINGS_VARIABLE, script_command, settings_text
    from hpcdl.launch.supervisor import Supervisor

    if current_launch().size != 1:
        raise UserError(f"`hpcdl run` starts its own ranks. Under a launcher, run: python {script}")
    launcher = mpiexec_command(ranks, survive_deaths=True) if ranks > 1 else []
    command = [*launcher, *script_command(script, arguments)]
    os.environ[SETTINGS_VARIABLE] = settings_text(overrides)
    supervisor = Supervisor(None, restarts, silent_seconds=overrides.get("faults.silent_seconds"))
    sys.exit(supervisor.supervise(command))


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
    """Train on generated data: on three ranks, or in one process where there is no MPI."""
    from hpcdl.data.teacher import TeacherSettings, cached_teacher_data
    from hpcdl.training import api

    if out is None:
        names = (Path(f"demo-run-{number}" if number > 1 else "demo-run") for number in count(1))
        out = next(name for name in names if not name.exists())
    data = cached_teacher_data(TeacherSettings())
    if current_launch().size == 1:
        try:
            mpiexec_command(DEMO_RANKS)
        except UserError:
            click.echo("No MPI was found, so the demo runs in one process.")
        else:
            relaunch(DEMO_RANKS, ["demo", f"--out={out}"])
    api.train(recipe_path("teacher"), data / "train", out, valid=data / "valid", test=data / "test")

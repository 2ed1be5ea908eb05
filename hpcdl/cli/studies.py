"""`hpcdl crossval`, `hpcdl sweep` and `hpcdl report`."""

from pathlib import Path
from typing import Any

import click

from hpcdl.cli.options import PATH, as_json, encoding, plugin, set_option, sweep_options
from hpcdl.cli.training import launch, restarts_option
from hpcdl.errors import UserError
from hpcdl.files import written_whole
from hpcdl.launch.preemption import listen
from hpcdl.mpi.launcher import check_teams, must_launch

SUFFIXES = {
    ".txt": "table",
    ".json": "json",
    ".csv": "csv",
    ".md": "markdown",
    ".tex": "latex",
    ".html": "html",
}


@click.command()
@click.argument("config", type=PATH)
@click.option("--data", type=PATH, required=True, help="The dataset to split.")
@click.option("--out", type=PATH, required=True, help="The study's folder, new or unfinished.")
@click.option("--folds", type=click.IntRange(min=1), metavar="K", help="[default: 5]")
@click.option("--seeds", type=click.IntRange(1, 1000), default=1, help="Runs of each fold.")
@click.option("--splits", type=PATH, help="Another study's splits.json, or one of your own.")
@click.option("--split-seed", type=click.IntRange(min=0), default=0, help="Deals other folds.")
@click.option("--only", type=int, metavar="I", help="Just this one of the runs, counted from 0.")
@set_option
@click.option("-n", "ranks", type=click.IntRange(min=1), metavar="RANKS", help="As for train.")
@click.option(
    "--ranks-per-run",
    type=click.IntRange(min=1),
    metavar="RANKS",
    help="Train side by side.  [default: all, in turn]",
)
@restarts_option
@click.option("--resume", is_flag=True, hidden=True, expose_value=False)  # it always does
@plugin
@encoding
def crossval(ranks: int | None, restarts: int, **options: Any) -> None:
    """Cross-validate: alone, with -n, or under mpirun or srun.

    CONFIG is a TOML file, or a recipe's name. Folds are stratified, and by group where the dataset
    has groups. The same command, run again, does only what is unfinished.
    """
    listen()  # before the slow imports, and until the process ends
    _launch(ranks, options["ranks_per_run"], restarts, options)
    from hpcdl.study.crossval import crossval

    crossval(**options)


@click.command()
@click.argument("config", type=PATH)
@click.option("--data", type=PATH, required=True, help="The dataset to train on.")
@click.option("--valid", type=PATH, help="Chooses the winner.  [default: a fifth of --data]")
@click.option("--test", type=PATH, help="Scored once, on the winner.")
@click.option("--out", type=PATH, required=True, help="The sweep's folder, new or unfinished.")
@sweep_options
@set_option
@click.option("--init-from", type=PATH, metavar="RUN|MODEL", help="As for train.")
@click.option("-n", "ranks", type=click.IntRange(min=1), metavar="RANKS", help="Start so many.")
@click.option(
    "--ranks-per-trial",
    type=click.IntRange(min=1),
    default=1,
    metavar="RANKS",
    help="Of more than one, one is the trial's server.  [default: 1]",
)
@restarts_option
@click.option("--resume", is_flag=True, hidden=True, expose_value=False)  # it always does
@plugin
@encoding
def sweep(ranks: int | None, restarts: int, **options: Any) -> None:
    """Search for the best settings, with trials side by side: alone, with -n, or under a launcher.

    Lists alone make a grid. Ranges, and fewer --trials than the grid has, are sampled by Optuna.
    The same command, run again, does only what is unfinished.
    """
    listen()
    _launch(ranks, options["ranks_per_trial"], restarts, options)
    from hpcdl.study.sweep import sweep

    sweep(**options)


def _launch(
    ranks: int | None, ranks_each: int | None, restarts: int, options: dict[str, Any]
) -> None:
    if ranks and must_launch(ranks):
        check_teams(ranks, ranks_each or ranks)
        launch(ranks, restarts, options)


@click.command()
@click.argument("folders", type=PATH, nargs=-1, required=True, metavar="STUDY|RUN...")
@click.option(
    "--format",
    "form",
    type=click.Choice(list(SUFFIXES.values())),
    help="[default: by the suffix of -o, or table]",
)
@click.option("-o", "--out", type=PATH, help=f"A file to write: {', '.join(SUFFIXES)}.")
@click.option("--name", "names", multiple=True, help="For each row, in place of its folder.")
@as_json
@plugin
def report(
    folders: tuple[Path, ...],
    form: str | None,
    out: Path | None,
    names: tuple[str, ...],
    as_json: bool,
) -> None:
    """Put the test scores of runs, studies and sweeps side by side, with intervals.

    A study's scores are pooled over its folds. Several are compared with the first. The HTML page
    also has learning curves, the confusion matrix, examples, and what each worker did.
    """
    from hpcdl.study.report import report

    if as_json and form not in (None, "json"):
        raise UserError(f"--json and --format {form} disagree. Give one of them.")
    form = "json" if as_json else form or SUFFIXES.get(out.suffix.lower() if out else ".txt")
    if form is None:
        raise UserError(f"{out} does not end in one of {', '.join(SUFFIXES)}. Give --format.")
    text = report(*folders, format=form, names=names)
    if out is None:
        click.echo(text, nl=False)
        return
    with written_whole(out) as draft:
        draft.write_text(text, encoding="utf-8")
    click.echo(f"Wrote {out}.")

"""`hpcdl crossval`, `hpcdl sweep` and `hpcdl report`."""

from pathlib import Path
from typing import Any

import click

from hpcdl.cli.options import PATH, as_json, encoding, plugin, set_option, stacked, sweep_options
from hpcdl.cli.training import launch_options, rerun_on_ranks
from hpcdl.errors import UserError
from hpcdl.files import written_whole
from hpcdl.launch.preemption import listen
from hpcdl.mpi.launcher import check_ranks_per_run, must_launch

SUFFIXES = {
    ".txt": "table",
    ".json": "json",
    ".csv": "csv",
    ".md": "markdown",
    ".tex": "latex",
    ".html": "html",
}


# A study always resumes. It accepts the flag because a stopped run's message suggests it.
_resume_option = click.option("--resume", is_flag=True, hidden=True, expose_value=False)

split_options = stacked(
    click.option(
        "--seeds",
        type=click.IntRange(1, 1000),
        default=1,
        help="How many times to train each fold, each time with another seed.",
    ),
    click.option(
        "--splits", type=PATH, help="A splits.json to follow, from another study or your own."
    ),
    click.option(
        "--split-seed",
        type=click.IntRange(min=0),
        default=0,
        help="The seed with which the data is divided into folds.",
    ),
)


@click.command()
@click.argument("config", type=PATH)
@click.option("--data", type=PATH, required=True, help="The dataset to split into folds.")
@click.option("--out", type=PATH, required=True, help="The study's folder, new or unfinished.")
@click.option(
    "--folds", type=click.IntRange(min=1), metavar="K", help="The number of folds.  [default: 5]"
)
@split_options
@click.option("--only", type=int, metavar="I", help="Train only this run, counted from 0.")
@set_option
@launch_options
@click.option(
    "--ranks-per-run",
    type=click.IntRange(min=1),
    metavar="RANKS",
    help="Train runs side by side, on this many ranks each.  [default: all ranks, run by run]",
)
@_resume_option
@plugin
@encoding
def crossval(ranks: int | None, restarts: int, **options: Any) -> None:
    """Cross-validate in one process, on ranks that -n starts, or under mpirun or srun.

    CONFIG is a TOML file or the name of a recipe. Folds are stratified, and keep each group of the
    dataset together. Run the same command again to resume: it trains only the unfinished runs.
    """
    listen()  # before the slow imports, and until the process ends
    if ranks and must_launch(ranks):
        check_ranks_per_run(ranks, options["ranks_per_run"] or ranks)
        rerun_on_ranks(ranks, restarts, options)

    from hpcdl.study.crossval import crossval

    crossval(**options)


@click.command()
@click.argument("config", type=PATH)
@click.option("--data", type=PATH, required=True, help="The dataset to train on.")
@click.option(
    "--valid", type=PATH, help="The dataset that chooses the winner.  [default: a fifth of --data]"
)
@click.option("--test", type=PATH, help="A dataset to score once, with the winner.")
@click.option("--out", type=PATH, required=True, help="The sweep's folder, new or unfinished.")
@sweep_options
@set_option
@click.option(
    "--init-from", type=PATH, metavar="RUN|MODEL", help="Start from a trained model's weights."
)
@launch_options
@click.option(
    "--ranks-per-trial",
    type=click.IntRange(min=1),
    default=1,
    metavar="RANKS",
    help="How many ranks train each trial. If more than one, one is its server.  [default: 1]",
)
@_resume_option
@plugin
@encoding
def sweep(ranks: int | None, restarts: int, **options: Any) -> None:
    """Search for the best settings. On several ranks, the trials train side by side.

    If every --try is a list, the whole grid is trained. With a range, or with fewer --trials than
    the grid has, Optuna chooses the settings. Run the same command again to resume: it trains only
    the unfinished trials.
    """
    listen()
    if ranks and must_launch(ranks):
        check_ranks_per_run(ranks, options["ranks_per_trial"])
        rerun_on_ranks(ranks, restarts, options)

    from hpcdl.study.sweep import sweep

    sweep(**options)


@click.command()
@click.argument("folders", type=PATH, nargs=-1, required=True, metavar="STUDY|RUN...")
@click.option(
    "--format",
    "form",
    type=click.Choice(list(SUFFIXES.values())),
    help="The output's format.  [default: from the suffix of -o, or table]",
)
@click.option("-o", "--out", type=PATH, help=f"A file to write: {', '.join(SUFFIXES)}.")
@click.option("--name", "names", multiple=True, help="A name for each row, instead of its folder.")
@as_json
@plugin
def report(
    folders: tuple[Path, ...],
    form: str | None,
    out: Path | None,
    names: tuple[str, ...],
    as_json: bool,
) -> None:
    """Compare the test scores of runs, studies and sweeps, with confidence intervals.

    A study's scores are pooled over its folds. Each result is compared with the first one. The
    HTML page also has learning curves, the confusion matrix, examples, and what each worker did.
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

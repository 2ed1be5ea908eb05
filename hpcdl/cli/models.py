"""`hpcdl evaluate` and `hpcdl predict`."""

from pathlib import Path
from typing import Any

import click

from hpcdl.cli.options import PATH, as_json, echo_json

which = click.option(
    "--model", "which", type=click.Choice(["best", "final"]), default="best", show_default=True
)
device = click.option(
    "--device", type=click.Choice(["auto", "cpu", "cuda"]), default="cpu", show_default=True
)


@click.command()
@click.argument("run", type=PATH)
@click.argument("dataset", type=PATH)
@which
@device
@as_json
def evaluate(run: Path, dataset: Path, which: str, device: Any, as_json: bool) -> None:
    """Score a run's model on a dataset."""
    from hpcdl.run.display import confusion_lines, metrics_line
    from hpcdl.study.trained import load

    metrics = load(run, which, device).evaluate(dataset)
    if as_json:
        echo_json(metrics)
    else:
        click.echo("\n".join([metrics_line(metrics), *confusion_lines(metrics)]))


@click.command()
@click.argument("run", type=PATH)
@click.argument("dataset", type=PATH)
@click.option("-o", "--out", type=PATH, required=True, help="The CSV file to write.")
@which
@device
def predict(run: Path, dataset: Path, out: Path, which: str, device: Any) -> None:
    """Write a run's prediction for each sample of a dataset."""
    from hpcdl.study.predictions import write_predictions
    from hpcdl.study.trained import load

    count = write_predictions(load(run, which, device), dataset, out)
    click.echo(f"Wrote {count:,} predictions to {out}.")

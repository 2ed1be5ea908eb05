"""`hpcdl evaluate` and `hpcdl predict`."""

from pathlib import Path
from typing import Any

import click

from hpcdl.cli.options import PATH, as_json, echo_json, encoding, plugin

which = click.option(
    "--model", "which", type=click.Choice(["best", "final"]), default="best", show_default=True
)
beam = click.option(
    "--beam", type=click.IntRange(1, 1024), help="The beam width for speech. 1 decodes greedily."
)
device = click.option(
    "--device", type=click.Choice(["auto", "cpu", "cuda"]), default="cpu", show_default=True
)


@click.command()
@click.argument("run", type=PATH)
@click.argument("dataset", type=PATH)
@which
@device
@beam
@click.option("--allow-leaks", is_flag=True, help="Score even data that overlaps its own.")
@plugin
@as_json
def evaluate(
    run: Path,
    dataset: Path,
    which: str,
    device: Any,
    beam: int | None,
    allow_leaks: bool,
    as_json: bool,
) -> None:
    """Score a run's model on a dataset."""
    from hpcdl.monitor.console import detail_lines, metrics_line
    from hpcdl.study.trained import load

    metrics = load(run, which, device, beam).evaluate(dataset, allow_leaks)
    if as_json:
        echo_json(metrics)
    else:
        click.echo("\n".join([metrics_line(metrics), *detail_lines(metrics)]))


@click.command()
@click.argument("run", type=PATH)
@click.argument("inputs", type=PATH, nargs=-1, required=True, metavar="DATASET|FILE...")
@click.option(
    "--channel", "channels", multiple=True, help="An EDF channel to use instead of the model's."
)
@click.option("-o", "--out", type=PATH, required=True, help="The CSV or .npz file to write.")
@which
@device
@beam
@plugin
@encoding
def predict(
    run: Path,
    inputs: tuple[Path, ...],
    channels: tuple[str, ...],
    out: Path,
    which: str,
    device: Any,
    beam: int | None,
) -> None:
    """Write a run's prediction for each sample of a dataset, or of raw files.

    Each row has the sample's source, group, position, true label (if known) and probabilities.
    WAV, FLAC, image, EDF, npz, HDF5 and CSV files are prepared as the training data was.
    """
    from hpcdl.study.predictions import write_predictions
    from hpcdl.study.trained import load

    count = write_predictions(load(run, which, device, beam), inputs, out, channels)
    click.echo(f"Wrote {count:,} predictions to {out}.")

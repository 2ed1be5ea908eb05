"""The commands `hpcdl generate` and `hpcdl inspect`."""

from pathlib import Path
from typing import Any

import click

from hpcdl.cli.options import PATH, as_json, echo_json, plugin

COUNT = click.IntRange(min=1)
WIDTH = click.IntRange(1, 2048)


@click.command(context_settings={"show_default": True})
@click.option(
    "-o",
    "--out",
    type=PATH,
    help="A new folder. Without it, the data stays in the cache and its path is printed.",
)
@click.option("--samples", type=COUNT, default=50_000, help="The size of the training set.")
@click.option(
    "--test-samples",
    type=COUNT,
    default=5_000,
    help="The size of the validation set, and of the test set.",
)
@click.option("--inputs", type=WIDTH, default=32, help="The number of input features.")
@click.option("--outputs", type=WIDTH, default=10, help="The number of targets or classes.")
@click.option(
    "--task",
    type=click.Choice(["classify", "regress"]),
    default="regress",
    help="The kind of labels.",
)
@click.option("--seed", type=click.IntRange(0, 2**31), default=0, help="The random seed.")
def generate(out: Path | None, **settings: Any) -> None:
    """Generate training, validation and test sets from a random teacher network."""
    from hpcdl.data.teacher import TeacherSettings, cached_teacher_data, copy_teacher_data

    if out is None:
        click.echo(cached_teacher_data(TeacherSettings(**settings)))
    else:
        copy_teacher_data(TeacherSettings(**settings), out)
        click.echo(f"Wrote {out / 'train'}, {out / 'valid'} and {out / 'test'}.")


@click.command()
@click.argument("path", type=PATH, metavar="DATASET|RUN")
@click.option("--verify", is_flag=True, help="Read every shard and compare its checksum.")
@plugin
@as_json
def inspect(path: Path, verify: bool, as_json: bool) -> None:
    """Describe a dataset, or a run or model with the mean and variance of each tensor."""
    from hpcdl.study import inspection

    facts, lines = inspection.inspect(path, verify)
    if as_json:
        echo_json(facts)
    else:
        click.echo("\n".join(lines))
